use std::sync::{Arc, Mutex};
use std::time::Duration;

use pyo3::prelude::*;
use rankgroups_core::Rank;
use rankgroups_core::watch::{self, Cause, Process, Watcher};
use rankgroups_driver::{self as driver, lock, sys};

use crate::clock::Clock;

#[pyfunction]
pub fn dialled(index: usize, size: usize) -> Vec<usize> {
    watch::dialled(index, size)
}

#[pyclass(frozen, module = "rankgroups._core")]
pub struct WatchListener {
    listener: Mutex<Option<driver::Listener>>,
    #[pyo3(get)]
    address: Vec<u8>,
}

#[pymethods]
impl WatchListener {
    #[new]
    fn new(rank: Rank, host: String, address: String) -> PyResult<Self> {
        let pid = std::process::id();
        let listener = driver::Listener::open(Process { rank, host, pid }, address)?;
        Ok(Self {
            address: listener.address(),
            listener: Some(listener).into(),
        })
    }

    fn start(&self, addresses: Vec<Vec<u8>>, clock: &Clock) -> PyResult<Links> {
        let listener = lock(&self.listener).take().expect("it starts only once");
        Ok(Links(driver::Watch::start(
            listener,
            addresses,
            *clock.timing,
        )?))
    }
}

#[pyclass(frozen, module = "rankgroups._core")]
pub struct Links(Arc<driver::Watch>);

impl Links {
    fn wait(&self, py: Python, seconds: f64, holds: fn(&Watcher) -> bool) -> bool {
        sys::outliving_python(|| py.detach(|| self.0.wait(Duration::from_secs_f64(seconds), holds)))
    }
}

#[pymethods]
impl Links {
    fn set_timeout(&self, timeout: Option<Duration>) {
        self.0.with(|own, _| own.timeout = timeout);
    }

    fn begin(&self) {
        self.0.with(|own, _| own.begin());
    }

    fn be_ready(&self) {
        self.0.with(|own, _| own.be_ready());
    }

    fn give_up(&self) {
        self.0.with(Watcher::give_up);
    }

    #[pyo3(signature = (text, delay = 0.0))]
    fn report(&self, text: &str, delay: f64) {
        self.0
            .with(|own, now| own.report(None, text, now + Duration::from_secs_f64(delay)));
    }

    fn leave(&self) {
        self.0.with(|own, _| own.leave());
    }

    fn await_confirmation(&self, py: Python, seconds: f64) -> bool {
        self.wait(py, seconds, |own| own.is_confirmed() || own.is_over())
    }

    fn await_end(&self, py: Python, seconds: f64) -> bool {
        self.wait(py, seconds, Watcher::is_over)
    }

    #[getter]
    fn is_confirmed(&self) -> bool {
        self.0.with(|own, _| own.is_confirmed())
    }

    #[getter]
    fn is_ending(&self) -> bool {
        self.0.with(|own, _| own.is_ending())
    }

    #[getter]
    fn failure(&self) -> Option<(String, Rank, String, u32, bool)> {
        let failure = self.0.with(|own, _| own.failure().cloned())?;
        let (text, Process { rank, host, pid }) = (failure.to_string(), failure.process);
        let is_dead = matches!(failure.cause, Cause::Died | Cause::Silent(_));
        Some((text, rank, host, pid, is_dead))
    }
}
