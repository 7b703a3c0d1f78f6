use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use rankgroups_core::Rank;
use rankgroups_core::checkin::{
    Config, Epoch, FailureKind, Identity, Keys, Leases, Machine, Reply, Request, Route, Terms,
};
use rankgroups_core::exchange::Shelf;

use crate::layout::Layout;
use crate::plan::{Exchange, Group};

#[pyfunction]
pub fn epoch_prefix(epoch: Epoch) -> String {
    Keys::prefix(epoch)
}

#[pyfunction]
pub fn later_prefix(epoch: Epoch) -> String {
    Keys::shelf(epoch, Shelf::Later)
}

/// Read from the attributes of `rankgroups._checkin.attempt.Call`.
#[derive(FromPyObject)]
struct Call<'py> {
    key: String,
    subject: String,
    members: Group,
    rank: Rank,
    settings: Vec<(String, String)>,
    layout: PyRef<'py, Layout>,
    recurring: bool,
    leases: (u64, Vec<Epoch>, Vec<Epoch>),
}

/// Read from the attributes of `rankgroups._store.connection.Whereabouts`.
#[derive(FromPyObject)]
struct Whereabouts {
    host: String,
    pid: u32,
    address: String,
    on_loopback: bool,
    store_address: Option<String>,
    store: String,
    hosts_store: bool,
}

/// `(kind, message, missing ranks, address to rebind to)`
type Verdict = (&'static str, String, Vec<Rank>, Option<String>);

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
        here: Whereabouts,
        nonce: Epoch,
        avoid: Option<Epoch>,
        started_and_deadline: (f64, f64),
        exchange: Option<(PyRef<Exchange>, Vec<u8>, Vec<u8>)>,
    ) -> Self {
        let (started, deadline) = started_and_deadline;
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
            keys: Keys::new(&call.key),
            members: call.members.into(),
            rank: call.rank,
            subject: call.subject,
            terms: Arc::new(Terms::new(&call.settings, &call.layout.0)),
            layout: call.layout.0.clone().into(),
            identity: Identity {
                host: here.host,
                pid: here.pid,
                address: here.address,
                route,
            },
            store: here.store,
            nonce,
            avoid,
            started: Duration::from_secs_f64(started),
            deadline: Duration::from_secs_f64(deadline),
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
        })))
    }

    /// Takes a reply as `(kind, value)`, and returns a request as `(operation, *arguments)`.
    fn resume<'py>(
        &self,
        now: f64,
        kind: &str,
        value: &Bound<'py, PyAny>,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let reply = match kind {
            "start" => None,
            "late" => Some(Reply::Late),
            "failed" => Some(Reply::Failed(value.extract()?)),
            "add" | "exists" => Some(Reply::Number(value.extract()?)),
            "peek" | "set_once" => Some(Reply::Value(value.extract()?)),
            _ => Some(Reply::Done),
        };
        let request = self.machine().resume(Duration::from_secs_f64(now), reply);
        request
            .map(|request| to_python(value.py(), request))
            .transpose()
    }

    fn abort(&self, reason: String) {
        self.machine().abort(reason);
    }

    fn epoch(&self) -> Option<Epoch> {
        self.machine().epoch()
    }

    fn verdict(&self) -> Option<Verdict> {
        let Err(failure) = self.machine().outcome()? else {
            return Some(("commit", String::new(), Vec::new(), None));
        };
        let missing = failure.missing_ranks();
        let (kind, address) = match failure.kind {
            FailureKind::Mismatch => ("mismatch", None),
            FailureKind::Timeout(_) => ("timeout", None),
            FailureKind::PeerFailed | FailureKind::Replaced => ("peer", None),
            FailureKind::Rebind(address) => ("peer", Some(address)),
        };
        Some((kind, failure.message, missing, address))
    }
}

fn to_python(py: Python<'_>, request: Request) -> PyResult<Bound<'_, PyAny>> {
    let bytes = |value: Vec<u8>| PyBytes::new(py, &value);
    match request {
        Request::Exists { key } => ("exists", key).into_bound_py_any(py),
        Request::Peek { key } => ("peek", key).into_bound_py_any(py),
        Request::Fetch { keys } => ("fetch", keys).into_bound_py_any(py),
        Request::Set { key, value } => ("set", key, bytes(value)).into_bound_py_any(py),
        Request::Append { key, value } => ("append", key, bytes(value)).into_bound_py_any(py),
        Request::SetOnce { key, value } => ("set_once", key, bytes(value)).into_bound_py_any(py),
        Request::Add { key, amount } => ("add", key, amount).into_bound_py_any(py),
        Request::Delete { key } => ("delete", key).into_bound_py_any(py),
        Request::Wait { key, until } => ("wait", key, until.as_secs_f64()).into_bound_py_any(py),
        Request::Connect { until } => ("connect", until.as_secs_f64()).into_bound_py_any(py),
        Request::Sleep { until } => ("sleep", until.as_secs_f64()).into_bound_py_any(py),
        Request::Log { message } => ("log", message).into_bound_py_any(py),
    }
}
