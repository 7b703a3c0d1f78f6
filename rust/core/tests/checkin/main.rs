//! The check-in protocol under simulated crashes, pauses, delays, duplicates, retries and stale stores.

mod causes;
mod culprits;
mod histories;
mod scale;

use std::sync::Arc;
use std::time::Duration;

use rankgroups_core::checkin::simulation::{Simulation, Trace};
use rankgroups_core::checkin::{Config, Failure, Identity, Keys, Terms};
use rankgroups_core::exchange::Shelf;
use rankgroups_core::{Layout, Members, Rank};

const DEADLINE: Duration = Duration::from_secs(8);

fn terms(engine: &str) -> Arc<Terms> {
    Arc::new(Terms::new(
        &[("engine".into(), engine.into())],
        &Layout::default(),
    ))
}

/// A member whose address is its `id`, and that reads nobody's.
fn member(size: u32, rank: Rank, id: u64, terms: &Arc<Terms>) -> Config {
    Config {
        keys: Keys::new("world"),
        members: Members::World(size),
        rank,
        subject: "init_dist".into(),
        terms: terms.clone(),
        identity: Identity {
            host: format!("node{}", rank / 8),
            pid: id as u32,
            ..Identity::default()
        },
        store: "node0:29500".into(),
        nonce: id,
        timeout: DEADLINE,
        recurring: true,
        hosts_store: rank == 0,
        addresses: vec![(Shelf::Now, id.to_le_bytes().into())],
        ..Config::default()
    }
}

fn steady() -> Simulation<impl FnMut() -> Duration> {
    Simulation::new(|| Duration::from_micros(100))
}

fn drain(simulation: &mut Simulation<impl FnMut() -> Duration>) -> Vec<Trace> {
    std::iter::from_fn(|| simulation.next_exit()).collect()
}

fn failure(trace: &Trace) -> &Failure {
    trace.outcome.as_ref().unwrap().as_ref().unwrap_err()
}
