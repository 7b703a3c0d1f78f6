use std::sync::Arc;

use pyo3::prelude::*;
use rankgroups_core::{self as core, ranks};

use crate::layout_error;

#[pyclass(frozen, module = "rankgroups._core")]
pub struct Mesh(core::Mesh);

#[pymethods]
impl Mesh {
    #[new]
    fn new(axes: Vec<(String, i64)>, ranks: Option<Vec<i64>>) -> PyResult<Self> {
        let mesh = core::Mesh::new(&axes, ranks.as_deref());
        mesh.map(Self).map_err(layout_error)
    }

    fn __repr__(&self) -> String {
        self.0.to_string()
    }
}

#[pyclass(frozen, module = "rankgroups._core")]
pub struct Layout(pub Arc<core::Layout>);

#[pymethods]
impl Layout {
    #[new]
    fn new(
        meshes: Vec<(PyRef<Mesh>, bool)>,
        tuples: Vec<(Option<String>, Vec<i64>, bool)>,
    ) -> PyResult<Self> {
        let mut layout = core::Layout::default();
        for (mesh, host_only) in meshes {
            layout.add_mesh(mesh.0.clone(), host_only);
        }
        for (label, ranks, host_only) in tuples {
            layout
                .add_tuple(label, &ranks, host_only)
                .map_err(layout_error)?;
        }
        Ok(Self(Arc::new(layout)))
    }

    fn check(&self, world_size: i64) -> PyResult<()> {
        let checked = ranks::checked_world_size(world_size).and_then(|size| self.0.check(size));
        checked.map_err(layout_error)
    }

    fn smallest_world(&self) -> u32 {
        self.0.smallest_world()
    }

    fn labels(&self) -> Vec<&str> {
        self.0.labels().collect()
    }

    fn to_bytes(&self) -> Vec<u8> {
        self.0.to_bytes()
    }

    fn canonical(&self) -> Vec<String> {
        self.0.canonical()
    }
}

#[pyfunction]
pub fn check_rank(rank: i64, world_size: i64) -> PyResult<u32> {
    let size = ranks::checked_world_size(world_size);
    size.and_then(|size| ranks::checked_rank(rank, size))
        .map_err(layout_error)
}

#[pyfunction]
pub fn rank_phrase(ascending: Vec<u32>) -> String {
    ranks::phrase(&ascending)
}
