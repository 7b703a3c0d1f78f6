//! Says who is at fault when a call cannot commit, and what to do next.

mod absence;
mod cause;
mod mismatch;
mod stall;
mod strangers;

use std::time::Duration;

use super::counters::TicketChange;
use super::hosts::Hosts;
use super::keys::{Keys, Slot};
use super::member::Member;
use super::roll::Roll;
use super::wire::{Decision, Head};
use super::{Failure, FailureKind, Identity};
use crate::{Rank, ranks};

/// How many ranks, hosts or steps are looked into one by one.
const INSPECTED: usize = 4;

/// Where a member is when it can wait no longer.
#[derive(Debug, Clone, Copy)]
pub(super) enum Stage {
    Gathering {
        leader_is_silent: bool,
    },
    /// With whether every live member has had the time to say where it is.
    Connecting {
        all_had_time: bool,
    },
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
fn locate_all(roll: &Roll, ranks: &[Rank]) -> String {
    let records = ranks.iter().filter_map(|&rank| roll.record(rank));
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

impl Member {
    /// Ends a stage that this member can wait in no longer, and returns the decision that holds.
    pub(super) async fn give_up(&mut self, head: &Head, stage: Stage) -> Result<Decision, Failure> {
        let slot = match stage {
            Stage::Gathering { .. } => Slot::Go,
            Stage::Connecting { .. } => Slot::Commit,
        };
        let tickets = self.tickets(head.epoch, TicketChange::Seal).await;
        if let Some(reason) = self.abort_reason() {
            return self.conclude(head, slot, self.local_failure(&reason)).await;
        }
        // The first to seal reads the roll, on behalf of all. If the last member has only just
        // come, the leader is about to decide.
        let all_came = slot == Slot::Go && tickets.drawn() + 1 >= head.size;
        if all_came && self.leads() {
            return self.judge(head).await;
        }
        let key = Keys::slot(head.epoch, slot);
        if (tickets.seals() > 1 || all_came) && self.wait(&key, self.now() + self.grace()).await {
            return self.decision(head.epoch, slot).await;
        }
        let failure = match stage {
            Stage::Gathering { leader_is_silent } => {
                self.absence(head, tickets, leader_is_silent).await?
            }
            Stage::Connecting { all_had_time } => self.stall(head, all_had_time).await?,
        };
        self.conclude(head, slot, failure).await
    }

    /// Ends a stage with a failure, unless it has been decided. Returns the decision that holds.
    pub(super) async fn fail(
        &self,
        head: &Head,
        slot: Slot,
        failure: Failure,
    ) -> Result<Decision, Failure> {
        self.tickets(head.epoch, TicketChange::Seal).await;
        self.conclude(head, slot, failure).await
    }

    async fn conclude(
        &self,
        head: &Head,
        slot: Slot,
        failure: Failure,
    ) -> Result<Decision, Failure> {
        let decision = self.decide(head, slot, Decision::Fail(failure)).await;
        self.wake(Keys::slot(head.epoch, Slot::Full)).await;
        decision
    }

    fn local_failure(&self, reason: &str) -> Failure {
        self.failure_of(self.config.rank, &self.config.identity, reason)
    }

    fn failure_of(&self, rank: Rank, identity: &Identity, reason: &str) -> Failure {
        let subject = &self.config.subject;
        let lines = vec![
            format!("{} failed in {subject}: {reason}", locate(rank, identity)),
            "Mend the cause there, then start every member again.".into(),
        ];
        failure(FailureKind::PeerFailed, lines)
    }

    pub(super) fn replaced(&self) -> Failure {
        let leader = self.config.members.lowest();
        let lines = vec![
            format!(
                "a newer attempt at {} replaced this one.",
                self.config.subject
            ),
            format!("Either rank {leader} started again, or two processes claim rank {leader}."),
            "Give each process its own rank, and each job its own store.".into(),
        ];
        failure(FailureKind::Replaced, lines)
    }

    fn headline(&self, behind: usize, did: &str, limit: Duration) -> String {
        let size = self.config.members.size() as usize;
        let (done, seconds) = (size.saturating_sub(behind), seconds(limit));
        format!(
            "{done} of {size} ranks of {} {did} within {seconds} s.",
            self.config.subject
        )
    }
}

fn seconds(length: Duration) -> f64 {
    (length.as_secs_f64() * 1000.0).round() / 1000.0
}
