//! `rankgroups._core`: converts between Python's values and those of `rankgroups-core`.

mod call;
mod checkin;
mod clock;
mod costs;
mod driver;
mod layout;
mod light;
mod plan;
mod survey;
mod verdict;

use pyo3::prelude::*;

pyo3::import_exception!(rankgroups.errors, LayoutError);

fn layout_error(error: rankgroups_core::LayoutError) -> PyErr {
    LayoutError::new_err(error.to_string())
}

/// The variable's value, or else the empty text.
#[pyfunction]
fn getenv(name: &str) -> std::ffi::OsString {
    std::env::var_os(name).unwrap_or_default()
}

#[pymodule]
mod _core {
    #[pymodule_export]
    use crate::call::{Call, Location};
    #[pymodule_export]
    use crate::checkin::{CheckIn, epoch_prefix, later_prefix, serves_store, store_for};
    #[pymodule_export]
    use crate::clock::Clock;
    #[pymodule_export]
    use crate::costs::{Job, Script, members_only_hang};
    #[pymodule_export]
    use crate::driver::{Driver, Worker};
    #[pymodule_export]
    use crate::getenv;
    #[pymodule_export]
    use crate::layout::{Layout, Mesh, check_rank, rank_phrase};
    #[pymodule_export]
    use crate::light::Crowd;
    #[pymodule_export]
    use crate::plan::{Exchange, Occurrences, Plan, PlannedGroup, group_name, group_title};
    #[pymodule_export]
    use crate::survey::{Sighting, survey};
    #[pymodule_export]
    use crate::verdict::Verdict;

    #[pymodule_export]
    const MAX_SIMULATED: u32 = rankgroups_core::costs::MAX_SIMULATED;
    #[pymodule_export]
    const MAX_WORLD_SIZE: u32 = rankgroups_core::MAX_WORLD_SIZE;
    #[pymodule_export]
    const RANKS_PER_ID: u32 = rankgroups_core::costs::RANKS_PER_ID;
    #[pymodule_export]
    const RANKS_PER_STORE: u32 = rankgroups_core::checkin::RANKS_PER_STORE;
    #[pymodule_export]
    const GRACE_SECONDS: f64 = rankgroups_driver::GRACE.as_secs_f64();
    #[pymodule_export]
    const TICK_SECONDS: f64 = rankgroups_driver::TICK.as_secs_f64();
    #[pymodule_export]
    const EAGER_LIMIT: u32 = rankgroups_core::exchange::EAGER_LIMIT;
    #[pymodule_export]
    const PREFETCH_LIMIT: u32 = rankgroups_core::exchange::PREFETCH_LIMIT;
}
