//! A member's use of the store: decisions, counters, and plain reads and writes.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::action::{Action, Reply};
use super::attempt::Attempt;
use super::counters::{Tally, TallyChange, TicketChange, Tickets};
use super::hosts::{Directory, Hosts};
use super::keys::{Keys, Slot};
use super::roster::Roster;
use super::wire::{self, Decision, Head};
use super::{Epoch, Failure, Request};

#[derive(Clone, Copy)]
pub(super) struct Store<'a> {
    request: &'a Request,
    attempt: &'a Attempt<'a>,
}

impl<'a> Store<'a> {
    pub fn new(attempt: &'a Attempt) -> Self {
        let request = attempt.request;
        Self { request, attempt }
    }

    /// Writes a decision unless there is one, and returns the one that holds.
    pub async fn decide(
        &self,
        head: &Head,
        slot: Slot,
        ours: Decision,
    ) -> Result<Decision, Failure> {
        let key = Keys::slot(head.epoch, slot);
        let value = wire::encode(&ours);
        let request = Action::SetOnce {
            key: key.clone(),
            value: value.clone(),
        };
        let bytes = self.attempt.ask(request).await.value().unwrap_or_default();
        // Without libuv, torch's server wakes nobody for a key that is set this way.
        if bytes == value {
            self.wake(key.clone()).await;
        }
        let decision = wire::decode(&key, &bytes)?;
        // A member that was stopped for long may be writing into an epoch that has been swept.
        if ours != Decision::Superseded
            && self.head_has_moved(head.epoch).await?
            && self
                .roster(head)
                .await?
                .record(self.request.members.lowest())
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
        match self.exists(Keys::slot(epoch, slot)).await {
            true => self.decision(epoch, slot).await.map(Some),
            false => Ok(None),
        }
    }

    pub async fn head_has_moved(&self, epoch: Epoch) -> Result<bool, Failure> {
        if self.attempt.is_quick {
            return Ok(false);
        }
        let head: Option<Head> = self.peek(self.request.keys.head()).await?;
        Ok(head.is_none_or(|head| head.epoch != epoch))
    }

    /// Why a member has left this call for good, if one has.
    pub async fn abandonment(&self) -> Result<Option<Failure>, Failure> {
        match self.request.is_only_try() {
            true => self.peek(self.request.keys.abandoned()).await,
            false => Ok(None),
        }
    }

    pub async fn roster(&self, head: &Head) -> Result<Roster, Failure> {
        let key = Keys::slot(head.epoch, Slot::Roster);
        let bytes = self.peek_bytes(key.clone()).await.unwrap_or_default();
        Roster::parse(&key, &bytes)
    }

    pub async fn tickets(&self, epoch: Epoch, change: TicketChange) -> Tickets {
        Tickets(self.add(epoch, Slot::Tickets, change as i64).await)
    }

    pub async fn tally(&self, epoch: Epoch, change: TallyChange) -> Tally {
        Tally(self.add(epoch, Slot::Tally, change as i64).await)
    }

    async fn add(&self, epoch: Epoch, slot: Slot, amount: i64) -> i64 {
        let key = Keys::slot(epoch, slot);
        self.attempt.ask(Action::Add { key, amount }).await.sum()
    }

    pub async fn publish_hosts(&self, epoch: Epoch, hosts: &Hosts) {
        let placement = hosts.placement();
        self.set(Keys::hosts(), &Directory { epoch, placement })
            .await;
    }

    /// Makes a key exist, without changing a decision that it already holds.
    pub async fn wake(&self, key: String) {
        self.append(key, &Decision::Superseded).await;
    }

    pub async fn exists(&self, key: String) -> bool {
        self.attempt.ask(Action::Exists { key }).await == Reply::Found(true)
    }

    async fn peek_bytes(&self, key: String) -> Option<Vec<u8>> {
        self.attempt.ask(Action::Peek { key }).await.value()
    }

    pub async fn peek<T: DeserializeOwned>(&self, key: String) -> Result<Option<T>, Failure> {
        let bytes = self.peek_bytes(key.clone()).await;
        bytes.map(|bytes| wire::decode(&key, &bytes)).transpose()
    }

    /// Reads all the values that have been appended under a key.
    pub async fn peek_all<T: DeserializeOwned>(&self, key: String) -> Result<Vec<T>, Failure> {
        wire::decode_all(
            &key,
            &self.peek_bytes(key.clone()).await.unwrap_or_default(),
        )
    }

    pub async fn set(&self, key: String, value: &impl Serialize) {
        let value = wire::encode(value);
        self.attempt.ask(Action::Set { key, value }).await;
    }

    pub async fn append(&self, key: String, value: &impl Serialize) {
        self.append_bytes(key, wire::encode(value)).await;
    }

    pub async fn append_bytes(&self, key: String, value: Vec<u8>) {
        self.attempt.ask(Action::Append { key, value }).await;
    }

    pub async fn delete(&self, key: String) {
        self.attempt.ask(Action::Delete { key }).await;
    }
}
