//! Which host each rank is on, as far as any rank has said.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::keys::Keys;
use super::member::Member;
use super::roll::Roll;
use super::{Epoch, Identity};
use crate::{Rank, ranks};

/// Hosts' names, each with its ranks as the first and last of each run.
pub type Placement = Vec<(String, Vec<(Rank, Rank)>)>;

#[derive(Debug, Clone, Default)]
pub(super) struct Hosts {
    names: BTreeMap<Rank, String>,
    /// Whether a roll's members have each named all the ranks of their host.
    pub has_whole_hosts: bool,
}

/// What a world's leader leaves in the store, for later calls and for the next attempt.
#[derive(Serialize, Deserialize)]
pub(super) struct Directory {
    pub epoch: Epoch,
    pub placement: Placement,
}

impl Hosts {
    pub fn new(placement: &Placement) -> Self {
        let each = placement
            .iter()
            .flat_map(|(host, runs)| ranks::in_runs(runs).map(move |rank| (rank, host.clone())));
        Self {
            names: each.collect(),
            has_whole_hosts: false,
        }
    }

    /// A rank's own word comes before a neighbour's, and that before what was known.
    pub fn learn<'a>(&mut self, seen: impl Iterator<Item = (Rank, &'a Identity)> + Clone) {
        let mut blocks = Vec::from_iter(seen.clone().map(|(_, who)| (&who.neighbours, &who.host)));
        blocks.dedup();
        for (runs, host) in blocks {
            self.names
                .extend(ranks::in_runs(runs).map(|rank| (rank, host.clone())));
        }
        self.names
            .extend(seen.map(|(rank, who)| (rank, who.host.clone())));
    }

    /// Those of these ascending ranks whose host is known, in the order of each host's lowest.
    pub fn place(&self, ascending: impl Iterator<Item = Rank>) -> Placement {
        let mut by_host: BTreeMap<&str, Vec<Rank>> = BTreeMap::new();
        for rank in ascending {
            if let Some(host) = self.names.get(&rank) {
                by_host.entry(host).or_default().push(rank);
            }
        }
        let hosts = by_host.into_iter();
        let mut placement = Vec::from_iter(hosts.map(|(h, own)| (h.into(), ranks::runs(&own))));
        placement.sort_by_key(|(_, runs): &(String, Vec<_>)| runs[0]);
        placement
    }

    pub fn placement(&self) -> Placement {
        self.place(self.names.keys().copied())
    }

    pub fn knows(&self, rank: Rank) -> bool {
        self.names.contains_key(&rank)
    }
}

impl Member {
    /// From the store's directory, if that is this world's or there is no world yet; then from this
    /// member, and from the roll.
    pub(super) async fn hosts(&self, roll: &Roll) -> Hosts {
        let directory: Option<Directory> = self.peek(Keys::hosts()).await.unwrap_or_default();
        let applies = |d: &Directory| self.config.recurring || self.config.keys.is_in(d.epoch);
        let placement = directory.filter(applies).map(|d| d.placement);
        let mut hosts = Hosts::new(&placement.unwrap_or_default());
        hosts.learn([(self.config.rank, &self.config.identity)].into_iter());
        hosts.learn(roll.identities());
        hosts.has_whole_hosts = self.config.recurring
            && !roll.records.is_empty()
            && roll.identities().all(|(_, who)| !who.neighbours.is_empty());
        hosts
    }

    pub(super) async fn publish_hosts(&self, epoch: Epoch, hosts: &Hosts) {
        let placement = hosts.placement();
        self.set(Keys::hosts(), &Directory { epoch, placement })
            .await;
    }
}
