use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use rankgroups_core::Rank;
use rankgroups_core::checkin::{
    Beacon, Config, Epoch, Identity, Keys, Leases, Machine, Origin, Route, Step, Terms, Time,
};
use rankgroups_core::exchange::Shelf;

use crate::layout::Layout;
use crate::messages::{Reply, Request, Verdict};
use crate::plan::{Exchange, Group};

#[pyfunction]
pub fn epoch_prefix(epoch: Epoch) -> String {
    Keys::prefix(epoch)
}

#[pyfunction]
pub fn later_prefix(epoch: Epoch) -> String {
    Keys::shelf(epoch, Shelf::Later)
}

type Labelled = (Option<String>, Group);

/// Read from the attributes of `rankgroups._checkin.attempt.Call`.
#[derive(FromPyObject)]
struct Call<'py> {
    key: String,
    world_epoch: Option<Epoch>,
    subject: String,
    members: Group,
    rank: Rank,
    settings: Vec<(String, String)>,
    layout: PyRef<'py, Layout>,
    job: Option<String>,
    hints: Vec<(String, String)>,
    recurring: bool,
    steps: Vec<(String, String, Option<Labelled>)>,
    unrouted_key: Option<String>,
    leases: (u64, Vec<Epoch>, Vec<Epoch>),
}

/// Read from the attributes of `rankgroups._store.connection.Location`.
#[derive(FromPyObject)]
struct Location {
    host: String,
    pid: u32,
    address: String,
    on_loopback: bool,
    store_address: Option<String>,
    store: String,
    hosts_store: bool,
    beacon: Option<(String, u16)>,
}

#[pyclass(frozen, module = "rankgroups._core")]
pub struct CheckIn(Mutex<Machine>);

impl CheckIn {
    fn machine(&self) -> MutexGuard<'_, Machine> {
        self.0
            .lock()
            .unwrap_or_else(std::sync::PoisonError::into_inner)
    }
}

#[pymethods]
impl CheckIn {
    #[new]
    fn new(
        call: Call,
        here: Location,
        nonce: Epoch,
        avoid: Option<Epoch>,
        started_and_timeout: (f64, f64),
        exchange: Option<(PyRef<Exchange>, Vec<u8>, Vec<u8>)>,
    ) -> Self {
        let (started, timeout) = started_and_timeout;
        let (holder, live, expired) = call.leases;
        let (wanted, now, later) = exchange
            .map(|(exchange, now, later)| (exchange.0.wanted.clone(), now, later))
            .unwrap_or_default();
        let shelves = [(Shelf::Now, now), (Shelf::Later, later)];
        let route = match (here.on_loopback, here.store_address) {
            (true, _) => Route::Loopback,
            (false, Some(address)) => Route::Network(address),
            (false, None) => Route::Fixed,
        };
        Self(Mutex::new(Machine::new(Config {
            keys: match call.world_epoch {
                Some(epoch) => Keys::in_world(epoch, &call.key),
                None => Keys::new(&call.key),
            },
            members: call.members.into(),
            rank: call.rank,
            subject: call.subject,
            terms: Arc::new(Terms::new(&call.settings, &call.layout.0)),
            origin: Origin {
                job: call.job,
                hints: call.hints,
            },
            layout: call.layout.0.clone().into(),
            identity: Identity {
                host: here.host,
                pid: here.pid,
                address: here.address,
                route,
                beacon: here.beacon.map(|(address, port)| Beacon { address, port }),
            },
            store: here.store,
            nonce,
            avoid,
            started: Duration::from_secs_f64(started),
            timeout: Duration::from_secs_f64(timeout),
            recurring: call.recurring,
            hosts_store: here.hosts_store,
            addresses: shelves
                .into_iter()
                .filter(|(_, value)| !value.is_empty())
                .collect(),
            wanted,
            leases: Leases {
                holder,
                live,
                expired,
            },
            steps: Vec::from_iter(call.steps.into_iter().map(|(name, what, group)| Step {
                name,
                what,
                group: group.map(|(label, members)| (label, members.into())),
            })),
            unrouted_key: call.unrouted_key,
        })))
    }

    fn resume(
        &self,
        running: f64,
        suspended: f64,
        reply: Option<&Reply>,
    ) -> PyResult<Option<Request>> {
        let time = Time {
            running: Duration::from_secs_f64(running),
            suspended: Duration::from_secs_f64(suspended),
        };
        match self.machine().resume(time, reply.map(Into::into)) {
            Ok(request) => Ok(request.map(Into::into)),
            Err(error) => Err(PyTypeError::new_err(error.to_string())),
        }
    }

    fn store_is_lost_at(&self) -> f64 {
        self.machine().store_is_lost_at().as_secs_f64()
    }

    fn abort(&self, reason: String) {
        self.machine().abort(reason);
    }

    fn epoch(&self) -> Option<Epoch> {
        self.machine().epoch()
    }

    fn verdict(&self) -> Option<Verdict> {
        self.machine().outcome().map(Into::into)
    }
}
