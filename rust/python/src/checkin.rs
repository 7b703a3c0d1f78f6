use std::net::{TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use pyo3::prelude::*;
use rankgroups_core::Rank;
use rankgroups_core::checkin::{
    self as checkin, Beacon, Config, Epoch, Identity, Keys, Machine, Quick,
};
use rankgroups_core::exchange::Shelf;
use rankgroups_driver::lock;

use crate::call::{Call, Location};
use crate::clock::Clock;
use crate::plan::Exchange;
use crate::verdict::Verdict;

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

/// One attempt.
#[pyclass(frozen, module = "rankgroups._core")]
pub struct CheckIn {
    pub machine: Arc<Mutex<Machine>>,
    beacon: Mutex<Option<OwnedFd>>,
    #[pyo3(get)]
    takes_lease: bool,
}

impl CheckIn {
    fn machine(&self) -> MutexGuard<'_, Machine> {
        lock(&self.machine)
    }
}

/// The receive timeout by which a forked child knows a socket of ours: the C++'s `kForever`.
const MARK: Duration = Duration::from_secs(365 * 24 * 3600 + 17);

/// A port at this numeric address, for connections that are never accepted.
fn open_beacon(address: String) -> Option<(OwnedFd, Beacon)> {
    let listener = TcpListener::bind((address.as_str(), 0)).ok()?;
    let port = listener.local_addr().ok()?.port();
    let socket = TcpStream::from(OwnedFd::from(listener));
    socket.set_read_timeout(Some(MARK)).ok()?;
    Some((socket.into(), Beacon { address, port }))
}

#[pymethods]
impl CheckIn {
    #[new]
    #[expect(clippy::too_many_arguments)]
    fn new(
        call: &Call,
        here: &Location,
        clock: &Clock,
        exchange: Option<(PyRef<Exchange>, &[u8], &[u8])>,
        beacon_at: String,
        serves: Option<(String, u16)>,
        further_store: Option<String>,
        nonce: Option<Epoch>,
        avoid: Option<Epoch>,
        quick_attempt: Option<&Self>,
    ) -> Self {
        let own = call.config.clone();
        let (wanted, carries, now, later) = exchange
            .map(|(e, now, later)| (e.0.wanted.clone(), e.0.carries(&own.members), now, later))
            .unwrap_or_default();
        let shelves = [(Shelf::Now, now), (Shelf::Later, later)].into_iter();
        let shelves = shelves.filter(|(_, value)| !value.is_empty());
        let beacon_at = Some(beacon_at).filter(|address| !address.is_empty());
        let (listener, beacon) = beacon_at.and_then(open_beacon).unzip();
        let config = Config {
            quick: nonce.is_none().then_some(Quick {
                commits: call.commits,
                on_further_store: further_store.is_some(),
            }),
            signers: quick_attempt
                .map(|earlier| earlier.machine().signers())
                .unwrap_or_default(),
            identity: Identity {
                host: here.host.clone(),
                pid: here.pid,
                address: here.address.clone(),
                route: here.route(),
                beacon,
                ..own.identity
            },
            store: further_store.unwrap_or_else(|| here.store.clone()),
            nonce: nonce.unwrap_or_default(),
            avoid,
            started: clock.clock.started(),
            timeout: Duration::from_secs_f64(clock.timeout),
            hosts_store: here.hosts_store,
            addresses: Vec::from_iter(shelves.map(|(shelf, value)| (shelf, value.into()))),
            wanted,
            carries,
            serves: serves.map(|(address, port)| Beacon { address, port }),
            ..own
        };
        Self {
            takes_lease: config.takes_lease(),
            machine: Arc::new(Mutex::new(Machine::new(config))),
            beacon: Mutex::new(listener),
        }
    }

    fn close_beacon(&self) {
        lock(&self.beacon).take();
    }

    fn has_committed(&self) -> bool {
        self.machine().outcome() == Some(Ok(()))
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
