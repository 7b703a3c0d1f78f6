//! The course of a call, which leaders and followers have in common.

use std::time::Duration;

use super::counters::TicketChange;
use super::keys::{Keys, Slot};
use super::liveness::Watch;
use super::machine::Io;
use super::pace::FIRST_LOG;
use super::request::{Reply, Request};
use super::store::Blocking;
use super::wire::{self, Decision, Head, Note, Record, Signature};
use super::{Config, Epoch, Failure};
use crate::exchange::Shelf;

pub(super) struct Member {
    pub config: Config,
    pub io: Io,
    /// The head of the epoch that this member is in.
    pub head: Option<Head>,
    /// The last thing that it said of itself on that epoch's roll.
    note: Option<Note>,
    pub unfinished: Option<Blocking>,
    pub watch: Watch,
    pub next_log: Duration,
    /// Whether any wait was late, and so may have left keys that a quick call never writes.
    pub was_slow: bool,
    /// The epoch, if any, in which it has last listed itself as a waiter.
    pub listed: Option<Option<Epoch>>,
}

impl Member {
    pub fn new(config: Config, io: Io) -> Self {
        Self {
            next_log: FIRST_LOG.min(config.timeout / 2),
            config,
            io,
            head: None,
            note: None,
            unfinished: None,
            watch: Watch::default(),
            was_slow: false,
            listed: None,
        }
    }

    pub async fn run(mut self) {
        let outcome = match self.attempt().await {
            Ok(Decision::Commit) => Ok(()),
            Ok(Decision::Fail(failure)) => Err(failure),
            Ok(Decision::Go(_) | Decision::Superseded) => Err(self.replaced()),
            Err(failure) => Err(self.announce(failure).await),
        };
        self.io.mailbox().speaks = self.speaks(&outcome);
        self.io.mailbox().outcome = Some(outcome.clone());
        self.finish_wait().await;
        self.settle_leases(self.head.as_ref().filter(|_| outcome.is_ok()))
            .await;
        let Some(head) = self.head.clone() else {
            return;
        };
        if outcome.is_ok() {
            if !self.config.recurring && head.commits {
                self.withdraw(head.epoch, true).await;
            }
            if self.was_slow {
                self.delete(Keys::status(self.config.rank)).await;
            }
        }
        self.sweep_previous(&head, outcome.is_ok()).await;
        if self.leads() {
            self.see_off(&head, &outcome).await;
        } else {
            self.leave(&head, &outcome).await;
        }
    }

    /// The decision that ends the call, or a failure that no peer knows of yet.
    async fn attempt(&mut self) -> Result<Decision, Failure> {
        let (head, go) = match self.config.quick {
            Some(quick) => self.meet_quickly(quick).await?,
            None if self.leads() => self.lead().await?,
            None => self.follow().await?,
        };
        if let Decision::Go(mut parcel) = go {
            if let Some(warning) = self.odd_origin(&head, self.config.rank, &self.config.origin) {
                self.log(warning).await;
            }
            self.log_latecomer(parcel.slowest.as_ref()).await;
            self.io.mailbox().servers = parcel.servers.clone();
            self.io.mailbox().slowest = parcel.slowest.take();
            return self.connect(&head, *parcel).await;
        }
        // After *go* a slow peer may still read the addresses, so they stay for the next epoch.
        self.withdraw(head.epoch, false).await;
        Ok(go)
    }

    async fn announce(&self, failure: Failure) -> Failure {
        if let Some(Head { epoch, .. }) = self.head {
            let decision = Decision::Fail(failure.clone());
            let arrived = self.tickets(epoch, TicketChange::Seal).await.drawn();
            self.append(Keys::slot(epoch, Slot::Go), &decision).await;
            self.wake(Keys::slot(epoch, Slot::Full)).await;
            if arrived + 1 >= self.config.members.size() {
                self.append(Keys::slot(epoch, Slot::Commit), &decision)
                    .await;
            }
        }
        failure
    }

