//! What a store shows of the calls under way, to someone outside the job. It only reads.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use serde::de::DeserializeOwned;

use super::hosts::{Directory, Hosts, Placement};
use super::keys::{Keys, Slot};
use super::roster::Roster;
use super::wire::{self, Decision, Head, Status, Waiter};
use super::{Epoch, Failure, Identity};
use crate::{Members, Rank, ranks};

/// How many of a call's waiters are asked whether they still wait.
const ASKED: usize = 3;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum State {
    Gathering,
    Connecting,
    Failed,
    Done,
}

/// One call. A host's name is empty where nobody knows it, and so are its ranks.
#[derive(Debug, Clone)]
pub struct CallStatus {
    pub subject: String,
    pub state: State,
    pub size: u32,
    /// By the wall clocks of its members.
    pub started: Duration,
    pub deadline: Duration,
    pub arrived: Placement,
    /// Those that have not arrived or, after *go*, have not connected.
    pub awaited: Placement,
    pub error: Option<String>,
}

struct Reader<Read> {
    read: Read,
    now: Duration,
    hosts: Hosts,
    /// The launcher's list of hosts, while a call that makes the world is being read.
    listed: Option<Vec<String>>,
}

/// The latest attempt at a world, and then every slow later call, oldest first.
pub fn read_status(
    read: impl FnMut(&str) -> Option<Vec<u8>>,
    world_key: &str,
    now: Duration,
) -> Result<Vec<CallStatus>, Failure> {
    let hosts = Hosts::default();
    let mut reader = Reader {
        read,
        now,
        hosts,
        listed: None,
    };
    if let Some(directory) = reader.value::<Directory>(&Keys::hosts())? {
        reader.hosts = Hosts::new(&directory.placement);
    }
    let world = Keys::new(world_key).head();
    let mut calls: BTreeMap<String, Vec<Waiter>> = BTreeMap::from([(world.clone(), Vec::new())]);
    let listed = (reader.read)(&Keys::waiters()).unwrap_or_default();
    for waiter in wire::decode_all::<Waiter>(&Keys::waiters(), &listed)? {
        if waiter.deadline > now || waiter.head_key == world {
            calls
                .entry(waiter.head_key.clone())
                .or_default()
                .push(waiter);
        }
    }
    let mut calls_found = Vec::new();
    for (key, waiters) in calls {
        let found = reader.call(&key, &waiters, key == world)?;
        calls_found.extend(found.map(|found| (key != world, found)));
    }
    calls_found.sort_by_key(|(is_later, found)| (*is_later, found.started));
    Ok(calls_found.into_iter().map(|(_, each)| each).collect())
}

impl<Read: FnMut(&str) -> Option<Vec<u8>>> Reader<Read> {
    fn value<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>, Failure> {
        let bytes = (self.read)(key);
        bytes.map(|bytes| wire::decode(key, &bytes)).transpose()
    }

    fn call(
        &mut self,
        key: &str,
        waiters: &[Waiter],
        is_world: bool,
    ) -> Result<Option<CallStatus>, Failure> {
        let head: Option<Head> = self.value(key)?;
        let listed = waiters.iter().rev().find_map(|w| w.listed_hosts.clone());
        self.listed = listed.filter(|_| is_world);
        let mut live = None;
        for waiter in waiters.iter().rev().take(ASKED) {
            let status: Option<Status> = self.value(&Keys::status(waiter.rank))?;
            if status.is_some_and(|status| status.place.0 == key) {
                live = live.or(Some(waiter));
            }
        }
        let joined = live.and_then(|waiter| waiter.epoch);
        let attempt = match joined.or(head.as_ref().map(|head| head.epoch)) {
            Some(epoch) if is_world || live.is_some() => Some((epoch, self.roster(epoch)?)),
            _ => None,
        };
        let began = attempt.iter().flat_map(|(_, roster)| &roster.records);
        let newest = began.map(|record| record.started).max();
        // Ranks that have come since the last attempt ended, and whose leader has opened no other.
        let leaderless = live.filter(|w| w.epoch.is_none() && Some(w.started) > newest);
        let members = |size: u32| {
            let listed = waiters.iter().rev().find_map(|w| w.members.as_ref());
            match listed.filter(|_| !is_world) {
                Some(runs) => Some(Vec::from_iter(ranks::in_runs(runs))),
                None => is_world.then(|| Members::World(size).iter().collect()),
            }
        };
        if let Some(last) = leaderless {
            let waiting = waiters.iter().filter(|w| w.deadline > last.started);
            let members = members(last.size).unwrap_or(vec![last.leader]);
            return Ok(Some(self.leaderless(last, waiting, &members)));
        }
        let Some((epoch, roster)) = attempt else {
            return Ok(None);
        };
        let (subject, size) = match (live, &head) {
            (Some(waiter), _) => (waiter.subject.clone(), waiter.size),
            (None, head) => (
                "the default group".into(),
                head.as_ref().map_or(0, |h| h.size),
            ),
        };
        let members = members(size).unwrap_or_default();
        let found = self.attempt(subject, size, epoch, &roster, &members)?;
        Ok(Some(found).filter(|s| is_world || s.state != State::Done))
    }

