use std::sync::Arc;

use pyo3::prelude::*;
use rankgroups_core::Rank;
use rankgroups_core::costs::{self, Costs, Nccl, Setup};

use crate::LayoutError;
use crate::layout::Layout;
use crate::plan::mode;

/// Each kind of cost, with its value on every rank.
type Columns = Vec<(&'static str, Vec<u64>)>;

fn columns(costs: &[Costs]) -> Columns {
    let names = Costs::default().fields().into_iter().enumerate();
    let column = |index: usize| costs.iter().map(|rank| rank.fields()[index].1).collect();
    names
        .map(|(index, (name, _))| (name, column(index)))
        .collect()
}

#[pyclass(frozen, module = "rankgroups._core")]
pub struct Job(Arc<costs::Job>);

#[pymethods]
impl Job {
    #[new]
    fn new(layout: &Layout, world_size: u32, gpu: bool, mixed: bool) -> Self {
        Self(costs::Job::new(layout.0.clone(), world_size, gpu, mixed).into())
    }

    fn resources(&self, connect: &str) -> PyResult<Columns> {
        let mut script = costs::Script::new(self.0.clone(), Setup::Native);
        script.mode = mode(connect)?;
        let ranks = 0..self.0.size();
        Ok(columns(&Vec::from_iter(ranks.map(|r| script.resources(r)))))
    }
}

#[pyclass(frozen, module = "rankgroups._core")]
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
pub fn members_only_hang(layout: &Layout, world_size: u32) -> Option<(Vec<Rank>, Vec<Rank>)> {
    costs::members_only_hang(&layout.0, world_size)
}
