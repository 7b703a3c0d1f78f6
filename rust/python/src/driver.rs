//! The driver, with its tasks as calls that a Python thread makes.

use std::sync::{Arc, Mutex};

use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};
use rankgroups_core::checkin::{Machine, Reply, Request, WrongReply};
use rankgroups_driver::{self as driver, Task, lock};

use crate::checkin::CheckIn;
use crate::clock::Clock;

/// What `Peek` swaps for itself.
const ABSENT: &[u8] = b"absent";

struct Error(PyErr);

impl From<WrongReply> for Error {
    fn from(wrong: WrongReply) -> Self {
        Self(PyTypeError::new_err(wrong.to_string()))
    }
}

struct Shared {
    driver: Mutex<driver::Driver<Error>>,
    machine: Arc<Mutex<Machine>>,
    clock: Arc<driver::Clock>,
}

#[pyclass(frozen, module = "rankgroups._core")]
pub struct Driver(Arc<Shared>);

#[pymethods]
impl Driver {
    #[new]
    fn new(check_in: &CheckIn, clock: &Clock, store_is_busy: bool) -> Self {
        clock.clock.watch(true);
        Self(Arc::new(Shared {
            driver: Mutex::new(driver::Driver::new(store_is_busy)),
            machine: check_in.machine.clone(),
            clock: clock.clock.clone(),
        }))
    }

    fn look(&self) -> Option<(Option<Worker>, f64, f64)> {
        let look = lock(&self.0.driver).look(&*lock(&self.0.machine), self.0.clock.now())?;
        let worker = look.worker.map(|worker| Worker {
            shared: self.0.clone(),
            worker,
            read: done,
        });
        Some((worker, look.sleep.as_secs_f64(), look.silence.as_secs_f64()))
    }

    fn interrupt(&self, host: Bound<PyAny>, reason: String) -> PyResult<()> {
        let now = self.0.clock.now();
        lock(&self.0.driver).interrupt(&mut *lock(&self.0.machine), now, reason);
        self.0.ring(&host)
    }

    fn is_winding_down(&self) -> bool {
        lock(&self.0.driver).is_winding_down()
    }

    fn stop(&self, host: Bound<PyAny>) -> PyResult<(Option<Py<PyAny>>, bool, bool)> {
        self.0.clock.watch(false);
        let ending = lock(&self.0.driver).stop();
        self.0.ring(&host)?;
        let error = ending.error.map(|e| e.0.into_value(host.py()).into_any());
        Ok((error, ending.abandoned, ending.store_is_free))
    }
}

impl Shared {
    fn ring(&self, host: &Bound<PyAny>) -> PyResult<()> {
        let (py, bells) = (host.py(), lock(&self.driver).take_bells());
        let watcher = (bells.watcher, intern!(py, "watcher_bell"));
        for (rings, bell) in [watcher, (bells.worker, intern!(py, "worker_bell"))] {
            if rings {
                (host.getattr(bell)?).call_method1(intern!(py, "put"), (py.None(),))?;
            }
        }
        Ok(())
    }
}

/// Makes a reply of what a call has returned.
type Read = fn(&Bound<PyAny>) -> PyResult<Reply>;
/// A function and its arguments.
type Call<'py> = (Bound<'py, PyAny>, Bound<'py, PyTuple>);

fn done(_: &Bound<PyAny>) -> PyResult<Reply> {
    Ok(Reply::Done)
}

#[pyclass(module = "rankgroups._core")]
pub struct Worker {
    shared: Arc<Shared>,
    worker: driver::Worker,
    read: Read,
}

#[pymethods]
impl Worker {
    fn step<'py>(
        &mut self,
        host: Bound<'py, PyAny>,
        returned: Bound<PyAny>,
        raised: Option<Bound<PyAny>>,
    ) -> PyResult<Option<Call<'py>>> {
        let Self {
            shared,
            worker,
            read,
        } = self;
        let mut result = raised.map_or_else(|| read(&returned), |e| Err(PyErr::from_value(e)));
        loop {
            let (time, answer) = (shared.clock.read(), result.map_err(Error));
            let task = lock(&shared.driver).step(&mut *lock(&shared.machine), time, worker, answer);
            shared.ring(&host)?;
            match task.map(|task| call_for(task, &host)).transpose() {
                Ok(None) => return Ok(None),
                Ok(Some((call, reads))) => {
                    *read = reads;
                    return Ok(Some(call));
                }
                Err(error) => result = Err(error),
            }
        }
    }
}

/// A method of the host's, or of one of its stores.
fn call_for<'py>(task: Task, host: &Bound<'py, PyAny>) -> PyResult<(Call<'py>, Read)> {
    let py = host.py();
    macro_rules! call {
        ($owner:expr, $name:literal, $arguments:expr, $read:expr) => {{
            let method = $owner.getattr(intern!(py, $name))?;
            Ok(((method, $arguments.into_pyobject(py)?), $read))
        }};
    }
    let (connection, request) = match task {
        Task::Ask(connection, request) => (connection, request),
        Task::Open => return call!(host, "open", (), done),
        Task::Sleep(length) => return call!(host, "sleep", (length.as_secs_f64(),), done),
        Task::TellStep => return call!(host, "step", (), |r| r.extract().map(Reply::Connecting)),
    };
    let stores = host.getattr(intern!(py, "stores"))?;
    let store = stores.cast::<PyList>()?.get_item(connection)?;
    match request {
        Request::Exists { key } => {
            call!(store, "check", ([key],), |r| r.extract().map(Reply::Found))
        }
        Request::Peek { key } => call!(store, "compare_set", (key, ABSENT, ABSENT), |r| {
            let held: Vec<u8> = r.extract()?;
            Ok(Reply::Value(Some(held).filter(|held| held != ABSENT)))
        }),
        Request::SetOnce { key, value } => call!(store, "compare_set", (key, "", value), |r| {
            r.extract().map(Some).map(Reply::Value)
        }),
        Request::Add { key, amount } => {
            call!(store, "add", (key, amount), |r| r.extract().map(Reply::Sum))
        }
        Request::Set { key, value } => call!(store, "set", (key, value), done),
        Request::Append { key, value } => call!(store, "append", (key, value), done),
        Request::Delete { key } => call!(store, "delete_key", (key,), done),
        Request::Wait { key, .. } => call!(host, "wait", (store, key), done),
        Request::Fetch { keys, .. } => call!(host, "fetch", (store, keys), done),
        Request::Connect {
            addresses, relay, ..
        } => {
            call!(
                host,
                "connect",
                (store, addresses, relay.writes, relay.reads),
                |r| {
                    let failed = |(step, reason)| Reply::Failed { step, reason };
                    Ok(r.extract::<Option<_>>()?.map_or(Reply::Done, failed))
                }
            )
        }
        Request::Probe { beacons } => {
            let ports = Vec::from_iter(beacons.into_iter().map(|b| (b.address, b.port)));
            call!(host, "probe", (ports,), |r| r.extract().map(Reply::Probed))
        }
        Request::Log { message } => call!(host, "log", (message,), done),
        Request::Sleep { .. } => unreachable!("the driver makes a task of it"),
    }
}
