//! A group's name: its rank set, and how many groups over that set came before it.
//!
//! Compiled graphs embed names, so the scheme is frozen; `tests/names.rs` holds golden vectors.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::ranks::{self, Rank};

/// The first 16 bytes of the SHA-256 of the ascending ranks, each as 4 little-endian bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct SetId(u128);

impl SetId {
    pub(crate) fn of(ranks: &[Rank]) -> Self {
        let ascending = ranks::sorted(ranks);
        let bytes: Vec<u8> = ascending.iter().flat_map(|r| r.to_le_bytes()).collect();
        Self(leading_bits(Sha256::new_with_prefix(bytes)))
    }

    pub(crate) fn name(self, occurrence: u64) -> String {
        format!("rg_{:032x}_{occurrence}", self.0)
    }
}

pub(crate) fn leading_bits(hasher: Sha256) -> u128 {
    let digest = hasher.finalize();
    u128::from_be_bytes(std::array::from_fn(|i| digest[i]))
}

pub fn group_name(ranks: &[Rank], occurrence: u64) -> String {
    SetId::of(ranks).name(occurrence)
}

/// How many groups of one rank set have been built, and how many torch has split off.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counter {
    /// Ascending.
    pub ranks: Vec<Rank>,
    pub groups: u64,
    pub splits: u64,
}

/// How many names each rank set has used up. Counts only rise.
#[derive(Debug, Clone, Default)]
pub struct Occurrences {
    /// Both counts of every set that is not listed.
    floor: u64,
    sets: HashMap<SetId, Counter>,
}

impl Occurrences {
    /// The set's counts of groups and of splits.
    pub(crate) fn used(&self, set: SetId) -> (u64, u64) {
        let listed = self.sets.get(&set);
        listed.map_or((self.floor, self.floor), |own| (own.groups, own.splits))
    }

    fn counter(&mut self, set: SetId, ranks: &[Rank]) -> &mut Counter {
        self.sets.entry(set).or_insert_with(|| Counter {
            ranks: ranks::sorted(ranks),
            groups: self.floor,
            splits: self.floor,
        })
    }

    /// Uses up the names of a plan whose call has committed.
    pub fn commit(&mut self, plan: &crate::Plan) {
        for group in &plan.groups {
            let own = self.counter(group.set, &group.entry.ranks);
            own.groups = (group.occurrence + 1 + u64::from(group.twin.is_some())).max(own.groups);
        }
    }

    pub fn count_split(&mut self, ranks: &[Rank]) {
        self.counter(SetId::of(ranks), ranks).splits += 1;
    }

    /// Takes a survivor's counter in place of what this new process has counted.
    pub fn adopt(&mut self, other: &Counter) {
        self.sets.insert(SetId::of(&other.ranks), other.clone());
    }

    /// Raises all counts to `floor`, which brings ranks whose counts differ back in step.
    pub fn level(&mut self, floor: u64) {
        self.floor = self.floor.max(floor);
        self.sets.retain(|_, own| {
            (own.groups, own.splits) = (own.groups.max(floor), own.splits.max(floor));
            own.groups.max(own.splits) > floor
        });
    }

    pub(crate) fn floor(&self) -> u64 {
        self.floor
    }

    pub(crate) fn highest(&self) -> u64 {
        let counts = self.counters().map(|own| own.groups.max(own.splits));
        counts.max().unwrap_or(self.floor)
    }

    pub(crate) fn counters(&self) -> impl Iterator<Item = &Counter> {
        self.sets.values()
    }
}

/// A number that stands for a text, the same in every process.
pub fn digest(text: &str) -> u64 {
    leading_bits(Sha256::new_with_prefix(text)) as u64
}
