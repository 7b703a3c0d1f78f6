//! The driver, over torch's stores and the methods of `rankgroups._checkin.driver.Host`.

use std::sync::{Arc, Mutex};

use pyo3::exceptions::{PyRuntimeError, PyTypeError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyList;
use rankgroups_core::checkin::{Machine, Reply, Request, WrongReply};
use rankgroups_driver::{self as driver, lock};

use crate::checkin::CheckIn;
use crate::clock::Clock;

/// What `Peek` swaps for itself.
const ABSENT: &[u8] = b"absent";

struct Objects {
    host: Py<PyAny>,
    stores: Py<PyList>,
    /// The addresses that `Fetch` has read.
    fetched: Py<PyList>,
}

/// Emptied when the driver stops, so that a stranded worker keeps only what it is blocked in.
struct Host(Mutex<Option<Objects>>);

impl Host {
    fn get<'py, T>(
        &self,
        py: Python<'py>,
        field: impl Fn(&Objects) -> &Py<T>,
    ) -> PyResult<Bound<'py, T>> {
        let object = lock(&self.0).as_ref().map(|own| field(own).clone_ref(py));
        let object = object.ok_or_else(|| PyRuntimeError::new_err("the call has ended"))?;
        Ok(object.into_bound(py))
    }

    fn ask(&self, store: Bound<PyAny>, request: Request) -> PyResult<Reply> {
        let py = store.py();
        let host = self.get(py, |own| &own.host)?;
        let swap = |key: String, expected: &[u8], value: &[u8]| {
            let held = store.call_method1(intern!(py, "compare_set"), (key, expected, value))?;
            held.extract::<Vec<u8>>()
        };
        match request {
            Request::Exists { key } => {
                let found = store.call_method1(intern!(py, "check"), ([key],))?;
                return found.extract().map(Reply::Found);
            }
            Request::Peek { key } => {
                let held = swap(key, ABSENT, ABSENT)?;
                return Ok(Reply::Value(Some(held).filter(|held| held != ABSENT)));
            }
            Request::SetOnce { key, value } => {
                return Ok(Reply::Value(Some(swap(key, b"", &value)?)));
            }
            Request::Add { key, amount } => {
                let sum = store.call_method1(intern!(py, "add"), (key, amount))?;
                return sum.extract().map(Reply::Sum);
            }
            Request::Connect {
                addresses, relay, ..
            } => {
                let fetched = self.get(py, |own| &own.fetched)?;
                let addresses = PyList::new(py, addresses)?.add(fetched)?;
                let arguments = (&store, addresses, relay.writes, relay.reads);
                let failure = host.call_method1(intern!(py, "connect"), arguments)?;
                return Ok((failure.extract::<Option<_>>()?).map_or(Reply::Done, Reply::Failed));
            }
            Request::Probe { beacons } => {
                let ports = Vec::from_iter(beacons.into_iter().map(|b| (b.address, b.port)));
                let answers = host.call_method1("probe", (ports,))?;
                return answers.extract().map(Reply::Probed);
            }
            Request::Set { key, value } => store.call_method1(intern!(py, "set"), (key, value)),
            Request::Append { key, value } => {
                store.call_method1(intern!(py, "append"), (key, value))
            }
            Request::Delete { key } => store.call_method1(intern!(py, "delete_key"), (key,)),
            Request::Wait { key, .. } => {
                let endless = host.getattr(intern!(py, "endless"))?;
                store.call_method1(intern!(py, "wait"), ([key], endless))
            }
            Request::Fetch { keys, .. } => {
                let values = store.call_method1(intern!(py, "multi_get"), (keys,))?;
                (self.get(py, |own| &own.fetched)?).call_method1("extend", (values,))
            }
            Request::Log { message } => host.call_method1("log", (message,)),
            Request::Sleep { .. } => unreachable!("the driver does the sleeping"),
        }?;
        Ok(Reply::Done)
    }
}

impl driver::Host for Host {
    type Error = PyErr;

    fn enter<T>(&self, work: impl FnOnce() -> T) -> T {
        Python::attach(|py| {
            let host = self.get(py, |own| &own.host);
            let leave = host.and_then(|host| host.getattr(intern!(py, "leave")));
            let result = work();
            if let Ok(Err(error)) = leave.map(|leave| leave.call0()) {
                error.write_unraisable(py, None);
            }
            result
        })
    }

    fn idle<T: Send>(&self, wait: impl FnOnce() -> T + Send) -> T {
        Python::attach(|py| py.detach(wait))
    }

    fn open(&self) -> PyResult<()> {
        Python::attach(|py| {
            let (host, stores) = (self.get(py, |o| &o.host)?, self.get(py, |o| &o.stores)?);
            stores.append(host.call_method1("another_connection", (stores.get_item(0)?,))?)
        })
    }

    fn answer(&self, connection: usize, request: Request) -> PyResult<Reply> {
        Python::attach(|py| {
            let store = self.get(py, |own| &own.stores)?.get_item(connection)?;
            self.ask(store, request)
        })
    }

    fn step(&self) -> PyResult<usize> {
        Python::attach(|py| (self.get(py, |own| &own.host)?.call_method0("step")?).extract())
    }

    fn error(&self, wrong: WrongReply) -> PyErr {
        PyTypeError::new_err(wrong.to_string())
    }
}

#[pyclass(frozen, module = "rankgroups._core")]
pub struct Driver(Arc<driver::Driver<Machine, Host>>);

fn no_thread(error: std::io::Error) -> PyErr {
    PyRuntimeError::new_err(format!("can't start new thread: {error}"))
}

#[pymethods]
impl Driver {
    #[new]
    fn new(
        check_in: &CheckIn,
        host: Py<PyAny>,
        store: Bound<PyAny>,
        clock: &Clock,
        store_is_busy: bool,
    ) -> PyResult<Self> {
        let py = store.py();
        let host = Host(Mutex::new(Some(Objects {
            host,
            stores: PyList::new(py, [store])?.unbind(),
            fetched: PyList::empty(py).unbind(),
        })));
        let (machine, clock) = (check_in.machine.clone(), clock.clock.clone());
        let driver = driver::Driver::new(machine, host, clock, store_is_busy);
        Ok(Self(Arc::new(driver)))
    }

    fn start(&self, py: Python) -> PyResult<()> {
        py.detach(|| self.0.start()).map_err(no_thread)
    }

    fn watch(&self, py: Python) -> PyResult<Option<f64>> {
        let silence = py.detach(|| self.0.watch()).map_err(no_thread)?;
        Ok(silence.map(|silence| silence.as_secs_f64()))
    }

    fn interrupt(&self, reason: String) {
        self.0.interrupt(reason);
    }

    /// The error, whether a request was abandoned, and whether the given store is free.
    fn stop(&self, py: Python) -> (Option<Py<PyAny>>, bool, bool) {
        let ending = py.detach(|| self.0.stop());
        // Freed outside the lock, since a store's destructor lets other threads run.
        let objects = lock(&self.0.host().0).take();
        drop(objects);
        let error = ending.error.map(|error| {
            error.set_traceback(py, None);
            error.into_value(py).into_any()
        });
        (error, ending.abandoned, ending.store_is_free)
    }
}
