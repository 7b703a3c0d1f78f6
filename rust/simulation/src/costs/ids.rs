//! How the members of an NCCL communicator pass its ids through a store.

use super::job::Communicator;
use crate::Traffic;
use rankgroups_core::Rank;
use rankgroups_core::checkin::{Epoch, Keys};

/// torch's default for `TORCH_NCCL_RANKS_PER_ROOT`.
pub const RANKS_PER_ID: u32 = 128;

const ID_BYTES: usize = 128;
/// An id is a number and a socket address, and then zeros.
const SQUEEZED_ID_BYTES: usize = 24;

/// The keys from `{stem}0` on. A large communicator's are too many to list for every member.
#[derive(Debug, Clone)]
pub struct Numbered {
    stem: String,
    count: u32,
}

impl Numbered {
    pub fn key(&self, index: u32) -> String {
        format!("{}{index}", self.stem)
    }

    pub fn keys(&self) -> Vec<String> {
        Vec::from_iter((0..self.count).map(|index| self.key(index)))
    }

    fn bytes(&self) -> usize {
        self.count as usize * self.key(self.count / 2).len()
    }
}

/// A request to the store whose answer changes nothing that follows.
#[derive(Debug, Clone)]
pub enum Op {
    Set { key: String, bytes: usize },
    Add { key: String },
    Wait { key: String },
    Get { key: String },
    CompareSet { key: String, bytes: usize },
    WaitForAll(Numbered),
    MultiGet(Numbered),
}

impl Op {
    pub(super) fn traffic(&self) -> Traffic {
        let (round_trips, bytes) = match self {
            Self::Set { key, bytes } => (0, key.len() + bytes),
            Self::Add { key } => (1, key.len() + 16),
            Self::Wait { key } => (1, key.len()),
            Self::CompareSet { key, bytes } => (1, key.len() + bytes),
            Self::WaitForAll(keys) => (1, keys.bytes()),
            Self::Get { key } => (1, key.len() + ID_BYTES),
            Self::MultiGet(keys) => (1, keys.bytes() + keys.count as usize * ID_BYTES),
        };
        Traffic {
            requests: 1,
            round_trips,
            bytes: bytes as u64,
        }
    }
}

/// How torch's NCCL backend is set up.
#[derive(Debug, Clone, Copy)]
pub struct Nccl {
    /// Whether it is the class that is the default from torch 2.16.
    pub is_nccl2: bool,
    /// A larger communicator has several ids, and every member reads them all.
    pub ranks_per_id: u32,
}

impl Default for Nccl {
    fn default() -> Self {
        Self {
            is_nccl2: true,
            ranks_per_id: RANKS_PER_ID,
        }
    }
}

impl Nccl {
    pub(super) fn under_torch(self, communicator: &Communicator, rank: Rank) -> Vec<Op> {
        let number = communicator.number.to_string();
        let prefix = match communicator.number {
            0 => "default_pg/0//cuda/".into(),
            _ => format!("default_pg/0//{number}//cuda/"),
        };
        let (keys, mut ops) = self.publish(&prefix, &number, communicator, rank);
        let wait = Op::WaitForAll(keys.clone());
        match (self.is_nccl2, keys.count) {
            // It waits, and then its read waits again.
            (true, _) => ops.extend([wait.clone(), wait, Op::MultiGet(keys)]),
            (false, 1) if ops.is_empty() => ops.extend([wait, Op::Get { key: keys.key(0) }]),
            (false, 1) => {}
            (false, _) => ops.extend([wait, Op::MultiGet(keys)]),
        }
        ops
    }

    /// What `csrc/store/id_store.cpp` makes of the same calls.
    pub(super) fn under_us(self, world: Epoch, communicator: &Communicator, rank: Rank) -> Vec<Op> {
        let Communicator { name, members, .. } = communicator;
        let prefix = format!("{}/{name}/ids/", Keys::prefix(world));
        let (keys, mut ops) = self.publish(&prefix, name, communicator, rank);
        let read =
            |key: String, bytes| [Op::Wait { key: key.clone() }, Op::CompareSet { key, bytes }];
        if keys.count == 1 {
            if self.is_nccl2 || ops.is_empty() {
                ops.extend(read(keys.key(0), ID_BYTES));
            }
            return ops;
        }
        let (key, count) = (format!("{}/all", keys.key(0)), keys.count as usize);
        // Each id lies after its key, without the prefix, and both after their lengths.
        let bytes = keys.bytes() + count * (SQUEEZED_ID_BYTES + 2) - count * (prefix.len() + 1);
        if members.at(0) == rank {
            let wait = Op::WaitForAll(keys.clone());
            ops.extend([
                wait.clone(),
                wait,
                Op::MultiGet(keys),
                Op::Set { key, bytes },
            ]);
        } else {
            ops.extend(read(key, bytes));
        }
        ops
    }

    /// The ids' keys, and the write of any id that `rank` makes.
    fn publish(
        self,
        prefix: &str,
        name: &str,
        communicator: &Communicator,
        rank: Rank,
    ) -> (Numbered, Vec<Op>) {
        let size = communicator.members.size();
        let count = size.div_ceil(self.ranks_per_id);
        let stem = match (self.is_nccl2, count) {
            (true, 1) => format!("{prefix}/{name}/nccl_storekey_"),
            (true, _) => format!("{prefix}/{name}/nccl_storekey_0_"),
            (false, 1) => format!("{prefix}/"),
            (false, _) => format!("{prefix}/UniqueNCCLID:"),
        };
        let (keys, index) = (
            Numbered { stem, count },
            communicator.members.index_of(rank),
        );
        let own = index.and_then(|index| block_led_by(index, size, count));
        let write = own.map(|block| Op::Set {
            key: keys.key(block),
            bytes: ID_BYTES,
        });
        (keys, Vec::from_iter(write))
    }
}

/// The members form `count` blocks, the longer ones first. The first of each makes an id.
fn block_led_by(index: u32, size: u32, count: u32) -> Option<u32> {
    let (length, longer) = (size / count, size % count);
    let block = (index / (length + 1)).max(index.saturating_sub(longer) / length);
    (block * length + block.min(longer) == index).then_some(block)
}
