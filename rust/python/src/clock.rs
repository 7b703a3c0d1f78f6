use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};

/// Times are in seconds.
#[pyclass(frozen, module = "rankgroups._core")]
pub struct Clock {
    #[pyo3(get)]
    pub timeout: f64,
    pub clock: Arc<rankgroups_driver::Clock>,
}

#[pymethods]
impl Clock {
    #[new]
    #[pyo3(signature = (timeout, speed = 1.0))]
    fn new(timeout: f64, speed: f64) -> Self {
        let clock = Arc::new(rankgroups_driver::Clock::new(speed));
        Self { timeout, clock }
    }

    #[getter]
    fn suspended(&self) -> f64 {
        self.clock.read().suspended.as_secs_f64()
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

    fn remaining(&self) -> f64 {
        (self.timeout - self.now()).max(0.0)
    }

    fn watch(&self, watched: bool) {
        self.clock.watch(watched);
    }

    fn lap(&self, phase: &str) {
        self.clock.lap(phase);
    }
}
