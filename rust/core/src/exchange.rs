//! Which gloo groups connect on demand, and whose addresses a rank reads at start-up.
//!
//! A rank publishes the addresses of all its groups as at most two store values, one per set.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::ranks::{Members, Rank};

/// Larger groups connect on demand unless the caller forces a mode.
pub const EAGER_LIMIT: u32 = 16;

/// Members of an on-demand group up to this size read every address at start-up, so the group
/// outlives the store. In larger groups that would cost the store quadratic work.
pub const PREFETCH_LIMIT: u32 = 64;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Auto,
    Eager,
    OnDemand,
}

impl std::str::FromStr for Mode {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name {
            "auto" => Ok(Self::Auto),
            "eager" => Ok(Self::Eager),
            "on_demand" => Ok(Self::OnDemand),
            _ => Err(format!(
                "connect={name:?} is unknown; use auto, eager or on_demand"
            )),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum AddressSet {
    /// Eager groups' addresses, read in full before the commit.
    Now,
    /// On-demand groups' addresses, kept while the groups live. They lie apart so that the many
    /// members of a large group do not all read the addresses of each other's small ones.
    Later,
}

#[derive(Debug, Clone, Default)]
pub struct Exchange {
    /// One per group, in the order given.
    pub sets: Vec<AddressSet>,
    /// The values to read, each once, however many groups share that peer.
    pub wanted: Vec<(AddressSet, Rank)>,
    /// Whether some addresses are left to be read as peers are first used.
    pub reads_later: bool,
    prefetch_limit: u32,
}

impl Exchange {
    pub fn new(rank: Rank, groups: &[Members], mode: Mode, prefetch_limit: u32) -> Self {
        let mut exchange = Self {
            prefetch_limit,
            ..Self::default()
        };
        let mut wanted = BTreeSet::new();
        for members in groups {
            let on_demand = match mode {
                Mode::Auto => members.size() > EAGER_LIMIT,
                Mode::Eager => false,
                Mode::OnDemand => members.size() > 1,
            };
            let set = if on_demand {
                AddressSet::Later
            } else {
                AddressSet::Now
            };
            if on_demand && members.size() > prefetch_limit {
                wanted.extend(neighbours(members, rank).map(|peer| (set, peer)));
                exchange.reads_later = true;
            } else {
                wanted.extend(members.iter().map(|peer| (set, peer)));
            }
            exchange.sets.push(set);
        }
        exchange.wanted = Vec::from_iter(wanted.into_iter().filter(|&(_, peer)| peer != rank));
        exchange
    }

    /// Whether, in a call of these members, the addresses may travel with the check-in itself.
    pub fn carries(&self, members: &Members) -> bool {
        members.size() <= self.prefetch_limit
    }
}

/// The peers at each power-of-two distance, which is all that a ring, a barrier or a broadcast
/// tree talks to. A peer may come up twice.
pub fn neighbours(members: &Members, rank: Rank) -> impl Iterator<Item = Rank> + '_ {
    let size = members.size();
    members.index_of(rank).into_iter().flat_map(move |index| {
        std::iter::successors(Some(1), |distance| Some(distance * 2))
            .take_while(move |&distance| distance < size)
            .flat_map(move |distance| [index + distance, index + size - distance])
            .map(move |peer| members.at(peer % size))
    })
}
