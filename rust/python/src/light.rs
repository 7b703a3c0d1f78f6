use std::collections::BTreeMap;
use std::time::Duration;

use pyo3::prelude::*;
use rankgroups_core::Rank;
use rankgroups_light::{self as light, Ending, Site};

use crate::costs::Script;

/// Read from the attributes of `rankgroups.bench.light.Part`.
#[derive(FromPyObject)]
struct Part {
    ranks: Vec<Rank>,
    job_store: u16,
    further: BTreeMap<Rank, u16>,
    second_connections: usize,
    deadline: Option<f64>,
}

/// The fields of `rankgroups.bench.light.Ending`.
type Fields = (
    Rank,
    f64,
    Option<String>,
    Vec<Rank>,
    BTreeMap<u16, [u64; 4]>,
);

fn fields(ending: Ending) -> Fields {
    let (error, missing) = match ending.outcome {
        Ok(Ok(())) => (None, Vec::new()),
        Ok(Err(failure)) => (Some(failure.message.clone()), failure.missing_ranks()),
        Err(error) => (Some(error.to_string()), Vec::new()),
    };
    let loads = ending.loads.into_iter();
    let loads = loads.map(|(port, l)| (port, [l.connections, l.requests, l.round_trips, l.bytes]));
    let seconds = ending.elapsed.as_secs_f64();
    (ending.rank, seconds, error, missing, loads.collect())
}

#[pyclass(unsendable, module = "rankgroups._core")]
pub struct Crowd(light::Crowd);

#[pymethods]
impl Crowd {
    #[new]
    fn new() -> PyResult<Self> {
        Ok(Self(light::Crowd::new()?))
    }

    fn run(&mut self, script: &Script, part: Part, elapsed: f64) -> PyResult<Vec<Fields>> {
        let mut script = script.0.clone();
        if let Some(seconds) = part.deadline {
            script.timeout = Duration::from_secs_f64(seconds);
        }
        let site = Site {
            job_store: part.job_store,
            further: part.further,
            second_connections: part.second_connections,
            patient: part.deadline.is_none(),
        };
        let elapsed = Duration::from_secs_f64(elapsed);
        let endings = self.0.run(script, &part.ranks, site, elapsed)?;
        Ok(endings.into_iter().map(fields).collect())
    }
}
