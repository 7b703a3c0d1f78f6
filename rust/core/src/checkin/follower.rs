//! Every member but the lowest: finds the live epoch, and waits in it for *go*.

use std::time::Duration;

use super::counters::{TallyChange, TicketChange};
use super::diagnosis::Stage;
use super::keys::{Keys, Slot};
use super::member::Member;
use super::pace::{LINGER, NAP};
use super::wire::{Decision, Head, Note, Progress};
use super::{Epoch, Failure, Outcome};

/// What a follower has seen of its leader.
struct Lookout {
    progress: Option<Progress>,
    changed: Duration,
    /// Whether it has changed since this follower first read it.
    seen_alive: bool,
}

impl Member {
    /// Returns the epoch that took this member in, with its *go* decision.
    pub(super) async fn follow(&mut self) -> Result<(Head, Decision), Failure> {
        // A member that failed beforehand comes only to say so, and does not wait long to.
        let notice_until = self.abort_reason().map(|_| self.now() + LINGER);
        let mut spent = self.config.avoid;
        loop {
            let head = self.next_head(spent, notice_until).await?;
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
        notice_until: Option<Duration>,
    ) -> Result<Head, Failure> {
        let leader = self.config.members.lowest();
        let (mut woken, mut pause) = (false, NAP);
        let mut next_report = self.next_look();
        // Half of a job comes before its leader, and would look for the head in vain.
        if self.config.recurring && spent.is_none() && notice_until.is_none() {
            self.wait(&self.config.keys.door(None), next_report).await;
        }
        loop {
            let found = match self.peek::<Head>(self.config.keys.head()).await? {
                Some(head) if Some(head.epoch) != spent => {
                    self.finish_wait().await;
                    return Ok(head);
                }
                head => head.map(|head| head.epoch),
            };
            let limit = notice_until.unwrap_or(Duration::MAX).min(self.deadline());
            if self.now() >= limit || (notice_until.is_none() && self.must_stop()) {
                return Err(self.leaderless(found).await);
            }
            if self.now() >= next_report {
                next_report = self.next_pulse();
                let awaited = format!("rank {leader}, which opens each attempt");
                self.report_wait(found, leader, &awaited).await;
                if let Some(failure) = self.signers_death().await {
                    return Err(failure);
                }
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
        let ticket = self.tickets(head.epoch, TicketChange::Draw).await;
        if ticket.is_closed() || ticket.drawn() >= head.size {
            return Ok(Decision::Superseded);
        }
        if ticket.seals() > 0 {
            return self.await_late_verdict(head).await;
        }
        self.enter(Some(head));
        if ticket.drawn() + 1 == head.size {
            self.wake(Keys::slot(head.epoch, Slot::Full)).await;
        }
        self.await_go(head).await
    }

    async fn await_go(&mut self, head: &Head) -> Result<Decision, Failure> {
        let go = Keys::slot(head.epoch, Slot::Go);
        let mut lookout = Lookout {
            progress: None,
            changed: self.now(),
            seen_alive: false,
        };
        loop {
            // A leader shows no progress before its own first look.
            let first_look = match lookout.progress {
                None => self.longest_first_look().min(self.config.timeout / 4),
                Some(_) => Duration::ZERO,
            };
            let leader_is_silent =
                self.now() > lookout.changed + self.longest_silence(head.pulse) + first_look;
            if self.must_stop() {
                return self
                    .give_up(head, Stage::Gathering { leader_is_silent })
                    .await;
            }
            if self.wait(&go, self.next_look()).await {
                return self.decision(head.epoch, Slot::Go).await;
            }
            if self.head_has_moved(head.epoch).await? {
                return self.decide(head, Slot::Go, Decision::Superseded).await;
            }
            self.note(head, Note::AwaitingGo).await;
            let progress = self.peek(Keys::slot(head.epoch, Slot::Progress)).await?;
            if progress != lookout.progress {
                lookout = Lookout {
                    seen_alive: lookout.progress.is_some(),
                    progress,
                    changed: self.now(),
                };
            }
            let leader = self.config.members.lowest();
            let (first, awaited) = match &lookout.progress {
                Some(seen) if !leader_is_silent => (seen.first_awaited, seen.awaited.clone()),
                _ => (leader, format!("a word from rank {leader}, which leads")),
            };
            self.report_wait(Some(head.epoch), first, &awaited).await;
            // A world's leader may be started again, and one never seen alive may be an earlier job's.
            let is_last_leader =
                !self.config.recurring && (lookout.seen_alive || self.config.keys.is_one_worlds());
            if is_last_leader {
                if let Some(failure) = self.leaders_death(head).await? {
                    return self.fail(head, Slot::Go, failure).await;
                }
            }
        }
    }

    /// The epoch failed before this member came. If its leader is alive it says so again soon.
    async fn await_late_verdict(&mut self, head: &Head) -> Result<Decision, Failure> {
        let commit = Keys::slot(head.epoch, Slot::Commit);
        let until = (self.now() + LINGER + LINGER.max(self.grace())).min(self.deadline());
        // One that came only to tell of its own failure must not tell the leader's next attempt.
        let came_failed = self.abort_reason().is_some();
        while self.now() < until && (came_failed || !self.must_stop()) {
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
            let left = self.tally(head.epoch, TallyChange::Left).await.left();
            if outcome.is_ok() && left + 1 == head.size {
                self.wake(Keys::slot(head.epoch, Slot::Gone)).await;
            }
        }
    }
}
