//! A store in memory that behaves as a `TCPStore` does.

use std::collections::HashMap;

use rankgroups_core::checkin::{Action, Reply};

/// As a `TCPStore` would count it.
#[derive(Debug, Clone, Copy, Default)]
pub struct Traffic {
    pub requests: u64,
    /// Requests that the store answers.
    pub round_trips: u64,
    /// Keys and values, in both directions.
    pub bytes: u64,
}

impl Traffic {
    pub(super) fn add(&mut self, requests: u64, round_trips: u64, bytes: usize) {
        self.requests += requests;
        self.round_trips += round_trips;
        self.bytes += bytes as u64;
    }
}

#[derive(Default)]
pub struct Store {
    pub values: HashMap<String, Vec<u8>>,
    /// The processes that are blocked on each key.
    waiters: HashMap<String, Vec<usize>>,
    /// How many keys each of them still lacks.
    lacking: HashMap<usize, usize>,
    /// Those whose last key has come since the simulation last looked.
    pub(super) woken: Vec<usize>,
}

impl Store {
    /// Serves a request that does not block.
    pub(super) fn serve(&mut self, request: Action, traffic: &mut Traffic) -> Reply {
        match request {
            Action::Exists { key } => {
                traffic.add(1, 1, key.len() + 1);
                Reply::Found(self.values.contains_key(&key))
            }
            Action::Peek { key } => {
                // Even if it is absent.
                self.wake(&key);
                let value = self.values.get(&key).cloned();
                traffic.add(1, 1, key.len() + value.as_ref().map_or(0, Vec::len));
                Reply::Value(value)
            }
            Action::Set { key, value } => {
                traffic.add(1, 0, key.len() + value.len());
                *self.entry(key) = value;
                Reply::Done
            }
            Action::Append { key, value } => {
                traffic.add(1, 0, key.len() + value.len());
                self.entry(key).extend(value);
                Reply::Done
            }
            Action::SetOnce { key, value } => {
                traffic.add(1, 1, key.len() + 2 * value.len());
                let held = self.entry(key);
                if held.is_empty() {
                    *held = value;
                }
                Reply::Value(Some(held.clone()))
            }
            Action::Add { key, amount } => {
                traffic.add(1, 1, key.len() + 16);
                let held = self.entry(key);
                let sum = held.first_chunk().map_or(0, |&b| i64::from_le_bytes(b)) + amount;
                *held = sum.to_le_bytes().into();
                Reply::Sum(sum)
            }
            Action::Delete { key } => {
                traffic.add(1, 1, key.len() + 8);
                self.values.remove(&key);
                Reply::Done
            }
            other => unreachable!("{other:?} is not for the store to answer at once"),
        }
    }

    /// Blocks a process until each of these keys has existed.
    pub(super) fn block(&mut self, process: usize, keys: &[String], traffic: &mut Traffic) {
        traffic.add(1, 1, keys.iter().map(String::len).sum());
        for key in keys.iter().filter(|key| !self.values.contains_key(*key)) {
            self.waiters.entry(key.clone()).or_default().push(process);
            *self.lacking.entry(process).or_default() += 1;
        }
    }

    pub(super) fn forget(&mut self, process: usize) {
        self.lacking.remove(&process);
        for waiters in self.waiters.values_mut() {
            waiters.retain(|&waiter| waiter != process);
        }
    }

    pub(super) fn blocks(&self, process: usize) -> bool {
        self.lacking.contains_key(&process)
    }

    /// What follows a wait for the same keys. One that has gone since is empty.
    pub(super) fn read(&self, keys: &[String], traffic: &mut Traffic) -> Vec<Vec<u8>> {
        let values = keys
            .iter()
            .map(|key| self.values.get(key).cloned().unwrap_or_default());
        let values: Vec<Vec<u8>> = values.collect();
        let bytes = keys
            .iter()
            .map(String::len)
            .chain(values.iter().map(Vec::len));
        traffic.add(1, 1, bytes.sum());
        values
    }

    /// The value under `key`, about to be written.
    fn entry(&mut self, key: String) -> &mut Vec<u8> {
        self.wake(&key);
        self.values.entry(key).or_default()
    }

    fn wake(&mut self, key: &str) {
        for process in self.waiters.remove(key).unwrap_or_default() {
            match self.lacking.remove(&process) {
                Some(lacking @ 2..) => drop(self.lacking.insert(process, lacking - 1)),
                _ => self.woken.push(process),
            }
        }
    }
}
