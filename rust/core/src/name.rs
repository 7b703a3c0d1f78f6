//! A group's name: its rank set, and how many groups over that set came before it.
//!
//! Compiled graphs embed names, so the scheme is frozen; `tests/names.rs` holds golden vectors.

use std::collections::HashMap;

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

/// How many names each rank set has used up. Counts only rise.
#[derive(Debug, Clone, Default)]
pub struct Occurrences(HashMap<SetId, u64>);

impl Occurrences {
    pub(crate) fn used(&self, set: SetId) -> u64 {
        self.0.get(&set).copied().unwrap_or(0)
    }

    pub(crate) fn raise(&mut self, set: SetId, used: u64) {
        let count = self.0.entry(set).or_default();
        *count = used.max(*count);
    }

    /// Uses up the names of a plan whose call has committed.
    pub fn commit(&mut self, plan: &crate::Plan) {
        for (&set, &used) in &plan.used.0 {
            self.raise(set, used);
        }
    }
}

/// A number that stands for a text, the same in every process.
pub fn digest(text: &str) -> u64 {
    leading_bits(Sha256::new_with_prefix(text)) as u64
}
