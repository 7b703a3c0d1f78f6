use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use pyo3::exceptions::PyKeyError;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};
use rankgroups_core::Timing;
use rankgroups_driver::lock;

/// What the calls of this process go by from now on.
static TIMING: LazyLock<Mutex<Arc<Timing>>> = LazyLock::new(Mutex::default);

#[pyfunction]
pub fn seconds(name: &str) -> PyResult<f64> {
    let mut timing = **lock(&TIMING);
    Ok(named(&mut timing, name)?.as_secs_f64())
}

#[pyfunction]
pub fn set_seconds(name: &str, seconds: f64) -> PyResult<()> {
    *named(Arc::make_mut(&mut lock(&TIMING)), name)? = Duration::from_secs_f64(seconds);
    Ok(())
}

fn named<'a>(timing: &'a mut Timing, name: &str) -> PyResult<&'a mut Duration> {
    timing
        .by_name(name)
        .ok_or_else(|| PyKeyError::new_err(name.to_owned()))
}

/// Times are in seconds.
#[pyclass(frozen, module = "rankgroups._core")]
pub struct Clock {
    #[pyo3(get)]
    pub timeout: f64,
    pub timing: Arc<Timing>,
    pub clock: Arc<rankgroups_driver::Clock>,
}

#[pymethods]
impl Clock {
    #[new]
    pub fn new(timeout: f64) -> Self {
        let timing = lock(&TIMING).clone();
        let clock = Arc::new(rankgroups_driver::Clock::new(&timing));
        Self {
            timeout,
            timing,
            clock,
        }
    }

    #[getter]
    fn phases<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let phases = self.clock.phases().into_iter();
        (phases.map(|(name, took)| (name, took.as_secs_f64()))).into_py_dict(py)
    }

    fn restart(&self) {
        self.clock.restart();
    }

    fn now(&self) -> f64 {
        self.clock.now().as_secs_f64()
    }

    fn watch(&self, watched: bool) {
        self.clock.watch(watched);
    }

    fn lap(&self, phase: &str) {
        self.clock.lap(phase);
    }
}
