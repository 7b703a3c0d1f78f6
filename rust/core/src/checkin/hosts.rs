//! Which host each rank is on, as far as any rank has said.

use std::collections::{BTreeMap, HashSet};

use serde::{Deserialize, Serialize};

use super::{Epoch, Identity};
use crate::{Rank, ranks};

/// Hosts' names, each with its ranks as the first and last of each run.
pub type Placement = Vec<(String, Vec<(Rank, Rank)>)>;

/// The hosts on which a launcher has started a world's ranks, by its names for them.
#[derive(Debug, Clone, Default)]
pub struct HostList {
    pub all: Vec<String>,
    pub own: String,
}

#[derive(Debug, Clone, Default)]
pub(super) struct Hosts {
    names: BTreeMap<Rank, String>,
    /// Whether those who came to make a world have each named all the ranks of their host.
    pub has_whole_hosts: bool,
    /// Listed hosts from which nobody came, and whose ranks are not known.
    pub silent: Vec<String>,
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
            ..Self::default()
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

    /// Finds the `listed` hosts that are not among all those `seen` making a world of this size.
    pub fn eliminate<'a>(
        &mut self,
        listed: &[String],
        seen: impl Iterator<Item = (Rank, &'a Identity)>,
        size: u32,
    ) {
        let seen = Vec::from_iter(seen.map(|(_, who)| who));
        self.has_whole_hosts =
            !seen.is_empty() && seen.iter().all(|who| !who.neighbours.is_empty());
        let came = HashSet::<_>::from_iter(seen.iter().map(|who| who.listed_as.as_ref()));
        let (present, silent): (Vec<_>, Vec<_>) =
            listed.iter().partition(|host| came.contains(&Some(host)));
        // A rank from outside the list shows that the list is not this world's.
        if came.is_empty() || present.len() != came.len() || silent.is_empty() {
            return;
        }
        let strangers = Vec::from_iter((0..size).filter(|&rank| !self.knows(rank)));
        match silent[..] {
            [only] if self.has_whole_hosts => {
                let placed = strangers.into_iter().map(|rank| (rank, only.clone()));
                self.names.extend(placed);
            }
            _ if strangers.is_empty() => {}
            _ => self.silent = silent.into_iter().cloned().collect(),
        }
    }

    /// As `place`, followed by the silent hosts, which have no ranks.
    pub fn place_missing(&self, ascending: impl Iterator<Item = Rank> + Clone) -> Placement {
        let mut placement = self.place(ascending.clone());
        if !ascending.into_iter().all(|rank| self.knows(rank)) {
            placement.extend(self.silent.iter().map(|host| (host.clone(), Vec::new())));
        }
        placement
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
