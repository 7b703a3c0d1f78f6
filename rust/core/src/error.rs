//! What can be wrong with a layout. Each variant carries the offending value.

use crate::ranks::{MAX_WORLD_SIZE, Rank};

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum LayoutError {
    #[error("the group () is empty; give it at least one rank, or remove it")]
    EmptyGroup,
    #[error("rank {rank} in {group} is negative; ranks count from 0")]
    NegativeRank { rank: i64, group: String },
    #[error("rank {rank} in {group} is too large; a world has at most {MAX_WORLD_SIZE} ranks")]
    HugeRank { rank: i64, group: String },
    #[error("rank {rank} appears twice in {group}; list each rank once")]
    RepeatedRank { rank: Rank, group: String },
    #[error(
        "rank {rank} in {group} is outside the world of size {world_size}; \
         use ranks below {world_size}, or start more ranks"
    )]
    RankOutsideWorld {
        rank: Rank,
        group: String,
        world_size: u32,
    },
    #[error("rank {rank} is outside the world of size {world_size}; use 0 to {}", world_size - 1)]
    OwnRank { rank: i64, world_size: u32 },
    #[error("world size {0} is out of range; use 1 to {MAX_WORLD_SIZE}")]
    WorldSize(i64),
    #[error("the label \"\" is empty; name the group, or leave it unlabelled")]
    EmptyLabel,
    #[error("the mesh has no axis; give it at least one, as in Mesh(tp=2)")]
    NoAxis,
    #[error("the mesh has two axes named {0:?}; rename one")]
    RepeatedAxis(String),
    #[error("mesh axis {}={size} is not positive; use 1 for an axis without parallelism", axis.escape_debug())]
    AxisSize { axis: String, size: i64 },
    #[error("mesh axis {}={size} takes the mesh above {MAX_WORLD_SIZE} ranks; shrink it", axis.escape_debug())]
    HugeMesh { axis: String, size: i64 },
    #[error("{mesh} has {size} places but ranks= lists {listed}; make them equal")]
    MeshRanks {
        mesh: String,
        size: u32,
        listed: usize,
    },
    #[error(
        "{mesh} has {size} ranks but the world has {world_size}; \
         change an axis, or pass ranks= to place the mesh on part of the world"
    )]
    MeshDoesNotFit {
        mesh: String,
        size: u32,
        world_size: u32,
    },
}
