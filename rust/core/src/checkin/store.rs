//! A member's use of the store: decisions, waits, and plain reads and writes.

use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::keys::{Keys, Slot};
use super::member::Member;
use super::request::{Reply, Request};
use super::wire::{self, Decision, Head};
use super::{Epoch, Failure};

/// A request that was late, and still occupies the driver's connection.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Blocking {
    Wait(String),
    Fetch(Vec<String>),
}

impl Blocking {
    fn keys(&self) -> &[String] {
        match self {
            Self::Wait(key) => std::slice::from_ref(key),
            Self::Fetch(keys) => keys,
        }
    }

    fn request(&self, until: Duration) -> Request {
        match self.clone() {
            Self::Wait(key) => Request::Wait { key, until },
            Self::Fetch(keys) => Request::Fetch { keys, until },
        }
    }
}

impl Member {
    /// Writes a decision unless there is one, and returns the one that holds.
    pub async fn decide(
        &self,
        head: &Head,
        slot: Slot,
        ours: Decision,
    ) -> Result<Decision, Failure> {
        let key = Keys::slot(head.epoch, slot);
        let value = wire::encode(&ours);
        let request = Request::SetOnce {
            key: key.clone(),
            value: value.clone(),
        };
        let bytes = self.ask(request).await.value().unwrap_or_default();
        // Without libuv, torch's server wakes nobody for a key that is set this way.
        if bytes == value {
            self.wake(key.clone()).await;
        }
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
        match self.exists(Keys::slot(epoch, slot)).await {
            true => self.decision(epoch, slot).await.map(Some),
            false => Ok(None),
        }
    }

    pub async fn head_has_moved(&self, epoch: Epoch) -> Result<bool, Failure> {
        if self.config.quick.is_some() {
            return Ok(false);
        }
        let head: Option<Head> = self.peek(self.config.keys.head()).await?;
        Ok(head.is_none_or(|head| head.epoch != epoch))
    }

    /// Whether the key appeared by `until`.
    pub async fn wait(&mut self, key: &str, until: Duration) -> bool {
        self.block(Blocking::Wait(key.into()), until).await
    }

    /// Whether it returned by `until`.
    pub async fn block(&mut self, blocking: Blocking, until: Duration) -> bool {
        if self.unfinished.as_ref() != Some(&blocking) {
            self.finish_wait().await;
        }
        let returned = self.ask(blocking.request(until)).await == Reply::Done;
        self.was_slow |= !returned;
        self.unfinished = (!returned).then_some(blocking);
        returned
    }

    /// A store cannot cancel a wait, so this makes the awaited keys appear.
    pub async fn finish_wait(&mut self) {
        while let Some(blocking) = self.unfinished.take() {
            for key in blocking.keys() {
                self.wake(key.clone()).await;
            }
            let request = blocking.request(self.now() + self.grace());
            self.unfinished = (self.ask(request).await != Reply::Done).then_some(blocking);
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

    pub async fn exists(&self, key: String) -> bool {
        self.ask(Request::Exists { key }).await == Reply::Found(true)
    }

    pub async fn peek_bytes(&self, key: String) -> Option<Vec<u8>> {
        self.ask(Request::Peek { key }).await.value()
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

    pub async fn delete(&self, key: String) {
        self.ask(Request::Delete { key }).await;
    }
}
