//! The lowest member: opens an epoch, decides *go*, and leaves last.

use super::counters::{TallyChange, TicketChange};
use super::diagnosis::Stage;
use super::hosts::Hosts;
use super::keys::{Keys, Slot};
use super::member::Member;
use super::pace::{LINGER, NAP};
use super::request::Request;
use super::roll::Roll;
use super::wire::{Decision, Head, Parcel, Progress};
use super::{Failure, FailureKind, Outcome};
use crate::ranks;

impl Member {
    /// Opens an epoch, and returns it with its *go* decision.
    pub(super) async fn lead(&mut self) -> Result<(Head, Decision), Failure> {
        let head = self.open().await?;
        let go = self.gather(&head).await?;
        Ok((head, go))
    }

    async fn open(&mut self) -> Result<Head, Failure> {
        let keys = self.config.keys.clone();
        let old: Option<Head> = self.peek(keys.head()).await?;
        let head = Head {
            epoch: self.config.nonce,
            previous: old.map(|old| old.epoch),
            size: self.config.members.size(),
            digest: self.config.terms.digest(),
            leader: self.config.identity.clone(),
            origin: self.config.origin.clone(),
            pulse: self.pulse(),
            leaves_last: self.config.hosts_store || !self.config.recurring,
            commits: true,
        };
        if self.config.recurring {
            let (key, value) = (Keys::waiters(), Vec::new());
            self.ask(Request::Set { key, value }).await;
        }
        self.sign(&head).await;
        self.set(keys.head(), &head).await;
        self.enter(Some(&head));
        if let Some(previous) = head.previous {
            for slot in [Slot::Go, Slot::Commit, Slot::Full] {
                self.wake(Keys::slot(previous, slot)).await;
            }
        }
        self.wake(keys.door(head.previous)).await;
        Ok(head)
    }

    async fn gather(&mut self, head: &Head) -> Result<Decision, Failure> {
        let full = Keys::slot(head.epoch, Slot::Full);
        loop {
            if self.must_stop() {
                return self
                    .give_up(
                        head,
                        Stage::Gathering {
                            leader_is_silent: false,
                        },
                    )
                    .await;
            }
            if head.size == 1 || self.wait(&full, self.next_look()).await {
                break;
            }
            if self.head_has_moved(head.epoch).await? {
                return self.decide(head, Slot::Go, Decision::Superseded).await;
            }
            let mut roll = self.roll(head).await?;
            self.publish_progress(head, &roll).await;
            // While this leader was suspended, those that signed earlier may just have given up.
            if !self.was_suspended() {
                roll.fill_from(&self.config.signers.0);
            }
            let dead = self.find_dead(head.pulse, roll.identities()).await;
            if !dead.is_empty() {
                return self.fail(head, Slot::Go, self.death(&roll, &dead)).await;
            }
        }
        self.judge(head).await
    }

    /// Decides *go*, once every ticket is drawn.
    pub(super) async fn judge(&self, head: &Head) -> Result<Decision, Failure> {
        let roll = match self.roll(head).await {
            Ok(roll) => roll,
            Err(damage) => return self.fail(head, Slot::Go, damage).await,
        };
        if let Some(failure) = self.objection(head, &roll).await {
            return self.fail(head, Slot::Go, failure).await;
        }
        if self.config.recurring {
            let mut hosts = Hosts::default();
            hosts.learn(roll.identities());
            self.publish_hosts(head.epoch, &hosts).await;
        }
        let parcel = Parcel {
            lead: None,
            servers: self.reachable_servers(&roll).await,
            slowest: roll.slowest(),
            addresses: roll.into_addresses(),
        };
        self.decide(head, Slot::Go, Decision::Go(parcel.into()))
            .await
    }

    /// Only the leader reads the roll while waiting; its members read this summary.
    async fn publish_progress(&mut self, head: &Head, roll: &Roll) {
        let mut awaited = roll.absent(&self.config.members);
        if awaited.is_empty() {
            awaited = roll.never_heard_from(&[self.config.rank]);
        }
        let progress = Progress {
            at: self.now(),
            awaited: ranks::phrase(&awaited),
            first_awaited: awaited.first().copied().unwrap_or(self.config.rank),
        };
        self.set(Keys::slot(head.epoch, Slot::Progress), &progress)
            .await;
        self.report_wait(Some(head.epoch), progress.first_awaited, &progress.awaited)
            .await;
    }

    /// Stays, for a bounded time, until the members have read the outcome.
    pub(super) async fn see_off(&mut self, head: &Head, outcome: &Outcome) {
        match outcome {
            Ok(()) if head.leaves_last => self.close_committed(head).await,
            Ok(()) => {}
            Err(failure) => self.close_failed(head, failure).await,
        }
    }

    async fn close_committed(&mut self, head: &Head) {
        let gone = Keys::slot(head.epoch, Slot::Gone);
        let all_gone = head.size == 1
            || self
                .wait(&gone, self.now() + LINGER.max(self.grace()))
                .await;
        self.finish_wait().await;
        if all_gone && !self.config.recurring {
            let keys = &self.config.keys;
            let mut stale = Vec::new();
            if self.config.quick.is_none() {
                stale.extend([keys.head(), keys.door(None)]);
                stale.extend(Keys::sweep(head.epoch).flatten());
            }
            if keys.is_one_worlds() {
                stale.extend(keys.quick(self.config.quick.is_some()));
            }
            for key in stale {
                self.delete(key).await;
            }
        }
    }

    /// A latecomer cannot tell this failure from an earlier job's. It waits on *commit* instead,
    /// and believes a failure that a live leader writes there after it came.
    async fn close_failed(&mut self, head: &Head, failure: &Failure) {
        if failure.kind == FailureKind::PeerFailed {
            let until = (self.now() + LINGER).min(self.deadline());
            while self.now() < until
                && self.tickets(head.epoch, TicketChange::None).await.drawn() + 1 < head.size
            {
                self.nap(NAP).await;
            }
        }
        let drawn = self.tickets(head.epoch, TicketChange::Close).await.drawn();
        let arrived = drawn.min(head.size - 1);
        let decision = match failure.kind {
            FailureKind::Replaced => Decision::Superseded,
            _ => Decision::Fail(failure.clone()),
        };
        self.append(Keys::slot(head.epoch, Slot::Commit), &decision)
            .await;
        let until = self.now() + self.grace();
        while self.config.hosts_store
            && self.now() < until
            && self.tally(head.epoch, TallyChange::None).await.left() < arrived
        {
            self.nap(NAP).await;
        }
    }
}
