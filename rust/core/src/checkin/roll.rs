//! Who has signed an epoch's roll.

use std::collections::HashSet;

use super::keys::{Keys, Slot};
use super::member::Member;
use super::wire::{self, Head, Record, Signature};
use super::{Failure, Route};
use crate::{Members, Rank, ranks};

/// In larger groups only one member at a time reads the roll: all of them would be quadratic.
const CHEAP_ROLL: u32 = 256;

#[derive(Default)]
pub(super) struct Roll {
    /// By ascending rank.
    pub records: Vec<Record>,
    connecting: HashSet<Rank>,
    connected: HashSet<Rank>,
}

impl Member {
    pub(super) async fn roll(&self, head: &Head) -> Result<Roll, Failure> {
        let key = Keys::slot(head.epoch, Slot::Roll);
        let bytes = self.peek_bytes(key.clone()).await.unwrap_or_default();
        let mut roll = Roll::default();
        for signature in wire::decode_all(&key, &bytes)? {
            match signature {
                Signature::Arrived(record) => roll.records.push(record),
                Signature::Connecting(rank) => drop(roll.connecting.insert(rank)),
                Signature::Connected(rank) => drop(roll.connected.insert(rank)),
            }
        }
        roll.records.sort_by_key(|record| record.rank);
        Ok(roll)
    }

    pub(super) fn roll_is_cheap(&self) -> bool {
        self.config.members.size() <= CHEAP_ROLL
    }
}

impl Roll {
    pub fn record(&self, rank: Rank) -> Option<&Record> {
        let found = self
            .records
            .binary_search_by_key(&rank, |record| record.rank);
        found.ok().map(|index| &self.records[index])
    }

    pub fn absent(&self, members: &Members) -> Vec<Rank> {
        let absent = members.iter().filter(|&rank| self.record(rank).is_none());
        ranks::sorted(&absent.collect::<Vec<_>>())
    }

    /// Two processes that claim one rank.
    pub fn duplicate(&self) -> Option<&[Record]> {
        self.records
            .windows(2)
            .find(|pair| pair[0].rank == pair[1].rank)
    }

    /// A member that listens on IPv4 and one on IPv6, which gloo cannot connect.
    pub fn mixed_families(&self) -> Option<[&Record; 2]> {
        let listener = |separator| {
            let mut records = self.records.iter();
            records.find(|record| record.identity.address.contains(separator))
        };
        Some([listener('.')?, listener(':')?])
    }

    pub fn dissenters(&self) -> Vec<Rank> {
        self.ranks_where(|record| !record.agrees)
    }

    /// The ranks that have said nothing since they arrived, and those still connecting.
    pub fn unconnected(&self) -> (Vec<Rank>, Vec<Rank>) {
        let behind = self.ranks_where(|record| !self.connected.contains(&record.rank));
        behind
            .into_iter()
            .partition(|rank| !self.connecting.contains(rank))
    }

    /// The store's address as remote members know it, if local ones listen on loopback.
    pub fn better_address(&self) -> Option<&str> {
        let mut routes = self.records.iter().map(|record| &record.identity.route);
        routes.clone().find(|route| **route == Route::Loopback)?;
        routes.find_map(|route| match route {
            Route::Network(address) => Some(address.as_str()),
            _ => None,
        })
    }

    fn ranks_where(&self, test: impl Fn(&Record) -> bool) -> Vec<Rank> {
        let mut ranks: Vec<Rank> = self
            .records
            .iter()
            .filter(|r| test(r))
            .map(|r| r.rank)
            .collect();
        ranks.dedup();
        ranks
    }
}
