//! The check-in protocol under simulated crashes, pauses, delays, duplicates, retries and stale stores.

mod causes;
mod culprits;
mod fallbacks;
mod histories;
mod hosts;
mod resumptions;
mod scale;

use std::sync::Arc;
use std::time::Duration;

use rankgroups_core::checkin::{Failure, Keys, Port, Request, Server, Terms};
use rankgroups_core::{Layout, Members, Rank};
use rankgroups_simulation::{Simulation, Trace};

const DEADLINE: Duration = Duration::from_secs(8);

fn terms(engine: &str) -> Arc<Terms> {
    Arc::new(Terms::new(
        &[("engine".into(), engine.into())],
        &Layout::default(),
    ))
}

/// A member that reads nobody's address.
fn member(size: u32, rank: Rank, id: u64, terms: &Arc<Terms>) -> Request {
    Request {
        keys: Keys::new("world"),
        members: Members::World(size),
        rank,
        subject: "init_dist".into(),
        terms: terms.clone(),
        host: format!("node{}", rank / 8),
        pid: id as u32,
        store_name: "node0:29500".into(),
        nonce: id,
        startup_timeout: DEADLINE,
        makes_world: true,
        all_or_nothing: true,
        ..Request::default()
    }
}

fn further_store() -> Server {
    let (address, host) = ("10.0.0.2".into(), "node7".into());
    Server {
        rank: 63,
        host,
        port: Port {
            address,
            port: 4000,
        },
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
