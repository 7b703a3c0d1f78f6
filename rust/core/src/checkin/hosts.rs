//! Which host each rank is on, as far as any rank has said.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Epoch, Identity};
use crate::{Rank, ranks};

/// Hosts' names, each with its ranks as the first and last of each run.
pub type Placement = Vec<(String, Vec<(Rank, Rank)>)>;

#[derive(Debug, Clone, Default)]
pub(super) struct Hosts {
    names: BTreeMap<Rank, String>,
    /// Whether a roster's members have each named all the ranks of their host.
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
