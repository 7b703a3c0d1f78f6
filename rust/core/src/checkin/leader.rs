//! The lowest member: opens an epoch, decides *go*, and leaves last.

use super::keys::{Keys, Slot};
use super::member::{CLOSED, GRACE, LINGER, Member, NAP, UPPER};
use super::wire::{Decision, Head, Progress};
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
            pulse: self.pulse(),
            leaves_last: self.config.hosts_store || !self.config.recurring,
        };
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
                return self.give_up(head, Slot::Go, false).await;
            }
            if head.size == 1 || self.wait(&full, self.next_look()).await {
                break;
            }
            if self.head_has_moved(head.epoch).await? {
                return self.decide(head, Slot::Go, Decision::Superseded).await;
            }
            self.publish_progress(head).await?;
        }
        let verdict = match self.objection(head).await {
            None => Decision::Proceed,
            Some(failure) => {
                self.add(head.epoch, Slot::Tickets, UPPER).await;
                Decision::Fail(failure)
            }
        };
        self.decide(head, Slot::Go, verdict).await
    }

    /// Only the leader reads the roll while waiting; its members read this summary.
    async fn publish_progress(&mut self, head: &Head) -> Result<(), Failure> {
        let absent = self.roll(head).await?.absent(&self.config.members);
        if let Some(&first_awaited) = absent.first() {
            let progress = Progress {
                at: self.now(),
                awaited: ranks::phrase(&absent),
                first_awaited,
            };
            self.set(Keys::slot(head.epoch, Slot::Progress), &progress)
                .await;
            self.report_wait(Some(head.epoch), first_awaited, &progress.awaited)
                .await;
        }
        Ok(())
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
        let all_gone = head.size == 1 || self.wait(&gone, self.now() + LINGER).await;
        self.finish_wait().await;
        if all_gone && !self.config.recurring {
            let keys = &self.config.keys;
            let meeting = [keys.head(), keys.door(None)];
            for key in meeting.into_iter().chain(Keys::sweep(head.epoch).flatten()) {
                self.delete(key).await;
            }
        }
    }

    /// A latecomer cannot tell this failure from an earlier job's. It waits on *commit* instead,
    /// and believes a failure that a live leader writes there after it came.
    async fn close_failed(&mut self, head: &Head, failure: &Failure) {
        if failure.kind == FailureKind::PeerFailed {
            let until = (self.now() + LINGER).min(self.config.deadline);
            while self.now() < until
                && self.add(head.epoch, Slot::Tickets, 0).await % UPPER + 1 < head.size.into()
            {
                self.nap(NAP).await;
            }
        }
        let arrived = self.add(head.epoch, Slot::Tickets, CLOSED).await % UPPER;
        let decision = match failure.kind {
            FailureKind::Replaced => Decision::Superseded,
            _ => Decision::Fail(failure.clone()),
        };
        self.append(Keys::slot(head.epoch, Slot::Commit), &decision)
            .await;
        let until = self.now() + GRACE * 2;
        while self.config.hosts_store
            && self.now() < until
            && self.add(head.epoch, Slot::Tally, 0).await / UPPER < arrived
        {
            self.nap(NAP).await;
        }
    }
}
