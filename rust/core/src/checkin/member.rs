//! What leaders and followers have in common: the course of a call, and their use of the store.

use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::keys::{Keys, Slot};
use super::machine::{Io, Reply, Request};
use super::wire::{self, Decision, Head, Record, Signature, Status};
use super::{Config, Epoch, Failure};
use crate::Rank;
use crate::exchange::Shelf;

/// Both counters hold two counts; the upper one goes up in steps of this.
pub(super) const UPPER: i64 = 1 << 26;
/// Added to the tickets by a leader that has stopped passing its failure on to latecomers.
pub(super) const CLOSED: i64 = UPPER * UPPER;

/// How long a member stays on for the sake of its peers.
pub(super) const LINGER: Duration = Duration::from_secs(3);
/// How long it waits for something that a live peer does at once.
pub(super) const GRACE: Duration = Duration::from_millis(500);
/// The pause between reads where there is no key to wait on.
pub(super) const NAP: Duration = Duration::from_millis(20);

/// Slow waiters poll once a second, or so much less often that together they poll this often.
const POLLS_PER_SECOND: u32 = 4096;
const PATIENCE_PER_RANK: Duration = Duration::from_millis(40);
const FIRST_LOG: Duration = Duration::from_secs(5);
const LONGEST_SILENCE: Duration = Duration::from_secs(60);

pub(super) struct Member {
    pub config: Config,
    io: Io,
    /// The head of the epoch that this member is in.
    pub head: Option<Head>,
    /// The key of a `Wait` that was late, and still occupies the driver's connection.
    unfinished: Option<String>,
    next_log: Duration,
    /// Whether any wait was late, and so may have left keys that a quick call never writes.
    pub was_slow: bool,
}

impl Member {
    pub fn new(config: Config, io: Io) -> Self {
        Self {
            next_log: FIRST_LOG.min(config.deadline / 2),
            config,
            io,
            head: None,
            unfinished: None,
            was_slow: false,
        }
    }

