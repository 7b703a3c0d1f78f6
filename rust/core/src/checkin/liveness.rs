//! Tells dead members from paused ones, so that nobody waits for the dead until the deadline.
//!
//! Each member listens on its *liveness port* for as long as the call lasts. A paused process
//! keeps the port open. A firewall may refuse connections to a live one, so a member counts as dead
//! only if its liveness port refuses twice and it has written no status in between.

use std::collections::BTreeMap;
use std::time::Duration;

use super::action::Action;
use super::attempt::Attempt;
use super::diagnosis::Diagnosis;
use super::keys::Keys;
use super::pace::Pace;
use super::store::Store;
use super::wire::{Head, Status};
use super::{Failure, Identity, Request};
use crate::Rank;

const PROBES_PER_LOOK: usize = 256;
/// Each suspect costs a round trip at every look.
const SUSPECTS: usize = 8;

pub(super) struct Liveness<'a> {
    request: &'a Request,
    attempt: &'a Attempt<'a>,
    store: Store<'a>,
    pace: Pace<'a>,
    diagnosis: Diagnosis<'a>,
    /// Where the next look goes on, in a group too large for one.
    cursor: usize,
    /// Whether any port has refused.
    pub has_suspected: bool,
    /// Since when each has refused, and its status then.
    suspects: BTreeMap<Rank, (Duration, Option<Status>)>,
}

impl<'a> Liveness<'a> {
    pub fn new(attempt: &'a Attempt) -> Self {
        Self {
            request: attempt.request,
            attempt,
            store: Store::new(attempt),
            pace: Pace::new(attempt),
            diagnosis: Diagnosis::new(attempt),
            cursor: 0,
            has_suspected: false,
            suspects: BTreeMap::new(),
        }
    }

    /// Takes one look at the leader, if this follower is one of those that watch it.
    pub async fn leaders_death(&mut self, head: &Head) -> Result<Option<Failure>, Failure> {
        let leader = (self.request.members.lowest(), &head.leader);
        let watched = self.attempt.watches_leader().then_some(leader);
        let dead = self
            .find_dead(head.poll_interval, watched.into_iter())
            .await;
        if dead.is_empty() {
            return Ok(None);
        }
        Ok(Some(
            self.diagnosis.death(&self.store.roster(head).await?, &dead),
        ))
    }

    /// Takes one look at a leader that signed the quick check-in, and has not opened the full one.
    pub async fn signers_death(&mut self) -> Option<Failure> {
        let leader = self
            .attempt
            .signers
            .0
            .record(self.request.members.lowest())?
            .clone();
        let watched = [(leader.rank, &leader.identity)].into_iter();
        let dead = self.find_dead(self.pace.poll_interval(), watched).await;
        (!dead.is_empty()).then(|| self.diagnosis.death(&self.attempt.signers.0, &dead))
    }

    /// Takes one look at members that have signed the roster, and returns those that are dead.
    pub async fn find_dead<'m>(
        &mut self,
        poll_interval: Duration,
        members: impl Iterator<Item = (Rank, &'m Identity)>,
    ) -> Vec<Rank> {
        let reachable =
            members.filter(|&(rank, peer)| rank != self.request.rank && self.reaches(peer));
        let (suspects, mut others): (Vec<_>, Vec<_>) =
            reachable.partition(|(rank, _)| self.suspects.contains_key(rank));
        let start = self.cursor % others.len().max(1);
        others.rotate_left(start);
        others.truncate(PROBES_PER_LOOK);
        self.cursor = start + others.len() + 1;

        let probed: Vec<(Rank, &Identity)> = suspects.into_iter().chain(others).collect();
        let ports = Vec::from_iter(
            probed
                .iter()
                .filter_map(|(_, peer)| peer.liveness_port.clone()),
        );
        if ports.is_empty() {
            return Vec::new();
        }
        let answers = self.attempt.ask(Action::Probe { ports }).await.probed();
        let refusing = probed
            .iter()
            .zip(answers)
            .filter(|(_, a)| *a == Some(false));
        let refusing = Vec::from_iter(refusing.map(|(&member, _)| member));

        self.has_suspected |= !refusing.is_empty();
        let mut earlier = std::mem::take(&mut self.suspects);
        let mut dead = Vec::new();
        for &(rank, peer) in refusing.iter().take(SUSPECTS) {
            let now = self.attempt.now();
            let status = self.store.peek(Keys::status(rank)).await.ok().flatten();
            // A process that has come to replace it writes under the same key.
            let status = status.filter(|own: &Status| own.pid == peer.pid && own.host == peer.host);
            match earlier.remove(&rank) {
                // It is alive behind a firewall, and its place goes to another.
                Some((_, then)) if status.is_some() && then != status => {}
                Some((since, _)) if now > since + self.pace.time_to_die(poll_interval) => {
                    dead.push(rank)
                }
                suspect => drop(self.suspects.insert(rank, suspect.unwrap_or((now, status)))),
            }
        }
        dead.sort_unstable();
        dead
    }

    /// Another host's loopback address would lead to this host.
    fn reaches(&self, peer: &Identity) -> bool {
        let own = &self.attempt.identity;
        peer.liveness_port
            .as_ref()
            .is_some_and(|liveness_port| !liveness_port.is_loopback() || peer.host == own.host)
    }
}
