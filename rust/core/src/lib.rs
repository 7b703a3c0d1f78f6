//! Everything that rankgroups decides: layouts, names, plans and the check-in protocol.
//!
//! Nothing here knows torch, opens a socket or reads a clock.

pub mod addresses;
pub mod checkin;
mod error;
pub mod exchange;
mod layout;
mod mesh;
mod name;
mod plan;
pub mod ranks;
mod timing;
pub mod watch;

pub use error::LayoutError;
pub use layout::{Entry, Layout};
pub use mesh::Mesh;
pub use name::{Counter, Occurrences, digest, group_name};
pub use plan::{Plan, PlannedGroup};
pub use ranks::{MAX_WORLD_SIZE, Members, Rank};
pub use timing::Timing;
