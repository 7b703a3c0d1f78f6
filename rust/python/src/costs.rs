use pyo3::prelude::*;
use rankgroups_core::Rank;
use rankgroups_core::costs::{self, Costs};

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
pub struct Job(costs::Job, u32);

#[pymethods]
impl Job {
    #[new]
    fn new(layout: &Layout, world_size: u32, gpu: bool, mixed: bool) -> Self {
        Self(
            costs::Job::new(&layout.0, world_size, gpu, mixed),
            world_size,
        )
    }

    fn resources(&self, connect: &str) -> PyResult<Columns> {
        let mode = mode(connect)?;
        Ok(columns(&Vec::from_iter(
            (0..self.1).map(|rank| self.0.resources(rank, mode)),
        )))
    }

    fn native(&self, connect: &str) -> PyResult<Columns> {
        Ok(columns(&self.0.native(mode(connect)?)))
    }

    fn stock(&self) -> Columns {
        columns(&self.0.stock())
    }
}

#[pyfunction]
pub fn members_only_hang(layout: &Layout, world_size: u32) -> Option<(Vec<Rank>, Vec<Rank>)> {
    costs::members_only_hang(&layout.0, world_size)
}
