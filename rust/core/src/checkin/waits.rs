//! Blocking in the store, which cannot cancel a wait.

use std::time::Duration;

use super::action::{Action, Reply};
use super::attempt::Attempt;
use super::pace::Pace;
use super::store::Store;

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

    fn action(&self, until: Duration) -> Action {
        match self.clone() {
            Self::Wait(key) => Action::Wait { key, until },
            Self::Fetch(keys) => Action::Fetch { keys, until },
        }
    }
}

pub(super) struct Waits<'a> {
    attempt: &'a Attempt<'a>,
    /// One that was late, and still occupies the driver's connection.
    unfinished: Option<Blocking>,
}

impl<'a> Waits<'a> {
    pub fn new(attempt: &'a Attempt) -> Self {
        Self {
            attempt,
            unfinished: None,
        }
    }

    /// Whether the key appeared by `until`.
    pub async fn wait(&mut self, key: &str, until: Duration) -> bool {
        self.block(Blocking::Wait(key.into()), until).await
    }

    /// Whether it returned by `until`.
    pub async fn block(&mut self, blocking: Blocking, until: Duration) -> bool {
        if self.unfinished.as_ref() != Some(&blocking) {
            self.finish().await;
        }
        let returned = self.attempt.ask(blocking.action(until)).await == Reply::Done;
        self.unfinished = (!returned).then_some(blocking);
        returned
    }

    /// Ends a late wait, by making its keys appear.
    pub async fn finish(&mut self) {
        let attempt = self.attempt;
        while let Some(blocking) = self.unfinished.take() {
            for key in blocking.keys() {
                Store::new(attempt).wake(key.clone()).await;
            }
            let action = blocking.action(attempt.now() + Pace::new(attempt).grace());
            self.unfinished = (attempt.ask(action).await != Reply::Done).then_some(blocking);
        }
    }
}