    fn learn<'a>(&mut self, seen: impl Iterator<Item = (Rank, &'a Identity)> + Clone, size: u32) {
        if self.listed.as_ref().is_some_and(|all| !all.is_empty()) {
            // The directory may be that of an earlier job on other hosts.
            self.hosts = Hosts::default();
        }
        self.hosts.learn(seen.clone());
        self.hosts.silent.clear();
        if let Some(listed) = &self.listed {
            self.hosts.eliminate(listed, seen, size);
        }
    }

    fn roster(&mut self, epoch: Epoch) -> Result<Roster, Failure> {
        let key = Keys::slot(epoch, Slot::Roster);
        Roster::parse(&key, &(self.read)(&key).unwrap_or_default())
    }

    fn leaderless<'a>(
        &mut self,
        last: &Waiter,
        waiting: impl Iterator<Item = &'a Waiter> + Clone,
        members: &[Rank],
    ) -> CallStatus {
        self.learn(waiting.clone().map(|w| (w.rank, &w.identity)), last.size);
        let here = HashSet::<Rank>::from_iter(waiting.clone().map(|waiter| waiter.rank));
        let awaited = members.iter().copied().filter(|rank| !here.contains(rank));
        let deadline = waiting
            .clone()
            .map(|w| w.deadline)
            .max()
            .unwrap_or_default();
        CallStatus {
            subject: last.subject.clone(),
            state: match deadline > self.now {
                true => State::Gathering,
                false => State::Failed,
            },
            size: last.size,
            started: waiting.map(|w| w.started).min().unwrap_or_default(),
            deadline,
            awaited: self.place(Vec::from_iter(awaited)),
            arrived: self.place(Vec::from_iter(here)),
            error: None,
        }
    }

    fn attempt(
        &mut self,
        subject: String,
        size: u32,
        epoch: Epoch,
        roster: &Roster,
        members: &[Rank],
    ) -> Result<CallStatus, Failure> {
        self.learn(roster.identities(), size);
        let go = self.value(&Keys::slot(epoch, Slot::Go))?;
        let commit = self.value(&Keys::slot(epoch, Slot::Commit))?;
        let absent = members
            .iter()
            .copied()
            .filter(|&r| roster.record(r).is_none());
        let (state, awaited, error) = match (go, commit) {
            (Some(Decision::Fail(failure)), _) | (_, Some(Decision::Fail(failure))) => (
                State::Failed,
                failure.missing_ranks(),
                Some(failure.message),
            ),
            (_, Some(Decision::Commit)) => (State::Done, Vec::new(), None),
            (Some(Decision::Go(_)), _) => match roster.unconnected() {
                (silent, connecting) if silent.is_empty() => (State::Connecting, connecting, None),
                (silent, _) => (State::Connecting, silent, None),
            },
            _ => (State::Gathering, absent.collect(), None),
        };
        let records = roster.records.iter();
        Ok(CallStatus {
            subject,
            state,
            size,
            started: records.clone().map(|r| r.started).min().unwrap_or_default(),
            deadline: records
                .clone()
                .map(|r| r.deadline)
                .min()
                .unwrap_or_default(),
            arrived: self.place(records.map(|record| record.rank).collect()),
            awaited: self.place(awaited),
            error,
        })
    }

    fn place(&self, mut ranks: Vec<Rank>) -> Placement {
        ranks.sort_unstable();
        ranks.dedup();
        let mut placement = self.hosts.place_missing(ranks.iter().copied());
        ranks.retain(|&rank| !self.hosts.knows(rank));
        placement.extend((!ranks.is_empty()).then(|| (String::new(), ranks::runs(&ranks))));
        placement
    }
}
