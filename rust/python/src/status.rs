use std::time::Duration;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use rankgroups_core::checkin::{self as core, Placement};

/// Times are seconds on the wall clock.
#[pyclass(frozen, get_all, module = "rankgroups._core")]
pub struct CallStatus {
    subject: String,
    state: String,
    size: u32,
    started: f64,
    deadline: f64,
    arrived: Placement,
    awaited: Placement,
    error: Option<String>,
}

#[pyfunction]
pub fn read_status(read: &Bound<PyAny>, world_key: &str, now: f64) -> PyResult<Vec<CallStatus>> {
    let mut error = None;
    let reader = |key: &str| {
        let value = error.is_none().then(|| read.call1((key,))?.extract())?;
        value.map_err(|raised| error = Some(raised)).ok()?
    };
    let found = core::read_status(reader, world_key, Duration::from_secs_f64(now));
    if let Some(error) = error {
        return Err(error);
    }
    let found = found.map_err(|failure| PyValueError::new_err(failure.message))?;
    Ok(Vec::from_iter(found.into_iter().map(|call| CallStatus {
        subject: call.subject,
        state: format!("{:?}", call.state).to_lowercase(),
        size: call.size,
        started: call.started.as_secs_f64(),
        deadline: call.deadline.as_secs_f64(),
        arrived: call.arrived,
        awaited: call.awaited,
        error: call.error,
    })))
}
