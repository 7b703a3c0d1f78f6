//! Members that have not checked in by the deadline.

use super::Diagnosis;
use super::{INSPECTED, host_phrase, hosts_of_absent, locate_all, timeout};
use crate::checkin::counters::Tickets;
use crate::checkin::hosts::Hosts;
use crate::checkin::keys::{Keys, Slot};
use crate::checkin::roster::Roster;
use crate::checkin::wire::{Decision, Head, Status};
use crate::checkin::{Epoch, Failure, StoreHost};
use crate::{Rank, ranks};

/// How far a chain of waiting ranks is followed, and how many peers are asked after one by one.
const REACH: u32 = 32;
const ROUTING_CURE: &str =
    "Set RANKGROUPS_INSTALL=1 for every rank, or for none, and patch torch alike on all.";

impl Diagnosis<'_> {
    /// The deadline passed before *go*, with so many tickets drawn.
    pub async fn absence(
        &self,
        head: &Head,
        tickets: Tickets,
        leader_is_silent: bool,
    ) -> Result<Failure, Failure> {
        let (leader, rank) = (self.request.members.lowest(), self.request.rank);
        let roster = self.store.roster(head).await?;
        let mut culprits = roster.absent(&self.request.members);
        let behind = head.size.saturating_sub(tickets.drawn() + 1) as usize;
        let mut lines = vec![self.headline(
            culprits.len().max(behind),
            "checked in",
            self.attempt.timeout,
        )];
        let hosts = self.hosts(&roster).await;
        if self.request.makes_world {
            self.store.publish_hosts(head.epoch, &hosts).await;
        }
        lines.extend(self.whereabouts(&culprits, &hosts).await);
        if self.has_outwaited(&culprits).await {
            culprits = vec![rank];
        }
        if culprits.is_empty() && behind > 0 {
            culprits = roster.never_heard_from(&[leader, rank]);
            if culprits.is_empty() {
                culprits.extend(roster.last_arrival);
            }
            lines.push(format!(
                "{}: began to check in, and then fell silent or ran out of time.",
                locate_all(&roster, &culprits)
            ));
        }
        if !self.request.leads() && (leader_is_silent || culprits.is_empty()) {
            culprits.push(leader);
            lines.push(format!(
                "{}: opened this attempt but no longer answers. It has died, is stopped or cut \
                 off, or belongs to an earlier job.",
                locate_all(&roster, &[leader])
            ));
        }
        lines.extend(self.disagreements(head, &roster).await);
        Ok(timeout(&culprits, &hosts, lines))
    }

    /// Whether these ranks came, and left again, while this one was suspended.
    async fn has_outwaited(&self, absent: &[Rank]) -> bool {
        let here = self.request.keys.head();
        match absent.first().filter(|_| self.attempt.was_suspended()) {
            Some(&rank) => self.status(rank).await.is_some_and(|s| s.place.0 == here),
            None => false,
        }
    }

    /// The deadline passed, or this member failed, with no live epoch to join.
    pub async fn leaderless(&self, found: Option<Epoch>) -> Failure {
        if let Some(reason) = self.attempt.abort_reason() {
            return self.local_failure(&reason);
        }
        let (members, rank) = (self.request.members.clone(), self.request.rank);
        let leader = members.lowest();
        let mut culprits = vec![leader];
        // A survivor expects to find the attempt that has made its world, or one that has failed.
        let strange = found.filter(|_| self.request.last_epoch.is_none());
        if strange.is_none() && members.size() <= REACH {
            for peer in members
                .iter()
                .filter(|&peer| peer != leader && peer != rank)
            {
                let place = self.status(peer).await.map(|status| status.place);
                if place != Some((self.request.keys.head(), found)) {
                    culprits.push(peer);
                }
            }
        }
        // A store that torch has made lets rank 0 go on only once all ranks have connected to it.
        let may_await_clients = found.is_none()
            && self.request.makes_world
            && self.request.unrouted_key.is_some()
            && self.request.store_host == StoreHost::Rank0
            && !self.is_unrouted(leader).await;
        if may_await_clients && culprits.len() > 1 {
            culprits.remove(0);
        }
        let culprits = ranks::sorted(&culprits);
        // Each member is on its own here, and the directory of a large job is large.
        let hosts = match self.attempt.roster_is_cheap() || self.attempt.watches_leader() {
            true => self.hosts(&Roster::default()).await,
            false => Hosts::default(),
        };
        let mut lines = vec![format!(
            "rank {leader}, which leads {}, opened no attempt for rank {rank} within {} s.",
            self.request.subject,
            super::seconds(self.attempt.timeout)
        )];
        if let Some(epoch) = strange {
            lines.push(format!(
                "The store holds one that has no place left for rank {rank}: that is an earlier \
                 attempt, or a duplicate rank {rank} took the place."
            ));
            for slot in [Slot::Go, Slot::Commit] {
                if let Ok(Some(Decision::Fail(earlier))) =
                    self.store.decision_if_any(epoch, slot).await
                {
                    lines.push(format!(
                        "It failed: {}",
                        earlier.message.replace('\n', "\n  ")
                    ));
                    if self.attempt.was_suspended() {
                        return timeout(&[rank], &hosts, lines);
                    }
                    break;
                }
            }
            lines.push(format!(
                "Check that rank {leader} is running, and that no two processes share a rank."
            ));
            lines.extend(hosts_of_absent(&culprits, &hosts));
        } else {
            lines.extend(self.whereabouts(&culprits, &hosts).await);
            if may_await_clients {
                let hint = "Rank 0's store answers. If the program or torch has made that store, \
                            rank 0 is waiting for all ranks to connect to it.";
                lines.push(hint.into());
            }
        }
        timeout(&culprits, &hosts, lines)
    }

    /// What is known of ranks that are not here.
    async fn whereabouts(&self, absent: &[Rank], hosts: &Hosts) -> Vec<String> {
        let (mut lines, mut unseen, mut gone, mut unrouted) = (vec![], vec![], vec![], vec![]);
        let mut chain_ends = Vec::new();
        let (inspected, others) = absent.split_at(absent.len().min(INSPECTED));
        for &rank in inspected {
            match self.status(rank).await {
                Some(status) if status.place.0 == self.request.keys.head() => gone.push(rank),
                Some(status) => {
                    let (line, end) = self.elsewhere(rank, status).await;
                    lines.push(line);
                    chain_ends.push(end);
                }
                None if self.is_unrouted(rank).await => unrouted.push(rank),
                None => unseen.push(rank),
            }
        }
        // The others are taken to be like those inspected only if some of these never came.
        let others_are_unseen = !unseen.is_empty();
        if others_are_unseen {
            unseen.extend(others);
        }
        let is_resume = self.request.last_epoch.is_some();
        if chain_ends.contains(&None) && is_resume {
            lines.push("Call abort on the ranks that wait elsewhere, and then resume.".into());
        } else if chain_ends.contains(&None) {
            lines.push("Create groups in one order on all their members, or pass them to init_dist as one layout.".into());
        } else if let Some(Some(end)) = chain_ends.first() {
            lines.push(format!("Look at rank {end}, where that chain ends."));
        }
        if !gone.is_empty() {
            lines.push(format!(
                "{}: made this call, but missed this attempt or gave up before rank {} opened it.",
                ranks::phrase(&gone),
                self.request.members.lowest()
            ));
        }
        if !unrouted.is_empty() {
            lines.push(format!(
                "{}: wrote torch's own keys for this call, so it started without routing. {ROUTING_CURE}",
                ranks::phrase(&unrouted)
            ));
        }
        lines.extend(hosts_of_absent(
            &ranks::sorted(&[gone, unrouted].concat()),
            hosts,
        ));
        if !others_are_unseen && !others.is_empty() {
            lines.push(format!("{}: also missing.", ranks::phrase(others)));
            lines.extend(hosts_of_absent(others, hosts));
        }
        if let [first, rest @ ..] = &unseen[..] {
            let (needs, its) = match rest {
                [] => (self.groups_needing(*first), "its process"),
                _ => (String::new(), "their processes"),
            };
            let who = ranks::phrase(&unseen);
            lines.push(match is_resume {
                true => format!("{who}: has not called resume, and no new process has come."),
                false => format!("{who}: never arrived{needs}."),
            });
            lines.extend(hosts_of_absent(&unseen, hosts));
            let strangers = Vec::from_iter(unseen.iter().copied().filter(|&r| !hosts.knows(r)));
            if !hosts.silent.is_empty() && !strangers.is_empty() {
                let silent = host_phrase(&hosts.silent);
                lines.push(format!("No rank has come from {silent}."));
            } else if hosts.has_whole_hosts && !strangers.is_empty() {
                lines.push(format!(
                    "A whole host is missing, or several: none that came runs {}.",
                    ranks::phrase(&strangers)
                ));
            }
            let store = &self.attempt.store_name;
            lines.push(format!(
                "Check that {its} started, made this call and can reach the store at {store}."
            ));
            if self.request.unrouted_key.is_some() {
                lines.push(format!(
                    "A missing rank may also have started without routing. {ROUTING_CURE}"
                ));
            }
        }
        lines
    }

    async fn is_unrouted(&self, rank: Rank) -> bool {
        match (
            &self.request.unrouted_key,
            self.request.members.index_of(rank),
        ) {
            (Some(key), Some(index)) if !key.is_empty() => {
                self.store.exists(format!("{key}{index}")).await
            }
            _ => false,
        }
    }

    /// Follows who waits for whom, from a rank that is in another call. Also returns the rank at
    /// which the chain ends, unless it is a cycle.
    async fn elsewhere(&self, rank: Rank, status: Status) -> (String, Option<Rank>) {
        let Status { host, subject, .. } = status;
        let Some(mut awaits) = status.awaits else {
            return (
                format!("rank {rank} on {host}: still connecting in {subject}."),
                Some(rank),
            );
        };
        let mut line = format!("rank {rank} on {host}: waiting in {subject} for rank {awaits}");
        let mut seen = vec![rank];
        let here = self.request.keys.head();
        while !seen.contains(&awaits) && seen.len() < REACH as usize {
            seen.push(awaits);
            match self.status(awaits).await {
                Some(next) if next.place.0 == here || awaits == self.request.rank => {
                    let subject = &self.request.subject;
                    return (
                        format!("{line}, which waits in {subject} for rank {rank}: a cycle."),
                        None,
                    );
                }
                Some(Status {
                    subject,
                    awaits: Some(next),
                    ..
                }) => {
                    line += &format!(", which waits in {subject} for rank {next}");
                    awaits = next;
                }
                _ => return (line + ".", Some(awaits)),
            }
        }
        match seen.contains(&awaits) {
            true => (line + ": a cycle.", None),
            false => (line + ".", Some(awaits)),
        }
    }

    /// What a rank has said of itself since this call began.
    async fn status(&self, rank: Rank) -> Option<Status> {
        let status: Status = self.store.peek(Keys::status(rank)).await.ok()??;
        (status.written >= self.attempt.started).then_some(status)
    }

    fn groups_needing(&self, rank: Rank) -> String {
        let groups = self
            .request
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
}
