//! A lazy communicator's roll call, which the C++ module makes without the GIL.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use rankgroups_driver::abi::{PyObject, RollCall};
use rankgroups_driver::{self as driver, Log, RunningCall, Setup, Store, sys};

use crate::call::{CheckIn, World, logger, summarise};
use crate::clock::Clock;
use crate::native::{Handle, NativeOpener};
use crate::verdict::Verdict;

struct Prepared {
    calls: driver::FirstUse,
    least_timeout: Duration,
    interface: Option<String>,
    log: Log,
    /// Takes a verdict, and returns the error for it.
    error_for: Py<PyAny>,
    /// Takes a key, the members and a clock, and returns what is to be called with any error.
    journal: Option<Py<PyAny>>,
}

#[pyclass(frozen, module = "rankgroups._core")]
pub struct FirstUse(Arc<Prepared>);

#[pymethods]
impl FirstUse {
    #[new]
    fn new(
        world: World,
        check_in: CheckIn,
        least_timeout: Duration,
        interface: Option<String>,
        log: Py<PyAny>,
        error_for: Py<PyAny>,
        journal: Option<Py<PyAny>>,
    ) -> PyResult<Self> {
        let request = check_in.request(&world, &Clock::new(0.0))?;
        Ok(Self(Arc::new(Prepared {
            calls: driver::FirstUse::new(request, &world.session.get().session),
            least_timeout,
            interface,
            log: logger(log),
            error_for,
            journal,
        })))
    }
}

impl Prepared {
    /// The store that the members have met in, or `None` if the communicator was aborted.
    fn meet(&self, asked: &RollCall) -> PyResult<Option<Arc<dyn Store>>> {
        let [prefix, pair] =
            [&asked.prefix, &asked.pair].map(|own| String::from_utf8_lossy(own.bytes()));
        let (mut request, key, session) = self.calls.next(&prefix, &pair).ok_or_else(|| {
            PyRuntimeError::new_err("this group's world has been destroyed, so it cannot be used")
        })?;
        request.startup_timeout = Duration::from_millis(asked.timeout).max(self.least_timeout);
        let clock = Clock::new(request.startup_timeout.as_secs_f64());
        request.timing = clock.timing.clone();
        let setup = Setup {
            opener: Arc::new(NativeOpener),
            engine: None,
            chooses_address: false,
            interface: self.interface.clone(),
            ranks_per_store: 0,
            clock: clock.clock.clone(),
            log: self.log.clone(),
        };
        let leave = self.journal.as_ref().map(|enter| {
            let members = Vec::from_iter(request.members.iter());
            Python::attach(|py| enter.call1(py, (key, members, clock)))
        });
        let leave = leave.transpose()?;
        let met = self.wait(RunningCall::new(request, session.clone(), setup)?, asked);
        if let Some(leave) = leave {
            Python::attach(|py| leave.call1(py, (met.as_ref().err().map(|e| e.value(py)),)))?;
        }
        let jobs = session.store().map(|(store, _)| store);
        Ok(met?
            .or(jobs)
            .filter(|_| !asked.is_aborted.load(Ordering::Relaxed)))
    }

    /// Returns the further store that the members have met in, if any.
    fn wait(&self, call: RunningCall, asked: &RollCall) -> PyResult<Option<Arc<dyn Store>>> {
        while !call.wait() {
            if asked.is_aborted.load(Ordering::Relaxed) {
                call.interrupt("the group has been aborted".into());
                return Ok(None);
            }
            if sys::is_main_thread() {
                if let Err(error) = Python::attach(|py| py.check_signals()) {
                    call.interrupt(Python::attach(|py| summarise(error.value(py))));
                    return Err(error);
                }
            }
        }
        let ending = call.finish();
        if ending.verdict.outcome == Some(Ok(())) {
            return Ok(ending.further_store);
        }
        Python::attach(|py| {
            let error = self.error_for.call1(py, (Verdict::new(py, ending)?,))?;
            Err(PyErr::from_value(error.into_bound(py)))
        })
    }
}

pub extern "C" fn hold(object: *mut PyObject) -> *const c_void {
    // SAFETY: the caller holds the GIL, and passes a `FirstUse`.
    let object = unsafe { Borrowed::from_ptr(Python::assume_attached(), object.cast()) };
    let own = object.cast::<FirstUse>().expect("it is a FirstUse");
    Arc::into_raw(own.get().0.clone()).cast()
}

pub extern "C" fn release(held: *const c_void) {
    // SAFETY: it comes from `hold`, and is released once.
    drop(unsafe { Arc::from_raw(held.cast::<Prepared>()) });
}

pub extern "C" fn call_the_roll(held: *const c_void, asked: &RollCall) -> *mut PyObject {
    // SAFETY: it comes from `hold`, and has not been released.
    let prepared = unsafe { &*held.cast::<Prepared>() };
    sys::outliving_python(|| match prepared.meet(asked) {
        Ok(store) => {
            if let Some(handle) = store
                .as_ref()
                .and_then(|own| own.as_any().downcast_ref::<Handle>())
            {
                (asked.take_store)(asked.store, handle.0);
            }
            std::ptr::null_mut()
        }
        Err(error) => Python::attach(|py| error.into_value(py).into_ptr().cast()),
    })
}
