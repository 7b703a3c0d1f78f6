//! Tells dead members from paused ones, so that nobody waits for the dead until the deadline.
//!
//! Each member listens on a port, its *beacon*, for as long as the call lasts. A paused process
//! keeps the port open. A firewall may refuse connections to a live one, so a member counts as dead
//! only if its beacon refuses twice and it has written no status in between.

use std::collections::BTreeMap;
use std::time::Duration;

use super::keys::Keys;
use super::member::Member;
use super::request::Request;
use super::wire::Head;
use super::{Failure, Identity};
use crate::Rank;

const PROBES_PER_LOOK: usize = 256;
/// Each suspect costs a round trip at every look.
const SUSPECTS: usize = 8;
/// How many followers watch the leader.
const WATCHERS: u32 = 8;

#[derive(Default)]
pub(super) struct Watch {
    /// Where the next look goes on, in a group too large for one.
    cursor: usize,
    /// Whether any beacon has refused.
    pub has_suspected: bool,
    /// Since when each has refused, and its status then.
    suspects: BTreeMap<Rank, (Duration, Option<Vec<u8>>)>,
}

impl Member {
    pub(super) fn watches_leader(&self) -> bool {
        let members = &self.config.members;
        let stride = members.size().div_ceil(WATCHERS);
        let index = members.index_of(self.config.rank).unwrap_or(0);
        !self.leads() && (index + 1) % stride == 0
    }

    /// Takes one look at the leader, if this follower is one of those that watch it.
    pub(super) async fn leaders_death(&mut self, head: &Head) -> Result<Option<Failure>, Failure> {
        let leader = (self.config.members.lowest(), &head.leader);
        let watched = self.watches_leader().then_some(leader);
        let dead = self.find_dead(head.pulse, watched.into_iter()).await;
        if dead.is_empty() {
            return Ok(None);
        }
        Ok(Some(self.death(&self.roll(head).await?, &dead)))
    }

    /// Takes one look at a leader that signed the quick check-in, and has not opened the full one.
    pub(super) async fn signers_death(&mut self) -> Option<Failure> {
        let leader = self
            .config
            .signers
            .0
            .record(self.config.members.lowest())?
            .clone();
        let watched = [(leader.rank, &leader.identity)].into_iter();
        let dead = self.find_dead(self.pulse(), watched).await;
        (!dead.is_empty()).then(|| self.death(&self.config.signers.0, &dead))
    }

    /// Takes one look at members that have signed the roll, and returns those that are dead.
    pub(super) async fn find_dead<'a>(
        &mut self,
        pulse: Duration,
        members: impl Iterator<Item = (Rank, &'a Identity)>,
    ) -> Vec<Rank> {
        let reachable =
            members.filter(|&(rank, peer)| rank != self.config.rank && self.reaches(peer));
        let (suspects, mut others): (Vec<_>, Vec<_>) =
            reachable.partition(|(rank, _)| self.watch.suspects.contains_key(rank));
        let start = self.watch.cursor % others.len().max(1);
        others.rotate_left(start);
        others.truncate(PROBES_PER_LOOK);
        self.watch.cursor = start + others.len() + 1;

        let probed: Vec<(Rank, &Identity)> = suspects.into_iter().chain(others).collect();
        let beacons = Vec::from_iter(probed.iter().filter_map(|(_, peer)| peer.beacon.clone()));
        if beacons.is_empty() {
            return Vec::new();
        }
        let answers = self.ask(Request::Probe { beacons }).await.probed();
        let refusing = probed
            .iter()
            .zip(answers)
            .filter(|(_, a)| *a == Some(false));
        let refusing: Vec<Rank> = refusing.map(|(&(rank, _), _)| rank).collect();

        self.watch.has_suspected |= !refusing.is_empty();
        let mut earlier = std::mem::take(&mut self.watch.suspects);
        let mut dead = Vec::new();
        for &rank in refusing.iter().take(SUSPECTS) {
            let (now, status) = (self.now(), self.peek_bytes(Keys::status(rank)).await);
            match earlier.remove(&rank) {
                // It is alive behind a firewall, and its place goes to another.
                Some((_, then)) if then != status => {}
                Some((since, _)) if now > since + self.time_to_die(pulse) => dead.push(rank),
                suspect => drop(
                    self.watch
                        .suspects
                        .insert(rank, suspect.unwrap_or((now, status))),
                ),
            }
        }
        dead.sort_unstable();
        dead
    }

    /// Never short, however short the leader's pulse: a busy host can hold a process up.
    pub(super) fn time_to_die(&self, pulse: Duration) -> Duration {
        self.longest_silence(pulse).max(self.grace() * 2) + self.longest_first_look()
    }

    /// Another host's loopback address would lead to this host.
    fn reaches(&self, peer: &Identity) -> bool {
        let own = &self.config.identity;
        peer.beacon
            .as_ref()
            .is_some_and(|beacon| !beacon.is_loopback() || peer.host == own.host)
    }
}
