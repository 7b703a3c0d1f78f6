//! Members that are all there, but must not connect.

use super::Diagnosis;
use super::{failure, locate};
use crate::checkin::keys::{Keys, Slot};
use crate::checkin::roster::Roster;
use crate::checkin::terms::only_in;
use crate::checkin::wire::{self, Head, Record};
use crate::checkin::{Failure, FailureKind, Resumption, Route};
use crate::{Rank, ranks};

impl Diagnosis<'_> {
    /// The leader's reason not to go, once every ticket is drawn.
    pub async fn objection(&self, head: &Head, roster: &Roster) -> Option<Failure> {
        let mut records = roster.records.iter();
        if let Some((record, reason)) = records.find_map(|r| Some((r, r.failure.as_ref()?))) {
            return Some(self.failure_of(record.rank, &record.identity, reason));
        }
        let lines = self.disagreements(head, roster).await;
        if !lines.is_empty() {
            return Some(failure(FailureKind::Mismatch, lines));
        }
        if !roster.is_complete(&self.request.members) {
            return Some(wire::damaged(&Keys::slot(head.epoch, Slot::Roster)));
        }
        if let Some(record) = Resumption::outsider(roster) {
            return Some(replaced(record));
        }
        if let Some([v4, v6]) = roster.mixed_families() {
            return Some(mixed_families(v4, v6));
        }
        if roster.strands_loopback() {
            return Some(stranded(roster.store_address()));
        }
        let mut records = roster.records.iter();
        if let Some(warning) =
            records.find_map(|r| self.odd_origin(head, r.rank, r.origin.as_ref()?))
        {
            self.attempt.io.log(warning).await;
        }
        None
    }

    pub(super) async fn disagreements(&self, head: &Head, roster: &Roster) -> Vec<String> {
        let subject = &self.request.subject;
        if let Some(lines) = self.origins_differ(head, roster) {
            return lines;
        }
        if let Some([a, b]) = roster.duplicate() {
            let [a_id, b_id] = [&a.identity, &b.identity];
            return vec![
                format!("two processes claim rank {} in {subject}.", a.rank),
                format!(
                    "pid {} on {}, and pid {} on {}.",
                    a_id.pid, a_id.host, b_id.pid, b_id.host
                ),
                "Give each process its own rank, and end what an earlier job left running.".into(),
            ];
        }
        let dissenters = roster.dissenters(head.digest);
        if dissenters.is_empty() {
            return Vec::new();
        }
        let leader = self.request.members.lowest();
        let who = ranks::phrase(&dissenters);
        let mut lines = vec![format!(
            "{who} and rank {leader} disagree on what to build."
        )];
        let dissent = self
            .store
            .peek::<(Rank, Vec<String>)>(Keys::slot(head.epoch, Slot::Dissent));
        if let (Ok(Some((rank, theirs))), true) =
            (dissent.await, self.request.terms.digest() == head.digest)
        {
            let ours = self.request.terms.excerpt();
            for (rank, own, other) in [(leader, &ours, &theirs), (rank, &theirs, &ours)] {
                let who = roster
                    .record(rank)
                    .map_or_else(|| format!("rank {rank}"), |r| locate(rank, &r.identity));
                lines.push(format!("{who} has {}", only_in(own, other)));
            }
        }
        lines.push(
            "Pass the same layout and settings on every member, in the same order of calls.".into(),
        );
        lines
    }
}

fn replaced(record: &Record) -> Failure {
    let (who, pid) = (locate(record.rank, &record.identity), record.identity.pid);
    let lines = vec![
        format!("{who}, pid {pid}, has come back after a new process took its place."),
        "End that process, and call resume again on the others.".into(),
    ];
    failure(FailureKind::Mismatch, lines)
}

/// Members try IPv4 first, so one that has reached the store over IPv6 may have no other way.
fn mixed_families(v4: &Record, v6: &Record) -> Failure {
    let kind = match &v6.identity.route {
        Route::Network(address) if address.contains(':') => {
            FailureKind::Rebind(Some(address.clone()))
        }
        _ => FailureKind::Mismatch,
    };
    let [v4, v6] = [v4, v6].map(|record| locate(record.rank, &record.identity));
    let cure = "Give every rank the store's address in one family, or set GLOO_SOCKET_IFNAME.";
    failure(
        kind,
        vec![format!("{v4} uses IPv4 and {v6} uses IPv6."), cure.into()],
    )
}

fn stranded(store_address: Option<&str>) -> Failure {
    let cure = match store_address {
        Some(address) => {
            format!("Give them {address} as the store's address, or set GLOO_SOCKET_IFNAME.")
        }
        None => "Set GLOO_SOCKET_IFNAME.".into(),
    };
    let cause =
        "ranks that reach the store over loopback listen there, which other hosts cannot reach.";
    failure(
        FailureKind::Rebind(store_address.map(String::from)),
        vec![cause.into(), cure],
    )
}
