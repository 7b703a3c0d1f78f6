//! Says who is at fault when a call cannot commit, and what to do next.

mod absence;
mod cause;
mod mismatch;
mod origins;
mod stall;
pub mod unavailable;

use std::time::Duration;

use super::attempt::Attempt;
use super::hosts::{Directory, Hosts};
use super::keys::Keys;
use super::pace::Pace;
use super::roster::Roster;
use super::store::Store;
use super::{Failure, FailureKind, Identity, Request};
use crate::{Rank, ranks};

/// How many ranks, hosts or steps are looked into one by one.
const INSPECTED: usize = 4;

/// Reads what the store holds on a call, and changes nothing that decides it.
#[derive(Clone, Copy)]
pub(super) struct Diagnosis<'a> {
    request: &'a Request,
    attempt: &'a Attempt<'a>,
    store: Store<'a>,
    pace: Pace<'a>,
}

fn failure(kind: FailureKind, lines: Vec<String>) -> Failure {
    Failure::new(kind, lines.join("\n  "))
}

fn timeout(culprits: &[Rank], hosts: &Hosts, lines: Vec<String>) -> Failure {
    let culprits = ranks::sorted(culprits);
    Failure {
        hosts: hosts.place(culprits.iter().copied()),
        ..failure(FailureKind::Timeout(ranks::runs(&culprits)), lines)
    }
}

/// Where ranks that have not come should be.
fn hosts_of_absent(absent: &[Rank], hosts: &Hosts) -> Vec<String> {
    let (everyone, placement) = (hosts.placement(), hosts.place(absent.iter().copied()));
    let describe = |entry: &(String, Vec<(Rank, Rank)>)| {
        let (host, own) = (&entry.0, Vec::from_iter(ranks::in_runs(&entry.1)));
        match own.len() > 1 && everyone.contains(entry) {
            true => format!("All of host {host} is missing: {}.", ranks::phrase(&own)),
            false => format!("Look for {} on host {host}.", ranks::phrase(&own)),
        }
    };
    let mut lines = Vec::from_iter(placement.iter().take(INSPECTED).map(describe));
    if placement.len() > INSPECTED {
        lines.push(format!(
            "Ranks are missing on {} more hosts.",
            placement.len() - INSPECTED
        ));
    }
    lines
}

/// `rank 2 on node1`, with gloo's address if there is one.
fn locate(rank: Rank, identity: &Identity) -> String {
    match identity.address.as_str() {
        "" => format!("rank {rank} on {}", identity.host),
        address => format!("rank {rank} on {} ({address})", identity.host),
    }
}

/// The ranks as a phrase, with their hosts.
fn locate_all(roster: &Roster, ranks: &[Rank]) -> String {
    let records = ranks.iter().filter_map(|&rank| roster.record(rank));
    let mut hosts: Vec<&str> = records
        .map(|record| record.identity.host.as_str())
        .collect();
    hosts.sort_unstable();
    hosts.dedup();
    let rest = match hosts.len().saturating_sub(INSPECTED) {
        0 => String::new(),
        more => format!(" and {more} more hosts"),
    };
    hosts.truncate(INSPECTED);
    format!("{} on {}{rest}", ranks::phrase(ranks), hosts.join(", "))
}

impl<'a> Diagnosis<'a> {
    pub fn new(attempt: &'a Attempt) -> Self {
        Self {
            request: attempt.request,
            attempt,
            store: Store::new(attempt),
            pace: Pace::new(attempt),
        }
    }

    /// From the store's directory, if that is this world's or there is no world yet; then from this
    /// member, and from the roster.
    async fn hosts(&self, roster: &Roster) -> Hosts {
        let directory: Option<Directory> = self.store.peek(Keys::hosts()).await.unwrap_or_default();
        let applies = |d: &Directory| self.request.makes_world || self.request.keys.is_in(d.epoch);
        let placement = directory.filter(applies).map(|d| d.placement);
        let mut hosts = Hosts::new(&placement.unwrap_or_default());
        hosts.learn([(self.request.rank, &self.attempt.identity)].into_iter());
        hosts.learn(roster.identities());
        hosts.has_whole_hosts = self.request.makes_world
            && !roster.records.is_empty()
            && roster
                .identities()
                .all(|(_, who)| !who.neighbours.is_empty());
        hosts
    }

    pub fn local_failure(&self, reason: &str) -> Failure {
        self.failure_of(self.request.rank, &self.attempt.identity, reason)
    }

    fn failure_of(&self, rank: Rank, identity: &Identity, reason: &str) -> Failure {
        let subject = &self.request.subject;
        let lines = vec![
            format!("{} failed in {subject}: {reason}", locate(rank, identity)),
            "Mend the cause there, then start every member again.".into(),
        ];
        failure(FailureKind::PeerFailed, lines)
    }

    pub(super) fn replaced(&self) -> Failure {
        let leader = self.request.members.lowest();
        let lines = vec![
            format!(
                "a newer attempt at {} replaced this one.",
                self.request.subject
            ),
            format!("Either rank {leader} started again, or two processes claim rank {leader}."),
            "Give each process its own rank, and each job its own store.".into(),
        ];
        failure(FailureKind::Replaced, lines)
    }

    fn headline(&self, behind: usize, did: &str, limit: Duration) -> String {
        let size = self.request.members.size() as usize;
        let (done, seconds) = (size.saturating_sub(behind), seconds(limit));
        format!(
            "{done} of {size} ranks of {} {did} within {seconds} s.",
            self.request.subject
        )
    }
}

fn seconds(length: Duration) -> f64 {
    (length.as_secs_f64() * 1000.0).round() / 1000.0
}
