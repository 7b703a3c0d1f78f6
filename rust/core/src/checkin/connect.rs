//! From *go* to *commit*, which is the same for every member.

use std::time::Duration;

use super::counters::TallyChange;
use super::diagnosis::Stage;
use super::keys::{Keys, Slot};
use super::member::Member;
use super::pace::{LINGER, OVERTIME, TOGETHER};
use super::request::{Reply, Request};
use super::roll::Roll;
use super::store::Blocking;
use super::wire::{ConnectError, Decision, Head, Note, Parcel, Position};
use super::{Failure, Relay, Step};
use crate::name::digest;
use crate::ranks;

/// How many of its next steps a slow member lists.
const STEPS_AHEAD: usize = 32;

/// What a member is waiting for.
enum Task {
    Fetch(Vec<String>),
    Connect,
    Commit,
    /// It has failed, and waits until then for its peers to say what they know.
    Verdict(ConnectError, Duration),
}

impl Member {
    pub(super) async fn connect(
        &mut self,
        head: &Head,
        mut parcel: Parcel,
    ) -> Result<Decision, Failure> {
        self.finish_wait().await;
        // Peers that had *go* only just before the deadline must not be taken for silent ones.
        let reported = self.now() + self.time_to_report(head);
        let own_limit = self.config.init_timeout.map(|length| self.now() + length);
        let timeout = self.config.timeout.max(own_limit.unwrap_or_default());
        self.set_deadline(reported.clamp(timeout, self.now().max(timeout) + OVERTIME));

        let (mut carried, mut keys) = (Vec::new(), Vec::new());
        let mut relay = Relay::default();
        if parcel.servers.is_empty() || self.config.carries {
            for &(shelf, rank) in &self.config.wanted {
                match parcel.take(shelf, rank) {
                    Some(addresses) => carried.push(addresses),
                    None => keys.push(Keys::addresses(head.epoch, shelf, rank)),
                }
            }
        } else {
            relay = self.relay(head.epoch, parcel.servers.len());
        }
        let mut task = match keys {
            keys if keys.is_empty() => Task::Connect,
            keys => Task::Fetch(keys),
        };
        let commit = Keys::slot(head.epoch, Slot::Commit);
        let mut until = self.next_pulse();
        loop {
            if self.must_stop() || matches!(task, Task::Verdict(_, end) if self.now() >= end) {
                let all_had_time = self.now() >= reported;
                return self.give_up(head, Stage::Connecting { all_had_time }).await;
            }
            let note = match &task {
                // This blocks only if a newer attempt has swept the addresses away.
                Task::Fetch(keys) => match self.block(Blocking::Fetch(keys.clone()), until).await {
                    true => {
                        task = Task::Connect;
                        continue;
                    }
                    false => Note::Connecting(None),
                },
                Task::Connect => match self
                    .ask(Request::Connect {
                        addresses: std::mem::take(&mut carried),
                        relay: std::mem::take(&mut relay),
                        until,
                    })
                    .await
                {
                    Reply::Connecting(step) => Note::Connecting(position(&self.config.steps, step)),
                    Reply::Failed { step, reason } => {
                        let step = self.config.steps.get(step).map(Step::title);
                        task = self
                            .report(head, ConnectError { reason, step }, reported)
                            .await;
                        continue;
                    }
                    _ if !head.commits => {
                        // For the diagnosis of a peer that does not get this far.
                        self.note(head, Note::Connected).await;
                        return Ok(Decision::Commit);
                    }
                    _ => {
                        let tally = self.tally(head.epoch, TallyChange::Connected).await;
                        if tally.connected() == head.size {
                            return self.decide(head, Slot::Commit, Decision::Commit).await;
                        }
                        task = Task::Commit;
                        continue;
                    }
                },
                Task::Commit => match self.wait(&commit, until).await {
                    true => return self.decision(head.epoch, Slot::Commit).await,
                    false => Note::Connected,
                },
                Task::Verdict(error, end) => match self.wait(&commit, until.min(*end)).await {
                    true => return self.decision(head.epoch, Slot::Commit).await,
                    false => Note::Failed(error.clone()),
                },
            };
            if let Some(decision) = self.look_around(head, note).await? {
                return Ok(decision);
            }
            until = self.next_pulse();
        }
    }

    /// Shows that this slow member is alive, and checks whether the call has ended.
    async fn look_around(&mut self, head: &Head, note: Note) -> Result<Option<Decision>, Failure> {
        self.note(head, note).await;
        self.write_status(Some(head.epoch), None).await;
        if let Some(decision) = self.decision_if_any(head.epoch, Slot::Commit).await? {
            return Ok(Some(decision));
        }
        if self.head_has_moved(head.epoch).await? {
            let decision = self.decide(head, Slot::Commit, Decision::Superseded);
            return decision.await.map(Some);
        }
        // Without a commit the leader may have finished and left.
        let watches_all = self.leads() || (!head.commits && self.watches_leader());
        let reads_roll = watches_all || (self.log_is_due() && self.roll_is_cheap());
        let roll = match reads_roll {
            true => self.roll(head).await?,
            false => Roll::default(),
        };
        let awaited = match roll.unconnected() {
            (silent, _) if !silent.is_empty() => ranks::phrase(&silent),
            (_, connecting) if !connecting.is_empty() => ranks::phrase(&connecting),
            _ => "its peers".into(),
        };
        self.log_wait(&format!("{awaited} to connect")).await;

        let death = if watches_all {
            let behind = roll
                .identities()
                .filter(|&(rank, _)| !roll.has_connected(rank));
            let dead = self
                .find_dead(head.pulse, Vec::from_iter(behind).into_iter())
                .await;
            (!dead.is_empty()).then(|| self.death(&roll, &dead))
        } else {
            self.leaders_death(head).await?
        };
        match death {
            Some(failure) => self.fail(head, Slot::Commit, failure).await.map(Some),
            None => Ok(None),
        }
    }

    /// Puts this member's failure on the roll. The verdict waits until the live members have
    /// `reported`, so that it can name the silent ones. A lost peer is the effect of something else,
    /// so it then waits for as long as it takes to find a dead member.
    async fn report(&mut self, head: &Head, error: ConnectError, reported: Duration) -> Task {
        self.io.mailbox().own_error = Some(error.reason.clone());
        self.note(head, Note::Failed(error.clone())).await;
        let now = self.now();
        let end = if head.size == 1 {
            now
        } else if error.is_lost_peer() {
            now + self.time_to_die(head.pulse) + self.time_to_report(head)
        } else {
            reported.clamp(now + TOGETHER, now + LINGER)
        };
        Task::Verdict(error, end)
    }
}

fn position(steps: &[Step], index: usize) -> Option<Position> {
    let (current, ahead) = steps.get(index..)?.split_first()?;
    Some(Position {
        step: digest(&current.name),
        title: current.title(),
        ahead: ahead
            .iter()
            .take(STEPS_AHEAD)
            .map(|step| digest(&step.name))
            .collect(),
    })
}
