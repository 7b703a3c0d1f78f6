use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyInt, PyList, PyTuple};
use rankgroups_core::exchange::{self, AddressSet, Mode};
use rankgroups_core::{self as core, Members, Rank, ranks};

use crate::holdings::Resumption;
use crate::layout::Layout;
use crate::layout_error;

/// The world is given by its size, any other group by its ranks.
pub struct Group(pub Members);

impl<'py> FromPyObject<'_, 'py> for Group {
    type Error = PyErr;

    fn extract(group: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        Ok(Self(match group.is_instance_of::<PyInt>() {
            true => Members::World(group.extract()?),
            false => Members::Listed(group.extract::<Vec<Rank>>()?.into()),
        }))
    }
}

fn mode(name: &str) -> PyResult<Mode> {
    name.parse().map_err(PyValueError::new_err)
}

#[pyfunction]
pub fn group_name(ranks: Vec<i64>, occurrence: u64) -> PyResult<String> {
    let ranks = ranks::checked_tuple(&ranks).map_err(layout_error)?;
    Ok(core::group_name(&ranks, occurrence))
}

#[pyfunction]
pub fn group_title(label: Option<&str>, ranks: Vec<Rank>) -> String {
    core::Entry::title(label, &ranks)
}

/// Maps each rank to its index. `None` unless they are a list or a tuple of plain integers that
/// ascend, lie in the world and leave out `own`.
#[pyfunction]
pub fn indices_of_others<'py>(
    ranks: &Bound<'py, PyAny>,
    own: i64,
    world_size: i64,
) -> Option<Bound<'py, PyDict>> {
    let ranks = match ranks.cast_exact::<PyList>() {
        Ok(list) => list.to_tuple(),
        Err(_) => ranks.cast_exact::<PyTuple>().ok()?.clone(),
    };
    let (indices, mut least) = (PyDict::new(ranks.py()), 0);
    for (index, rank) in ranks.iter_borrowed().enumerate() {
        let number: i64 = rank.cast_exact::<PyInt>().ok()?.extract().ok()?;
        if number == own || !(least..world_size).contains(&number) {
            return None;
        }
        least = number + 1;
        indices.set_item(rank, index).ok()?;
    }
    (least > 0).then_some(indices)
}

#[pyclass(module = "rankgroups._core")]
#[derive(Default)]
pub struct Occurrences(pub core::Occurrences);

#[pymethods]
impl Occurrences {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn commit(&mut self, plan: &Plan) {
        self.0.commit(&plan.0);
    }

    fn count_split(&mut self, ranks: Vec<Rank>) {
        self.0.count_split(&ranks);
    }

    fn level(&mut self, resumption: &Resumption) {
        self.0.level(resumption.floor);
    }

    fn catch_up(&mut self, resumption: &Resumption) {
        self.level(resumption);
        resumption.counters.iter().for_each(|own| self.0.adopt(own));
    }
}

#[pyclass(frozen, module = "rankgroups._core")]
pub struct Plan(core::Plan);

#[pymethods]
impl Plan {
    #[new]
    fn new(layout: &Layout, rank: Option<Rank>, mixed: bool, before: &Occurrences) -> Self {
        Self(match rank {
            Some(rank) => core::Plan::for_rank(&layout.0, rank, mixed, &before.0),
            None => core::Plan::for_all(&layout.0, mixed, &before.0),
        })
    }

    fn groups(&self) -> Vec<PlannedGroup> {
        self.0.groups.iter().cloned().map(PlannedGroup).collect()
    }
}

/// One group of a plan.
#[pyclass(frozen, eq, module = "rankgroups._core")]
#[derive(PartialEq)]
pub struct PlannedGroup(core::PlannedGroup);

#[pymethods]
impl PlannedGroup {
    /// Global ranks in group-rank order.
    #[getter]
    fn ranks<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, &self.0.entry.ranks)
    }

    #[getter]
    fn label(&self) -> Option<&str> {
        self.0.entry.label.as_deref()
    }

    #[getter]
    fn host_only(&self) -> bool {
        self.0.entry.host_only
    }

    #[getter]
    fn occurrence(&self) -> u64 {
        self.0.occurrence
    }

    #[getter]
    fn _number(&self) -> u64 {
        self.0.number
    }

    #[getter]
    fn name(&self) -> &str {
        &self.0.name
    }

    /// The name of the gloo twin; `None` for a mixed or host-only group.
    #[getter]
    fn twin(&self) -> Option<&str> {
        self.0.twin.as_deref()
    }

    fn __str__(&self) -> String {
        self.0.entry.to_string()
    }

    fn __repr__(&self) -> String {
        format!("<PlannedGroup {} named {}>", self.0.entry, self.0.name)
    }
}

#[pyclass(frozen, module = "rankgroups._core")]
pub struct Exchange(pub exchange::Exchange);

#[pymethods]
impl Exchange {
    #[new]
    fn new(rank: Rank, groups: Vec<Group>, connect: &str, prefetch_limit: u32) -> PyResult<Self> {
        let groups: Vec<Members> = groups.into_iter().map(|group| group.0).collect();
        Ok(Self(exchange::Exchange::new(
            rank,
            &groups,
            mode(connect)?,
            prefetch_limit,
        )))
    }

    /// Per group, whether it connects on demand.
    fn on_demand(&self) -> Vec<bool> {
        Vec::from_iter(self.0.sets.iter().map(|&set| set == AddressSet::Later))
    }

    fn reads_later(&self) -> bool {
        self.0.reads_later
    }
}
