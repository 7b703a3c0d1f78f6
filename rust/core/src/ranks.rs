//! Lists of ranks: checking them, and writing them for people.

use std::fmt::Display;
use std::sync::Arc;

use crate::LayoutError;

/// A global rank.
pub type Rank = u32;

pub const MAX_WORLD_SIZE: u32 = 1 << 24;

/// How many items of a long list a message shows.
const SHOWN: usize = 8;

/// The ranks of a group in group-rank order. The world's are never listed.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Members {
    World(u32),
    Listed(Arc<[Rank]>),
}

impl Default for Members {
    fn default() -> Self {
        Self::World(1)
    }
}

impl Members {
    pub fn size(&self) -> u32 {
        match self {
            Self::World(size) => *size,
            Self::Listed(ranks) => ranks.len() as u32,
        }
    }

    pub fn at(&self, index: u32) -> Rank {
        match self {
            Self::World(_) => index,
            Self::Listed(ranks) => ranks[index as usize],
        }
    }

    pub fn index_of(&self, rank: Rank) -> Option<u32> {
        match self {
            Self::World(size) => (rank < *size).then_some(rank),
            Self::Listed(ranks) => ranks.iter().position(|&r| r == rank).map(|i| i as u32),
        }
    }

    pub fn lowest(&self) -> Rank {
        match self {
            Self::World(_) => 0,
            Self::Listed(ranks) => ranks.iter().copied().min().unwrap_or(0),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = Rank> + '_ {
        (0..self.size()).map(|index| self.at(index))
    }
}

pub fn checked_world_size(world_size: i64) -> Result<u32, LayoutError> {
    u32::try_from(world_size)
        .ok()
        .filter(|size| (1..=MAX_WORLD_SIZE).contains(size))
        .ok_or(LayoutError::WorldSize(world_size))
}

pub fn checked_rank(rank: i64, world_size: u32) -> Result<Rank, LayoutError> {
    Rank::try_from(rank)
        .ok()
        .filter(|&rank| rank < world_size)
        .ok_or(LayoutError::OwnRank { rank, world_size })
}

/// Accepts a non-empty list of distinct ranks, and keeps its order.
pub fn checked_tuple(values: &[i64]) -> Result<Vec<Rank>, LayoutError> {
    if values.is_empty() {
        return Err(LayoutError::EmptyGroup);
    }
    if let Some(&rank) = values.iter().find(|&&rank| rank < 0) {
        let group = short_tuple(values);
        return Err(LayoutError::NegativeRank { rank, group });
    }
    if let Some(&rank) = values.iter().find(|&&rank| rank >= MAX_WORLD_SIZE.into()) {
        let group = short_tuple(values);
        return Err(LayoutError::HugeRank { rank, group });
    }
    let ranks: Vec<Rank> = values.iter().map(|&rank| rank as Rank).collect();
    match sorted(&ranks).windows(2).find(|pair| pair[0] == pair[1]) {
        Some(pair) => Err(LayoutError::RepeatedRank {
            rank: pair[0],
            group: short_tuple(values),
        }),
        None => Ok(ranks),
    }
}

pub fn sorted(ranks: &[Rank]) -> Vec<Rank> {
    let mut ranks = ranks.to_vec();
    ranks.sort_unstable();
    ranks
}

fn join<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    let items: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    items.join(", ")
}

/// `(0, 2, 4)`, however long.
pub fn full_tuple<T: Display>(ranks: &[T]) -> String {
    format!("({})", join(ranks))
}

/// `(0, 2, 4)`, or `(0, 2, 4, ..., 98; 50 ranks)`.
pub fn short_tuple<T: Display>(ranks: &[T]) -> String {
    match ranks {
        [a, b, c, .., z] if ranks.len() > SHOWN => {
            format!("({a}, {b}, {c}, ..., {z}; {} ranks)", ranks.len())
        }
        _ => full_tuple(ranks),
    }
}

/// The first and last rank of each stretch of consecutive ranks in an ascending list.
pub fn runs(ascending: &[Rank]) -> Vec<(Rank, Rank)> {
    ascending
        .chunk_by(|a, b| a + 1 == *b)
        .map(|run| (run[0], run[run.len() - 1]))
        .collect()
}

pub fn in_runs(runs: &[(Rank, Rank)]) -> impl Iterator<Item = Rank> + '_ {
    runs.iter().flat_map(|&(first, last)| first..=last)
}

/// `rank 2`, `ranks 3, 512-1023`, or the start of a long list and a count of the rest.
pub fn phrase(ascending: &[Rank]) -> String {
    if let [rank] = ascending {
        return format!("rank {rank}");
    }
    let runs = runs(ascending);
    let shown = join(runs.iter().take(SHOWN).map(|&(first, last)| {
        if first == last {
            first.to_string()
        } else {
            format!("{first}-{last}")
        }
    }));
    let hidden = runs.iter().skip(SHOWN);
    match hidden.map(|(first, last)| last - first + 1).sum::<u32>() {
        0 => format!("ranks {shown}"),
        rest => format!("ranks {shown} and {rest} more"),
    }
}
