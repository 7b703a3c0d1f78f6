//! `rankgroups._bench`, which only the commands load.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use pyo3::prelude::*;
use rankgroups_core::exchange::Mode;
use rankgroups_core::{Layout, Rank};
use rankgroups_simulation::costs::{self, Costs, Nccl, Setup};

use crate::{Ending, Site};

pyo3::import_exception!(rankgroups.errors, LayoutError);

fn mode(name: &str) -> PyResult<Mode> {
    name.parse().map_err(LayoutError::new_err)
}

fn read(layout: &[u8]) -> PyResult<Layout> {
    Layout::from_bytes(layout).ok_or_else(|| LayoutError::new_err("these bytes are no layout"))
}

/// Each kind of cost, with its value on every rank.
type Columns = Vec<(&'static str, Vec<u64>)>;

fn columns(costs: &[Costs]) -> Columns {
    let names = Costs::default().fields().into_iter().enumerate();
    let column = |index: usize| costs.iter().map(|rank| rank.fields()[index].1).collect();
    names
        .map(|(index, (name, _))| (name, column(index)))
        .collect()
}

#[pyclass(frozen, module = "rankgroups._bench")]
pub struct Job(Arc<costs::Job>);

#[pymethods]
impl Job {
    #[new]
    fn new(layout: &[u8], world_size: u32, gpu: bool, mixed: bool) -> PyResult<Self> {
        Ok(Self(
            costs::Job::new(read(layout)?.into(), world_size, gpu, mixed).into(),
        ))
    }

    fn resources(&self, connect: &str) -> PyResult<Columns> {
        let mut script = costs::Script::new(self.0.clone(), Setup::Native);
        script.mode = mode(connect)?;
        let ranks = 0..self.0.size();
        Ok(columns(&Vec::from_iter(ranks.map(|r| script.resources(r)))))
    }
}

#[pyclass(frozen, module = "rankgroups._bench")]
pub struct Script(pub costs::Script);

#[pymethods]
impl Script {
    #[new]
    #[pyo3(signature = (job, setup, *, ranks_per_store, connect = "auto", twins = true, nccl = None))]
    fn new(
        job: &Job,
        setup: &str,
        ranks_per_store: u32,
        connect: &str,
        twins: bool,
        nccl: Option<(bool, std::num::NonZeroU32)>,
    ) -> PyResult<Self> {
        let setup = setup.parse().map_err(LayoutError::new_err)?;
        let mut script = costs::Script::new(job.0.clone(), setup);
        (script.ranks_per_store, script.mode) = (ranks_per_store, mode(connect)?);
        script.twins &= twins;
        if let Some((is_nccl2, ranks_per_id)) = nccl {
            script.nccl = Nccl {
                is_nccl2,
                ranks_per_id: ranks_per_id.get(),
            };
        }
        Ok(Self(script))
    }

    #[getter]
    fn world_size(&self) -> u32 {
        self.0.job.size()
    }

    fn servers(&self) -> Vec<Rank> {
        self.0.servers()
    }

    fn simulate(&self) -> Columns {
        columns(&self.0.simulate())
    }
}

#[pyfunction]
pub fn members_only_hang(
    layout: &[u8],
    world_size: u32,
) -> PyResult<Option<(Vec<Rank>, Vec<Rank>)>> {
    Ok(costs::members_only_hang(&read(layout)?, world_size))
}

/// Read from the attributes of `rankgroups._tools.bench.simulated.Part`.
#[derive(FromPyObject)]
struct Part {
    ranks: Vec<Rank>,
    job_store: u16,
    further: BTreeMap<Rank, u16>,
    second_connections: usize,
    deadline: Option<f64>,
}

/// The fields of `rankgroups._tools.bench.simulated.Ending`.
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

#[pyclass(unsendable, module = "rankgroups._bench")]
pub struct SimulatedRanks(crate::SimulatedRanks);

#[pymethods]
impl SimulatedRanks {
    #[new]
    fn new() -> PyResult<Self> {
        Ok(Self(crate::SimulatedRanks::new()?))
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

#[pymodule]
mod _bench {
    #[pymodule_export]
    use super::{Job, Script, SimulatedRanks, members_only_hang};

    #[pymodule_export]
    const MAX_SIMULATED: u32 = rankgroups_simulation::costs::MAX_SIMULATED;
    #[pymodule_export]
    const RANKS_PER_ID: u32 = rankgroups_simulation::costs::RANKS_PER_ID;
}
