//! `rankgroups._core`: converts between Python's values and those of `rankgroups-core`.

mod background;
mod call;
mod clock;
mod first_use;
mod holdings;
mod interpreted;
mod layout;
mod native;
mod net;
mod plan;
mod session;
mod snapshot;
mod status;
mod verdict;
mod watch;

use std::ffi::OsString;

use pyo3::prelude::*;
use pyo3::types::PyTuple;

pyo3::import_exception!(rankgroups.errors, LayoutError);

fn layout_error(error: rankgroups_core::LayoutError) -> PyErr {
    LayoutError::new_err(error.to_string())
}

/// The variable's value, or else the empty text.
#[pyfunction]
fn getenv(name: &str) -> OsString {
    std::env::var_os(name).unwrap_or_default()
}

/// Whether they hold the same objects, whatever those say of their equality.
#[pyfunction]
fn are_identical(first: &Bound<PyTuple>, second: &Bound<PyTuple>) -> bool {
    let mut pairs = first.iter_borrowed().zip(second.iter_borrowed());
    first.len() == second.len() && pairs.all(|(one, other)| one.is(other))
}

/// The names in one of SLURM's host lists, in order; none if it is malformed.
#[pyfunction]
fn expand_hosts(list: &str) -> Vec<String> {
    hostlist::expand(list).unwrap_or_default()
}

#[pymodule]
mod _core {
    #[pymodule_export]
    use crate::{
        are_identical,
        background::Background,
        call::Call,
        clock::{Clock, seconds, set_seconds},
        expand_hosts,
        first_use::FirstUse,
        getenv,
        holdings::Resumption,
        interpreted::Rendezvous,
        layout::{Layout, Mesh, check_rank, rank_phrase},
        native::link,
        net::{first_listening, ipv4_of, is_loopback, may_be_one_host, source_for, torchs_address},
        plan::{
            Exchange, Occurrences, Plan, PlannedGroup, group_name, group_title, indices_of_others,
        },
        session::Session,
        snapshot::Snapshot,
        status::{CallStatus, read_status},
        verdict::Verdict,
        watch::{Links, WatchListener, dialled},
    };

    #[pymodule_export]
    const MAX_WORLD_SIZE: u32 = rankgroups_core::MAX_WORLD_SIZE;
    #[pymodule_export]
    const RANKS_PER_STORE: u32 = rankgroups_core::checkin::RANKS_PER_STORE;
    #[pymodule_export]
    const EAGER_LIMIT: u32 = rankgroups_core::exchange::EAGER_LIMIT;
    #[pymodule_export]
    const PREFETCH_LIMIT: u32 = rankgroups_core::exchange::PREFETCH_LIMIT;
}
