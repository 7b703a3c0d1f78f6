use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use rankgroups_core::checkin::{
    self as checkin, Beacon, Config, Epoch, Identity, Keys, Leases, Machine, Origin, Quick, Route,
    Step, Terms, Time,
};
use rankgroups_core::exchange::Shelf;
use rankgroups_core::{Members, Rank, ranks};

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

#[pyfunction]
pub fn serves_store(rank: Rank, world_size: u32, ranks_per_store: u32) -> bool {
    checkin::serves(rank, world_size, ranks_per_store)
}

#[pyfunction]
pub fn store_for(name: &str, count: usize) -> Option<usize> {
    checkin::store_for(name, count)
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
    quick: bool,
    commits: bool,
    neighbours: Vec<Rank>,
    quick_attempt: Option<PyRef<'py, CheckIn>>,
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
    is_further: bool,
    serves: Option<(String, u16)>,
}

#[pyclass(frozen, module = "rankgroups._core")]
pub struct CheckIn {
    machine: Mutex<Machine>,
    #[pyo3(get)]
    takes_lease: bool,
}

impl CheckIn {
    fn machine(&self) -> MutexGuard<'_, Machine> {
        self.machine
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
        exchange: Option<(PyRef<Exchange>, &[u8], &[u8])>,
    ) -> Self {
        let (started, timeout) = started_and_timeout;
        let (holder, live, expired) = call.leases;
        let members: Members = call.members.into();
        let (wanted, carries, now, later) = exchange
            .map(|(e, now, later)| {
                (
                    e.0.wanted.clone(),
                    e.0.carries(&members),
                    now.into(),
                    later.into(),
                )
            })
            .unwrap_or_default();
        let beacon = |(address, port)| Beacon { address, port };
        let shelves: [(Shelf, Vec<u8>); 2] = [(Shelf::Now, now), (Shelf::Later, later)];
        let route = match (here.on_loopback, here.store_address) {
            (true, _) => Route::Loopback,
            (false, Some(address)) => Route::Network(address),
            (false, None) => Route::Fixed,
        };
        let config = Config {
            keys: match call.world_epoch {
                Some(epoch) => Keys::in_world(epoch, &call.key),
                None => Keys::new(&call.key),
            },
            quick: call.quick.then_some(Quick {
                commits: call.commits,
                on_further_store: here.is_further,
            }),
            signers: call
                .quick_attempt
                .map(|earlier| earlier.machine().signers())
                .unwrap_or_default(),
            members,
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
                beacon: here.beacon.map(beacon),
                neighbours: ranks::runs(&ranks::sorted(&call.neighbours)),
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
            carries,
            serves: here.serves.map(beacon),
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
        };
        Self {
            takes_lease: config.takes_lease(),
            machine: Mutex::new(Machine::new(config)),
        }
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

    /// Each one's rank, host, address and port.
    fn servers(&self) -> Vec<(Rank, String, String, u16)> {
        let servers = self.machine().servers().into_iter();
        Vec::from_iter(servers.map(|s| (s.rank, s.host, s.port.address, s.port.port)))
    }

    /// Its rank, its host, and the seconds by which it was behind.
    fn slowest(&self) -> Option<(Rank, String, f64)> {
        let slowest = self.machine().slowest()?;
        Some((slowest.rank, slowest.host, slowest.behind.as_secs_f64()))
    }

    fn speaks(&self) -> bool {
        self.machine().speaks()
    }

    fn verdict(&self) -> Option<Verdict> {
        self.machine().outcome().map(Into::into)
    }
}
