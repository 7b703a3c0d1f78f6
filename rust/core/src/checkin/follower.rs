//! Every member but the lowest: finds the live epoch, and waits in it for *go*.

use std::time::Duration;

use super::keys::{Keys, Slot};
use super::member::{CLOSED, LINGER, Member, NAP, UPPER};
use super::wire::{Decision, Head, Progress};
use super::{Epoch, Failure, Outcome};

/// What a follower has seen of its leader.
struct Lookout {
    progress: Option<Progress>,
    changed: Duration,
}

impl Member {
    /// Returns the epoch that took this member in, with its *go* decision.
    pub(super) async fn follow(&mut self) -> Result<(Head, Decision), Failure> {
        // A member that failed beforehand comes only to say so, and does not wait long to.
        let herald_until = self.abort_reason().map(|_| self.now() + LINGER);
        let mut spent = self.config.avoid;
        loop {
            let head = self.next_head(spent, herald_until).await?;
            let go = self.join(&head).await?;
            if go != Decision::Superseded || (self.head.is_some() && self.must_stop()) {
                return Ok((head, go));
            }
            self.enter(None);
            self.finish_wait().await;
            spent = Some(head.epoch);
        }
    }

    /// Waits for a head other than `spent`.
    async fn next_head(
        &mut self,
        spent: Option<Epoch>,
        herald_until: Option<Duration>,
    ) -> Result<Head, Failure> {
        let leader = self.config.members.lowest();
        let (mut woken, mut pause) = (false, NAP);
        let mut next_report = self.next_look();
        loop {
            let found = match self.peek::<Head>(self.config.keys.head()).await? {
                Some(head) if Some(head.epoch) != spent => {
                    self.finish_wait().await;
                    return Ok(head);
                }
                head => head.map(|head| head.epoch),
            };
            let limit = herald_until
                .unwrap_or(Duration::MAX)
                .min(self.config.deadline);
            if self.now() >= limit || (herald_until.is_none() && self.must_stop()) {
                return Err(self.leaderless(found).await);
            }
            if self.now() >= next_report {
                next_report = self.next_pulse();
                let awaited = format!("rank {leader}, which opens each attempt");
                self.report_wait(found, leader, &awaited).await;
            }
            if woken {
                // Somebody who gave up has opened the door, so it no longer blocks.
                self.nap(pause.min(limit.saturating_sub(self.now()))).await;
                pause = (pause * 2).min(self.pulse());
            }
            let door = self.config.keys.door(found);
            woken = self.wait(&door, next_report.min(limit)).await;
        }
    }

    /// Draws a ticket and waits for the epoch's answer. `Superseded` means to look for another.
    async fn join(&mut self, head: &Head) -> Result<Decision, Failure> {
        self.sign(head).await;
        let ticket = self.add(head.epoch, Slot::Tickets, 1).await;
        let last = i64::from(head.size) - 1;
        if !(1..CLOSED).contains(&ticket) || ticket % UPPER > last {
            return Ok(Decision::Superseded);
        }
        if ticket > UPPER {
            return self.await_late_verdict(head).await;
        }
        self.enter(Some(head));
        if ticket == last {
            self.wake(Keys::slot(head.epoch, Slot::Full)).await;
        }
        self.await_go(head).await
    }

    async fn await_go(&mut self, head: &Head) -> Result<Decision, Failure> {
        let go = Keys::slot(head.epoch, Slot::Go);
        let mut lookout = Lookout {
            progress: None,
            changed: self.now(),
        };
        loop {
            // A leader shows no progress before its own first look.
            let first_look = match lookout.progress {
                None => self.patience(),
                Some(_) => Duration::ZERO,
            };
            let leader_is_silent = self.now() > lookout.changed + head.pulse * 3 + first_look;
            if self.must_stop() {
                return self.give_up(head, Slot::Go, leader_is_silent).await;
            }
            if self.wait(&go, self.next_look()).await {
                return self.decision(head.epoch, Slot::Go).await;
            }
            if self.head_has_moved(head.epoch).await? {
                return self.decide(head, Slot::Go, Decision::Superseded).await;
            }
            let progress = self.peek(Keys::slot(head.epoch, Slot::Progress)).await?;
            if progress != lookout.progress {
                let changed = self.now();
                lookout = Lookout { progress, changed };
            }
            let leader = self.config.members.lowest();
            let (first, awaited) = match &lookout.progress {
                Some(seen) if !leader_is_silent => (seen.first_awaited, seen.awaited.clone()),
                _ => (leader, format!("a word from rank {leader}, which leads")),
            };
            self.report_wait(Some(head.epoch), first, &awaited).await;
        }
    }

    /// The epoch failed before this member came. If its leader is alive it says so again soon.
    async fn await_late_verdict(&mut self, head: &Head) -> Result<Decision, Failure> {
        let commit = Keys::slot(head.epoch, Slot::Commit);
        let until = (self.now() + LINGER * 2).min(self.config.deadline);
        while self.now() < until && !self.must_stop() {
            if self.wait(&commit, self.next_pulse().min(until)).await {
                if let failure @ Decision::Fail(_) = self.decision(head.epoch, Slot::Commit).await?
                {
                    self.enter(Some(head));
                    return Ok(failure);
                }
                break;
            }
        }
        Ok(Decision::Superseded)
    }

    pub(super) async fn leave(&self, head: &Head, outcome: &Outcome) {
        if outcome.is_err() || head.leaves_last {
            let left = self.add(head.epoch, Slot::Tally, UPPER).await / UPPER;
            if outcome.is_ok() && left + 1 == head.size.into() {
                self.wake(Keys::slot(head.epoch, Slot::Gone)).await;
            }
        }
    }
}
