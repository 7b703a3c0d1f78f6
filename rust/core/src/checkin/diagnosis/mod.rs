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
        hosts: hosts.place_missing(culprits.iter().copied()),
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
    format!("{} on {}", ranks::phrase(ranks), host_phrase(&hosts))
}

fn host_phrase(hosts: &[impl AsRef<str>]) -> String {
    let shown = Vec::from_iter(hosts.iter().take(INSPECTED).map(AsRef::as_ref)).join(", ");
    match hosts.len().saturating_sub(INSPECTED) {
        0 => shown,
        more => format!("{shown} and {more} more hosts"),
    }
}

/// Why members cannot connect, if gloo listens on loopback in a job that spans hosts.
fn loopback_cause(roster: &Roster) -> Option<String> {
    let on_loopback = roster.identities().filter(|(_, who)| who.is_on_loopback);
    let ranks = ranks::sorted(&Vec::from_iter(on_loopback.map(|(rank, _)| rank)));
    let host = &roster.record(*ranks.first()?)?.identity.host;
    let spans_hosts = roster.identities().any(|(_, who)| who.host != *host);
    spans_hosts.then(|| {
        format!(
            "{}: gloo listens on loopback, which other hosts cannot reach. Set \
             GLOO_SOCKET_IFNAME to an interface that joins the hosts.",
            locate_all(roster, &ranks)
        )
    })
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

    /// From the store's directory, then from this member and from the roster. A new world
    /// goes by the last one's directory only if the launcher lists no hosts.
    async fn hosts(&self, roster: &Roster) -> Hosts {
        let directory: Option<Directory> = self.store.peek(Keys::hosts()).await.unwrap_or_default();
        let applies = |directory: &Directory| match self.request.makes_world {
            true => self.request.host_list.is_none(),
            false => self.request.keys.is_in(directory.epoch),
        };
        let placement = directory.filter(applies).map(|d| d.placement);
        let mut hosts = Hosts::new(&placement.unwrap_or_default());
        hosts.learn([(self.request.rank, &self.attempt.identity)].into_iter());
        hosts.learn(roster.identities());
        if self.request.makes_world {
            let size = self.request.members.size();
            hosts.eliminate(self.request.listed_hosts(), roster.identities(), size);
        }
        hosts
    }

    /// These ascending ranks as a phrase, with the hosts that they are known to be on.
    pub async fn awaited(&self, roster: &Roster, absent: &[Rank]) -> String {
        // Thousands of later calls may wait at once, and the directory of a large job is large.
        let placement = match self.request.makes_world {
            true => (self.hosts(roster).await).place_missing(absent.iter().copied()),
            false => Vec::new(),
        };
        match &Vec::from_iter(placement.iter().map(|(host, _)| host))[..] {
            [] => ranks::phrase(absent),
            hosts => {
                let runs = placement.iter().flat_map(|(_, runs)| ranks::in_runs(runs));
                let is_all = absent.len() == 1 || runs.count() == absent.len();
                let on = if is_all { " on" } else { ", some on" };
                format!("{}{on} {}", ranks::phrase(absent), host_phrase(hosts))
            }
        }
    }

    pub fn local_failure(&self, reason: &str) -> Failure {
        self.failure_of(self.request.rank, &self.attempt.identity, reason)
    }

    fn failure_of(&self, rank: Rank, identity: &Identity, reason: &str) -> Failure {
        let subject = &self.request.subject;
        let lines = vec![
            format!("{} failed in {subject}: {reason}", locate(rank, identity)),
            "Mend the cause there, then try again on every member.".into(),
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
