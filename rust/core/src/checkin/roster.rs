//! Who has signed an epoch's roster.

use std::collections::{BTreeMap, HashMap};

use super::wire::{self, Addresses, ConnectError, Head, Note, Position, Record, RosterEntry};
use super::{Failure, Identity, Origin, Route, Slowest};
use crate::{Members, Rank, ranks};

#[derive(Debug, Clone, Default)]
pub(super) struct Roster {
    /// By ascending rank.
    pub records: Vec<Record>,
    pub last_arrival: Option<Rank>,
    /// In the order reported.
    pub errors: Vec<(Rank, ConnectError)>,
    /// The latest of each rank.
    notes: HashMap<Rank, Note>,
}

impl Roster {
    pub fn parse(key: &str, bytes: &[u8]) -> Result<Self, Failure> {
        let mut roster = Self::default();
        for signature in wire::decode_all(key, bytes)? {
            match signature {
                RosterEntry::Arrived(record) => roster.records.push(*record),
                RosterEntry::Note(rank, note) => {
                    if let Note::Failed(error) = &note {
                        roster.errors.push((rank, error.clone()));
                    }
                    roster.notes.insert(rank, note);
                }
            }
        }
        roster.last_arrival = roster.records.last().map(|record| record.rank);
        roster.records.sort_by_key(|record| record.rank);
        Ok(roster)
    }

    pub fn slowest(&self) -> Option<Slowest> {
        let mut records = Vec::from_iter(&self.records);
        records.sort_unstable_by_key(|record| record.started);
        let (last, others) = records.split_last()?;
        Some(Slowest {
            rank: last.rank,
            host: last.identity.host.clone(),
            behind: last.started - others.get(others.len() / 2)?.started,
        })
    }

    pub fn record(&self, rank: Rank) -> Option<&Record> {
        let found = self
            .records
            .binary_search_by_key(&rank, |record| record.rank);
        found.ok().map(|index| &self.records[index])
    }

    pub fn identities(&self) -> impl Iterator<Item = (Rank, &Identity)> + Clone {
        self.records
            .iter()
            .map(|record| (record.rank, &record.identity))
    }

    /// One for each record.
    pub fn origins<'a>(&'a self, head: &'a Head) -> Vec<&'a Origin> {
        let given = self.records.iter().map(|record| record.origin.as_ref());
        given.map(|own| own.unwrap_or(&head.origin)).collect()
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

    pub fn dissenters(&self, digest: u128) -> Vec<Rank> {
        self.ranks_where(|record| record.digest != digest)
    }

    /// Whether it holds each member once, and nobody else.
    pub fn is_complete(&self, members: &Members) -> bool {
        self.records.len() == members.size() as usize && self.absent(members).is_empty()
    }

    pub fn into_addresses(self) -> Vec<(Rank, Addresses)> {
        let records = self.records.into_iter().filter(|r| !r.addresses.is_empty());
        records.map(|r| (r.rank, r.addresses)).collect()
    }

    /// The ranks that have said nothing since they signed.
    pub fn never_heard_from(&self, except: &[Rank]) -> Vec<Rank> {
        self.ranks_where(|r| !self.notes.contains_key(&r.rank) && !except.contains(&r.rank))
    }

    /// Only the ranks that have said nothing since they signed.
    pub fn without_notes(mut self) -> Self {
        let notes = std::mem::take(&mut self.notes);
        self.records.retain(|r| !notes.contains_key(&r.rank));
        self
    }

    /// Adds the other roster's records of ranks that this one lacks.
    pub fn fill_from(&mut self, other: &Self) {
        let lacking = other
            .records
            .iter()
            .filter(|r| self.record(r.rank).is_none());
        self.records.extend(Vec::from_iter(lacking.cloned()));
        self.records.sort_by_key(|record| record.rank);
    }

    pub fn has_connected(&self, rank: Rank) -> bool {
        self.notes.get(&rank) == Some(&Note::Connected)
    }

    /// The ranks that have said nothing since *go*, and those still connecting.
    pub fn unconnected(&self) -> (Vec<Rank>, Vec<Rank>) {
        let behind = self.ranks_where(|record| !self.has_connected(record.rank));
        let is_silent = |rank: &Rank| {
            !matches!(
                self.notes.get(rank),
                Some(Note::Connecting(_) | Note::Failed(_))
            )
        };
        behind.into_iter().partition(is_silent)
    }

    pub fn positions(&self) -> BTreeMap<Rank, &Position> {
        let positions = self.notes.iter().filter_map(|(&rank, note)| match note {
            Note::Connecting(position) => Some((rank, position.as_ref()?)),
            _ => None,
        });
        positions.collect()
    }

    /// Whether some members listen on loopback although the job spans hosts.
    pub fn strands_loopback(&self) -> bool {
        let mut identities = self.identities().map(|(_, identity)| identity);
        let Some(local) = identities.find(|identity| identity.route == Route::Loopback) else {
            return false;
        };
        self.store_address().is_some() || self.identities().any(|(_, peer)| peer.host != local.host)
    }

    /// The store's address as remote members know it. They have none if a tunnel brings the store
    /// to each host's loopback.
    pub fn store_address(&self) -> Option<&str> {
        self.identities()
            .find_map(|(_, identity)| match &identity.route {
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