    pub async fn run(mut self) {
        let outcome = match self.attempt().await {
            Ok(Decision::Proceed) => Ok(()),
            Ok(Decision::Fail(failure)) => Err(failure),
            Ok(Decision::Superseded) => Err(self.replaced()),
            Err(failure) => Err(self.announce(failure).await),
        };
        self.io.mailbox().outcome = Some(outcome.clone());
        self.finish_wait().await;
        self.settle_leases(self.head.as_ref().filter(|_| outcome.is_ok()))
            .await;
        let Some(head) = self.head.clone() else {
            return;
        };
        if outcome.is_ok() {
            if !self.config.recurring {
                self.withdraw(head.epoch, &[Shelf::Now]).await;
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
        let (head, go) = match self.leads() {
            true => self.lead().await?,
            false => self.follow().await?,
        };
        if go == Decision::Proceed {
            return self.connect(&head).await;
        }
        // After *go* a slow peer may still read the addresses, so they stay for the next epoch.
        self.withdraw(head.epoch, &[Shelf::Now, Shelf::Later]).await;
        Ok(go)
    }

    async fn announce(&self, failure: Failure) -> Failure {
        if let Some(Head { epoch, .. }) = self.head {
            let decision = Decision::Fail(failure.clone());
            let arrived = self.add(epoch, Slot::Tickets, UPPER).await % UPPER;
            self.append(Keys::slot(epoch, Slot::Go), &decision).await;
            self.wake(Keys::slot(epoch, Slot::Full)).await;
            if arrived + 1 >= self.config.members.size().into() {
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
        let agrees = self.config.terms.digest() == head.digest;
        if !agrees {
            let key = Keys::slot(head.epoch, Slot::Dissent);
            let value = wire::encode(&(rank, self.config.terms.excerpt()));
            self.ask(Request::SetOnce { key, value }).await;
        }
        let record = Signature::Arrived(Record {
            rank,
            identity: self.config.identity.clone(),
            agrees,
            failure: self.abort_reason(),
        });
        self.append(Keys::slot(head.epoch, Slot::Roll), &record)
            .await;
        for (shelf, value) in &self.config.addresses {
            let (key, value) = (Keys::addresses(head.epoch, *shelf, rank), value.clone());
            self.ask(Request::Append { key, value }).await;
        }
    }

    pub fn enter(&mut self, head: Option<&Head>) {
        self.io.mailbox().epoch = head.map(|head| head.epoch);
        self.head = head.cloned();
    }

    /// Deletes the addresses that this member published on these shelves.
    pub async fn withdraw(&self, epoch: Epoch, shelves: &[Shelf]) {
        for (shelf, _) in &self.config.addresses {
            if shelves.contains(shelf) {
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
        let doors = [vec![keys.door(Some(previous))], vec![keys.door(None)]];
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
        self.io.mailbox().now
    }

    pub fn abort_reason(&self) -> Option<String> {
        self.io.mailbox().abort.clone()
    }

    pub fn must_stop(&self) -> bool {
        self.abort_reason().is_some() || self.now() >= self.config.deadline
    }

    /// The time between a slow waiter's looks at the store.
    pub fn pulse(&self) -> Duration {
        let second = Duration::from_secs(1);
        let unhurried = (second * self.config.members.size() / POLLS_PER_SECOND).max(second);
        unhurried.min(self.config.deadline / 8).max(NAP)
    }

    pub fn next_pulse(&self) -> Duration {
        (self.now() + self.pulse()).min(self.config.deadline)
    }

    /// When a wait for *go* should next look around. Large jobs often take seconds to arrive, and
    /// a failure wakes the wait anyway, so their first look comes later.
    pub fn next_look(&self) -> Duration {
        self.next_pulse().max(self.patience())
    }

    pub fn patience(&self) -> Duration {
        let by_size = PATIENCE_PER_RANK * self.config.members.size();
        by_size.min(FIRST_LOG).min(self.config.deadline / 4)
    }

    /// Tells peers, and now and then the user, whom this member is waiting for.
    pub async fn report_wait(&mut self, epoch: Option<Epoch>, first: Rank, awaited: &str) {
        let status = Status {
            place: (self.config.keys.head(), epoch),
            subject: self.config.subject.clone(),
            host: self.config.identity.host.clone(),
            awaits: first,
            written: self.config.started + self.now(),
        };
        self.was_slow = true;
        self.set(Keys::status(self.config.rank), &status).await;
        self.log_wait(awaited).await;
    }

    pub fn log_is_due(&self) -> bool {
        self.now() >= self.next_log
    }

    pub async fn log_wait(&mut self, awaited: &str) {
        if self.log_is_due() {
            let now = self.now();
            self.next_log = now + now.min(LONGEST_SILENCE);
            let Config { rank, subject, .. } = &self.config;
            let seconds = now.as_secs_f64();
            let message =
                format!("rank {rank} has waited {seconds:.0} s in {subject} for {awaited}");
            self.ask(Request::Log { message }).await;
        }
    }

    /// Writes a decision unless there is one, and returns the one that holds.
    pub async fn decide(
        &self,
        head: &Head,
        slot: Slot,
        ours: Decision,
    ) -> Result<Decision, Failure> {
        let key = Keys::slot(head.epoch, slot);
        let request = Request::SetOnce {
            key: key.clone(),
            value: wire::encode(&ours),
        };
        let Reply::Value(Some(bytes)) = self.ask(request).await else {
            return Err(wire::damaged(&key));
        };
        let decision = wire::decode(&key, &bytes)?;
        // A member that was stopped for long may be writing into an epoch that has been swept.
        if ours != Decision::Superseded
            && self.head_has_moved(head.epoch).await?
            && self
                .roll(head)
                .await?
                .record(self.config.members.lowest())
                .is_none()
        {
            self.set(key, &Decision::Superseded).await;
            return Ok(Decision::Superseded);
        }
        Ok(decision)
    }

    /// Reads a decision whose key has appeared. If it has gone again, a newer epoch swept it.
    pub async fn decision(&self, epoch: Epoch, slot: Slot) -> Result<Decision, Failure> {
        let decision = self.peek(Keys::slot(epoch, slot)).await?;
        Ok(decision.unwrap_or(Decision::Superseded))
    }

    /// Reads a decision that others may still be waiting for.
    pub async fn decision_if_any(
        &self,
        epoch: Epoch,
        slot: Slot,
    ) -> Result<Option<Decision>, Failure> {
        let key = Keys::slot(epoch, slot);
        match self.ask(Request::Exists { key }).await {
            Reply::Number(0) => Ok(None),
            _ => self.decision(epoch, slot).await.map(Some),
        }
    }

    pub async fn head_has_moved(&self, epoch: Epoch) -> Result<bool, Failure> {
        let head: Option<Head> = self.peek(self.config.keys.head()).await?;
        Ok(head.is_none_or(|head| head.epoch != epoch))
    }

    /// Whether the key appeared by `until`.
    pub async fn wait(&mut self, key: &str, until: Duration) -> bool {
        if self.unfinished.as_deref() != Some(key) {
            self.finish_wait().await;
        }
        let key = key.to_owned();
        let request = Request::Wait {
            key: key.clone(),
            until,
        };
        let appeared = self.ask(request).await == Reply::Done;
        self.was_slow |= !appeared;
        self.unfinished = (!appeared).then_some(key);
        appeared
    }

    /// A store cannot cancel a wait, so this makes the awaited key appear.
    pub async fn finish_wait(&mut self) {
        while let Some(key) = self.unfinished.take() {
            self.wake(key.clone()).await;
            let until = self.now() + GRACE;
            if self
                .ask(Request::Wait {
                    key: key.clone(),
                    until,
                })
                .await
                != Reply::Done
            {
                self.unfinished = Some(key);
            }
        }
    }

    /// Makes a key exist, without changing a decision that it already holds.
    pub async fn wake(&self, key: String) {
        self.append(key, &Decision::Superseded).await;
    }

    pub async fn nap(&self, length: Duration) {
        let until = self.now() + length;
        self.ask(Request::Sleep { until }).await;
    }

    pub async fn ask(&self, request: Request) -> Reply {
        self.io.ask(request).await
    }

    pub async fn peek_bytes(&self, key: String) -> Option<Vec<u8>> {
        match self.ask(Request::Peek { key }).await {
            Reply::Value(value) => value,
            _ => None,
        }
    }

    pub async fn peek<T: DeserializeOwned>(&self, key: String) -> Result<Option<T>, Failure> {
        let bytes = self.peek_bytes(key.clone()).await;
        bytes.map(|bytes| wire::decode(&key, &bytes)).transpose()
    }

    pub async fn set(&self, key: String, value: &impl Serialize) {
        let value = wire::encode(value);
        self.ask(Request::Set { key, value }).await;
    }

    pub async fn append(&self, key: String, value: &impl Serialize) {
        let value = wire::encode(value);
        self.ask(Request::Append { key, value }).await;
    }

    pub async fn add(&self, epoch: Epoch, slot: Slot, amount: i64) -> i64 {
        let key = Keys::slot(epoch, slot);
        match self.ask(Request::Add { key, amount }).await {
            Reply::Number(sum) => sum,
            other => unreachable!("the driver answered Add with {other:?}"),
        }
    }

    pub async fn delete(&self, key: String) {
        self.ask(Request::Delete { key }).await;
    }
}