    /// Publishes this member's record, then its addresses.
    ///
    /// A duplicate rank cannot displace the addresses: if it signs before the leader reads the
    /// roll there is no *go*, and if it signs later its addresses land behind the real ones.
    pub async fn sign(&mut self, head: &Head) {
        let rank = self.config.rank;
        let digest = self.config.terms.digest();
        if digest != head.digest {
            let key = Keys::slot(head.epoch, Slot::Dissent);
            let value = wire::encode(&(rank, self.config.terms.excerpt()));
            self.ask(Request::SetOnce { key, value }).await;
        }
        let record = Signature::Arrived(Box::new(Record {
            rank,
            identity: self.config.identity.clone(),
            started: self.config.started,
            deadline: self.config.started + self.config.timeout,
            digest,
            origin: Some(self.config.origin.clone()).filter(|own| *own != head.origin),
            failure: self.abort_reason(),
            addresses: Vec::from_iter(
                (self.config.carried().iter()).map(|(shelf, value)| (*shelf, value.clone().into())),
            ),
            serves: self.config.serves.clone(),
        }));
        self.append(Keys::slot(head.epoch, Slot::Roll), &record)
            .await;
        for (shelf, value) in self.config.shelved() {
            let (key, value) = (Keys::addresses(head.epoch, *shelf, rank), value.clone());
            self.ask(Request::Append { key, value }).await;
        }
    }

    pub fn enter(&mut self, head: Option<&Head>) {
        self.io.mailbox().epoch = head.map(|head| head.epoch);
        (self.head, self.note, self.watch) = (head.cloned(), None, Watch::default());
    }

    /// Says on the roll where this member is, unless it has already.
    pub async fn note(&mut self, head: &Head, note: Note) {
        if self.note.replace(note.clone()).as_ref() != Some(&note) {
            let signature = Signature::Note(self.config.rank, note);
            self.append(Keys::slot(head.epoch, Slot::Roll), &signature)
                .await;
        }
    }

    /// Deletes the addresses that this member has shelved.
    pub async fn withdraw(&self, epoch: Epoch, keep_later: bool) {
        for (shelf, _) in self.config.shelved() {
            if !(keep_later && *shelf == Shelf::Later) {
                self.delete(Keys::addresses(epoch, *shelf, self.config.rank))
                    .await;
            }
        }
    }

    /// Deletes what the replaced epoch left. After a commit the members share the work.
    async fn sweep_previous(&self, head: &Head, committed: bool) {
        let Some(previous) = head.previous else {
            return;
        };
        let Config {
            members,
            rank,
            keys,
            ..
        } = &self.config;
        for shelf in [Shelf::Now, Shelf::Later] {
            self.delete(Keys::addresses(previous, shelf, *rank)).await;
        }
        let doors = [vec![keys.door(Some(previous))]];
        for (turn, batch) in (0..).zip(Keys::sweep(previous).chain(doors)) {
            let sweeper = match committed {
                true => members.at(turn % members.size()),
                false => members.lowest(),
            };
            for key in batch.into_iter().filter(|_| sweeper == *rank) {
                self.delete(key).await;
            }
        }
    }

    pub fn leads(&self) -> bool {
        self.config.rank == self.config.members.lowest()
    }

    pub fn now(&self) -> Duration {
        self.io.mailbox().time.running
    }

    pub fn was_suspended(&self) -> bool {
        !self.io.mailbox().time.suspended.is_zero()
    }

    pub fn deadline(&self) -> Duration {
        self.io.mailbox().deadline
    }

    pub fn set_deadline(&self, until: Duration) {
        self.io.mailbox().deadline = until;
    }

    pub fn lag(&self) -> Duration {
        self.io.mailbox().lag
    }

    pub fn abort_reason(&self) -> Option<String> {
        self.io.mailbox().abort.clone()
    }

    pub async fn ask(&self, request: Request) -> Reply {
        self.io.ask(request).await
    }
}
