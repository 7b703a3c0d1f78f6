//! The driver's traits, over Python objects: for a process that has no C++ module, and for the
//! engine that has torch build the groups.

use std::any::Any;
use std::os::fd::IntoRawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use pyo3::exceptions::{PyOSError, PyRuntimeError};
use pyo3::prelude::*;
use rankgroups_core::checkin::Keys;
use rankgroups_driver::{
    self as driver, Answer, Engine, Fault, Opener, Opening, Progress, Query, Store,
};

use crate::native::Handle;

fn attached<T>(work: impl FnOnce(Python) -> PyResult<T>) -> Result<T, Fault> {
    let ended = || Fault {
        class: "RuntimeError".into(),
        message: "the interpreter has exited".into(),
        is_foreign: true,
        raised: Box::new(()),
    };
    let result = Python::try_attach(|py| work(py).map_err(|error| fault(py, error)));
    result.unwrap_or_else(|| Err(ended()))
}

fn fault(py: Python, error: PyErr) -> Fault {
    // Its frames would keep what was built so far alive.
    error.set_traceback(py, None);
    let (class, message) = describe(error.value(py));
    Fault {
        class,
        message,
        is_foreign: !error.is_instance_of::<PyRuntimeError>(py)
            && !error.is_instance_of::<PyOSError>(py),
        raised: Box::new(error),
    }
}

/// An exception's class and message.
pub fn describe(error: &Bound<PyAny>) -> (String, String) {
    let texts = [error.get_type().name(), error.str()];
    let texts = texts.map(|text| text.map_or(String::new(), |text| text.to_string_lossy().into()));
    texts.into()
}

pub fn exception(py: Python, fault: Fault) -> Option<PyErr> {
    match fault.raised.downcast::<PyErr>() {
        Ok(error) => Some(*error),
        Err(other) => other.downcast::<Handle>().ok()?.to_python(py).err(),
    }
}

pub fn store_object<'py>(py: Python<'py>, store: &dyn Store) -> PyResult<Bound<'py, PyAny>> {
    match store.as_any().downcast_ref::<Handle>() {
        Some(handle) => handle.to_python(py),
        None => {
            let own = store.as_any().downcast_ref::<PythonStore>();
            Ok(own.expect("there is no third kind").0.bind(py).clone())
        }
    }
}

pub struct PythonStore(pub Py<PyAny>);

impl Store for PythonStore {
    fn ask(&self, query: Query) -> Result<Answer, Fault> {
        attached(|py| {
            let (store, mut answer) = (self.0.bind(py), Answer::default());
            match query {
                Query::Set(key, value) => drop(store.call_method1("set", (key, value))?),
                Query::Append(key, value) => drop(store.call_method1("append", (key, value))?),
                Query::CompareSet(key, expected, desired) => {
                    let held = store.call_method1("compare_set", (key, expected, desired))?;
                    answer.values.push(held.extract()?);
                }
                Query::Add(key, amount) => {
                    answer.number = store.call_method1("add", (key, amount))?.extract()?
                }
                Query::Delete(key) => drop(store.call_method1("delete_key", (key,))?),
                Query::Check(keys) => {
                    answer.number = store.call_method1("check", (keys,))?.extract()?
                }
                Query::Wait(keys, limit) => drop(store.call_method1("wait", (keys, limit))?),
                Query::MultiGet(keys) => {
                    answer.values = store.call_method1("multi_get", (keys,))?.extract()?
                }
                Query::Timeout => {
                    answer.number =
                        store.getattr("timeout")?.extract::<Duration>()?.as_millis() as i64
                }
                Query::SetTimeout(limit) => drop(store.call_method1("set_timeout", (limit,))?),
            }
            Ok(answer)
        })
    }

    fn reconnect(&self) -> Result<Arc<dyn Store>, Fault> {
        Ok(Arc::new(Self(attached(|py| {
            self.0.call_method0(py, "clone")
        })?)))
    }

    fn as_any(&self) -> &dyn Any {
        self
    }
}

/// Holds the module `rankgroups._calls.store.calls`.
pub struct PythonOpener(pub Py<PyAny>);

impl Opener for PythonOpener {
    fn open(&self, opening: Opening, prefix: Option<&str>) -> Result<Arc<dyn Store>, Fault> {
        let store = attached(|py| {
            let store = match opening {
                Opening::Tcp {
                    address,
                    port,
                    serves,
                    listener,
                    is_counted,
                    use_libuv,
                    timeout,
                } => {
                    let listener = listener.map(IntoRawFd::into_raw_fd);
                    let arguments = (
                        address, port, serves, listener, timeout, use_libuv, is_counted,
                    );
                    self.0.call_method1(py, "open_tcp_store", arguments)?
                }
                Opening::File { path, world_size } => {
                    self.0
                        .call_method1(py, "open_file_store", (path.as_os_str(), world_size))?
                }
            };
            self.0.call_method1(py, "under", (prefix, store))
        });
        Ok(Arc::new(PythonStore(store?)))
    }

    fn avoids_look_ups(&self) -> bool {
        false
    }
}

/// Where the members have met, for an engine that is written in Python.
#[pyclass(frozen, module = "rankgroups._core")]
pub struct Rendezvous {
    /// The job's store, and the prefix of this attempt's keys in it.
    #[pyo3(get)]
    store: Py<PyAny>,
    #[pyo3(get)]
    prefix: String,
    progress: Arc<Progress>,
}

#[pymethods]
impl Rendezvous {
    fn enter(&self, step: usize) {
        self.progress.step.store(step, Ordering::Relaxed);
    }

    fn keep_thread(&self) {
        self.progress
            .needs_its_thread
            .store(true, Ordering::Relaxed);
    }
}

pub struct PythonEngine(pub Py<PyAny>);

impl Engine for PythonEngine {
    fn prepare(&self, _: &str) -> Result<Vec<Vec<u8>>, Fault> {
        Ok(Vec::new())
    }

    fn connect(&self, met: driver::Rendezvous) -> Result<Vec<String>, Fault> {
        attached(|py| {
            let rendezvous = Rendezvous {
                store: store_object(py, met.home)?.unbind(),
                prefix: Keys::prefix(met.epoch),
                progress: met.progress.clone(),
            };
            self.0.call_method1(py, "connect", (rendezvous,))?;
            Ok(Vec::new())
        })
    }
}
