use std::sync::{Mutex, mpsc};
use std::time::Duration;

use pyo3::prelude::*;
use rankgroups_driver::{lock, sys};

/// A Python function on a native thread, which may stay blocked in it when the process exits.
#[pyclass(frozen, module = "rankgroups._core")]
pub struct Background(Mutex<mpsc::Receiver<()>>);

#[pymethods]
impl Background {
    #[new]
    fn new(function: Py<PyAny>) -> PyResult<Self> {
        let (running, ends) = mpsc::channel();
        sys::spawn(move || {
            let stays = Python::try_attach(move |py| function.call0(py)?.is_truthy(py));
            drop(running);
            if let Some(Ok(true)) = stays {
                sys::sleep_for_ever();
            }
        })?;
        Ok(Self(ends.into()))
    }

    fn wait(&self, py: Python, seconds: f64) -> bool {
        let wait = || lock(&self.0).recv_timeout(Duration::from_secs_f64(seconds));
        sys::outliving_python(|| py.detach(wait)) == Err(mpsc::RecvTimeoutError::Disconnected)
    }
}
