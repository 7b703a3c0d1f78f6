//! Says who is at fault when a call cannot commit, and what to do next.

use super::keys::{Keys, Slot};
use super::member::{GRACE, Member, UPPER};
use super::roll::Roll;
use super::terms::only_in;
use super::wire::{Decision, Head, Record, Status};
use super::{Epoch, Failure, FailureKind};
use crate::{Rank, ranks};

/// How many missing ranks are looked into one by one.
const INSPECTED: usize = 4;
/// How far a chain of waiting ranks is followed, and how many peers are asked after one by one.
const REACH: u32 = 32;

fn failure(kind: FailureKind, lines: Vec<String>) -> Failure {
    let message = lines.join("\n  ");
    Failure { kind, message }
}

fn timeout(culprits: &[Rank], lines: Vec<String>) -> Failure {
    failure(
        FailureKind::Timeout(ranks::runs(&ranks::sorted(culprits))),
        lines,
    )
}

/// `rank 2 on node1`, with gloo's address if there is one.
fn locate(record: &Record) -> String {
    let Record { rank, identity, .. } = record;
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
    pub(super) async fn give_up(
        &mut self,
        head: &Head,
        stage: Slot,
        leader_is_silent: bool,
    ) -> Result<Decision, Failure> {
        let key = Keys::slot(head.epoch, stage);
        let seals = self.add(head.epoch, Slot::Tickets, UPPER).await / UPPER;
        let failure = if let Some(reason) = self.abort_reason() {
            self.local_failure(&reason, &[])
        } else if seals > 1 && self.wait(&key, self.now() + GRACE * 2).await {
            // The first to seal reads the roll, on behalf of all.
            return self.decision(head.epoch, stage).await;
        } else if stage == Slot::Go {
            self.absence(head, leader_is_silent).await?
        } else {
            self.stall(head).await?
        };
        let decision = self.decide(head, stage, Decision::Fail(failure)).await;
        self.wake(Keys::slot(head.epoch, Slot::Full)).await;
        decision
    }

    /// The leader's reason not to go, once every ticket is drawn.
    pub(super) async fn objection(&self, head: &Head) -> Option<Failure> {
        let roll = match self.roll(head).await {
            Ok(roll) => roll,
            Err(damage) => return Some(damage),
        };
        let failed = roll
            .records
            .iter()
            .find_map(|r| Some((r, r.failure.as_ref()?)));
        if let Some((record, reason)) = failed {
            return Some(self.failure_of(record, reason, &[]));
        }
        let lines = self.disagreements(head, &roll).await;
        if !lines.is_empty() {
            return Some(failure(FailureKind::Mismatch, lines));
        }
        if roll.records.len() != head.size as usize || !roll.absent(&self.config.members).is_empty()
        {
            return Some(super::wire::damaged(&Keys::slot(head.epoch, Slot::Roll)));
        }
        roll.better_address().map(|address| Failure {
            kind: FailureKind::Rebind(address.into()),
            message: format!(
                "ranks on the store's host listen on loopback, which other hosts cannot reach.\n  \
                 Give them {address} as the store's address, or set GLOO_SOCKET_IFNAME."
            ),
        })
    }

    async fn disagreements(&self, head: &Head, roll: &Roll) -> Vec<String> {
        let subject = &self.config.subject;
        if let Some([a, b]) = roll.duplicate() {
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
        if let Some([v4, v6]) = roll.mixed_families() {
            return vec![
                format!("{} uses IPv4 and {} uses IPv6.", locate(v4), locate(v6)),
                "Give every rank the store's address in one family, or set GLOO_SOCKET_IFNAME."
                    .into(),
            ];
        }
        let dissenters = roll.dissenters();
        if dissenters.is_empty() {
            return Vec::new();
        }
        let leader = self.config.members.lowest();
        let who = ranks::phrase(&dissenters);
        let mut lines = vec![format!(
            "{who} and rank {leader} disagree on what to build."
        )];
        let dissent = self.peek::<(Rank, Vec<String>)>(Keys::slot(head.epoch, Slot::Dissent));
        if let (Ok(Some((rank, theirs))), true) =
            (dissent.await, self.config.terms.digest() == head.digest)
        {
            let ours = self.config.terms.excerpt();
            for (rank, own, other) in [(leader, &ours, &theirs), (rank, &theirs, &ours)] {
                let who = roll
                    .record(rank)
                    .map_or_else(|| format!("rank {rank}"), locate);
                lines.push(format!("{who} has {}", only_in(own, other)));
            }
        }
        lines.push(
            "Pass the same layout and settings on every member, in the same order of calls.".into(),
        );
        lines
    }

    /// The deadline passed before *go*.
    async fn absence(&self, head: &Head, leader_is_silent: bool) -> Result<Failure, Failure> {
        let roll = self.roll(head).await?;
        let mut culprits = roll.absent(&self.config.members);
        let mut lines = vec![self.headline(culprits.len(), "checked in")];
        lines.extend(self.whereabouts(&culprits).await);
        if !self.leads() && (leader_is_silent || culprits.is_empty()) {
            let leader = self.config.members.lowest();
            culprits.push(leader);
            lines.push(format!(
                "{}: opened this attempt but no longer answers. It has died, is stopped or cut \
                 off, or belongs to an earlier job.",
                locate_all(&roll, &[leader])
            ));
        }
        lines.extend(self.disagreements(head, &roll).await);
        Ok(timeout(&culprits, lines))
    }

    /// The deadline passed, or this member failed, with no live epoch to join.
    pub(super) async fn leaderless(&mut self, found: Option<Epoch>) -> Failure {
        if let Some(reason) = self.abort_reason() {
            return self.local_failure(&reason, &[]);
        }
        let (members, rank) = (self.config.members.clone(), self.config.rank);
        let leader = members.lowest();
        self.report_wait(found, leader, &format!("rank {leader}"))
            .await;
        let mut culprits = vec![leader];
        if found.is_none() && members.size() <= REACH {
            for peer in members
                .iter()
                .filter(|&peer| peer != leader && peer != rank)
            {
                let place = self.status(peer).await.map(|status| status.place);
                if place != Some((self.config.keys.head(), found)) {
                    culprits.push(peer);
                }
            }
        }
        let culprits = ranks::sorted(&culprits);
        let mut lines = vec![format!(
            "rank {leader}, which leads {}, opened no attempt for rank {rank} within {} s.",
            self.config.subject,
            self.seconds()
        )];
        if let Some(epoch) = found {
            lines.push(format!(
                "The store holds one that has no place left for rank {rank}: that is an earlier \
                 attempt, or a duplicate rank {rank} took the place."
            ));
            for slot in [Slot::Go, Slot::Commit] {
                if let Ok(Some(Decision::Fail(earlier))) = self.decision_if_any(epoch, slot).await {
                    lines.push(format!(
                        "It failed: {}",
                        earlier.message.replace('\n', "\n  ")
                    ));
                    break;
                }
            }
            lines.push(format!(
                "Check that rank {leader} is running, and that no two processes share a rank."
            ));
        } else {
            lines.extend(self.whereabouts(&culprits).await);
        }
        timeout(&culprits, lines)
    }

    /// The deadline passed between *go* and *commit*.
    async fn stall(&self, head: &Head) -> Result<Failure, Failure> {
        let roll = self.roll(head).await?;
        let (mut silent, connecting) = roll.unconnected();
        silent.retain(|&rank| rank != self.config.rank);
        let mut lines = vec![self.headline(silent.len() + connecting.len(), "connected")];
        if !silent.is_empty() {
            lines.push(format!(
                "{}: checked in, then fell silent.",
                locate_all(&roll, &silent)
            ));
        }
        if !connecting.is_empty() {
            lines.push(format!(
                "{}: still connecting.",
                locate_all(&roll, &connecting)
            ));
        }
        let (culprits, advice) = match (silent.is_empty(), connecting.is_empty()) {
            (false, _) => (
                silent,
                "Look for a crash, a stopped process or a lost link there.",
            ),
            (true, false) => (
                connecting,
                "Check that these hosts can reach each other on any port.",
            ),
            (true, true) => (vec![self.config.rank], "Raise startup_timeout."),
        };
        lines.push(advice.into());
        Ok(timeout(&culprits, lines))
    }

    /// What is known of ranks that are not here.
    async fn whereabouts(&self, absent: &[Rank]) -> Vec<String> {
        let mut lines = Vec::new();
        let mut unseen = Vec::new();
        for (position, &rank) in absent.iter().enumerate() {
            let status = match position < INSPECTED {
                true => self.status(rank).await,
                false => None,
            };
            match status.filter(|status| status.place.0 != self.config.keys.head()) {
                Some(status) => lines.push(self.elsewhere(rank, status).await),
                None => unseen.push(rank),
            }
        }
        if !lines.is_empty() {
            lines.push("Create groups in one order on all their members, or pass them to init_dist as one layout.".into());
        }
        if let [first, rest @ ..] = &unseen[..] {
            let (needs, its) = match rest {
                [] => (self.groups_needing(*first), "its process"),
                _ => (String::new(), "their processes"),
            };
            lines.push(format!("{}: never arrived{needs}.", ranks::phrase(&unseen)));
            let store = &self.config.store;
            lines.push(format!(
                "Check that {its} started, made this call and can reach the store at {store}."
            ));
        }
        lines
    }

    /// Follows who waits for whom, from a rank that is in another call, perhaps back to this one.
    async fn elsewhere(&self, rank: Rank, status: Status) -> String {
        let Status {
            host,
            subject,
            mut awaits,
            ..
        } = status;
        let mut line = format!("rank {rank} on {host}: waiting in {subject} for rank {awaits}");
        let mut seen = vec![rank];
        let here = self.config.keys.head();
        while !seen.contains(&awaits) && seen.len() < REACH as usize {
            seen.push(awaits);
            match self.status(awaits).await {
                Some(next) if next.place.0 == here || awaits == self.config.rank => {
                    let subject = &self.config.subject;
                    return format!("{line}, which waits in {subject} for rank {rank}: a cycle.");
                }
                Some(next) => {
                    line += &format!(", which waits in {} for rank {}", next.subject, next.awaits);
                    awaits = next.awaits;
                }
                None => return line + ".",
            }
        }
        line + if seen.contains(&awaits) {
            ": a cycle."
        } else {
            "."
        }
    }

    /// What a rank has said of itself since this call began.
    async fn status(&self, rank: Rank) -> Option<Status> {
        let status: Status = self.peek(Keys::status(rank)).await.ok()??;
        (status.written >= self.config.started).then_some(status)
    }

    fn groups_needing(&self, rank: Rank) -> String {
        let groups = self
            .config
            .layout
            .iter()
            .flat_map(|layout| layout.groups_of(rank));
        let groups = groups.filter(|group| group.ranks.len() > 1).take(INSPECTED);
        match &groups.map(|group| group.to_string()).collect::<Vec<_>>()[..] {
            [] => String::new(),
            [only] => format!("; group {only} needs it"),
            [first @ .., last] => format!("; groups {} and {last} need it", first.join(", ")),
        }
    }

    fn local_failure(&self, reason: &str, silent: &[String]) -> Failure {
        let record = Record {
            rank: self.config.rank,
            identity: self.config.identity.clone(),
            agrees: true,
            failure: None,
        };
        self.failure_of(&record, reason, silent)
    }

    pub(super) fn connect_failure(&self, reason: &str, roll: &Roll) -> Failure {
        let silent = match roll.unconnected().0 {
            none if none.is_empty() => None,
            ranks => Some(format!(
                "{}: checked in, then fell silent, which may be the cause.",
                locate_all(roll, &ranks)
            )),
        };
        self.local_failure(reason, silent.as_slice())
    }

    fn failure_of(&self, record: &Record, reason: &str, notes: &[String]) -> Failure {
        let subject = &self.config.subject;
        let mut lines = vec![format!("{} failed in {subject}: {reason}", locate(record))];
        lines.extend_from_slice(notes);
        lines.push("Mend the cause there, then start every member again.".into());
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

    fn headline(&self, behind: usize, did: &str) -> String {
        let size = self.config.members.size() as usize;
        let (done, seconds) = (size.saturating_sub(behind), self.seconds());
        format!(
            "{done} of {size} ranks of {} {did} within {seconds} s.",
            self.config.subject
        )
    }

    fn seconds(&self) -> f64 {
        (self.config.deadline.as_secs_f64() * 1000.0).round() / 1000.0
    }
}
