//! Tells whether some of the interpreter's dicts, lists and variables are still as they were.
#![allow(unsafe_code)]

use std::ptr::null_mut;

use pyo3::ffi::{self, Py_ssize_t, PyObject};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PySet};

/// Changes with any variable of torch's, NCCL's, gloo's or ours.
fn variables() -> Vec<u8> {
    rankgroups_driver::sys::variables_of(&[b"TORCH", b"NCCL_", b"GLOO_", b"RANKGROUPS_"])
}

/// An entry is found again by its position, which takes a third of the time of hashing its key.
struct Entry {
    position: Py_ssize_t,
    key: Py<PyAny>,
    value: Py<PyAny>,
}

#[pyclass(frozen, module = "rankgroups._core")]
pub struct Snapshot {
    variables: Vec<u8>,
    /// Each with its length.
    dicts: Vec<(Py<PyDict>, usize, Vec<Entry>)>,
    /// The keys that matter and that their dicts lacked.
    absent: Vec<(Py<PyDict>, Py<PyAny>)>,
    lists: Vec<(Py<PyList>, Vec<Py<PyAny>>)>,
}

#[pymethods]
impl Snapshot {
    /// Each dict comes with the keys that matter.
    #[new]
    fn new(dicts: Vec<(Bound<PyDict>, Bound<PySet>)>, lists: Vec<Bound<PyList>>) -> PyResult<Self> {
        let mut absent = Vec::new();
        for (dict, keys) in &dicts {
            for key in keys {
                if !dict.contains(&key)? {
                    absent.push((dict.clone().unbind(), key.unbind()));
                }
            }
        }
        let dicts = dicts.into_iter().map(|(dict, keys)| {
            let (length, entries) = (dict.len(), entries_of(&dict, &keys)?);
            Ok((dict.unbind(), length, entries))
        });
        let lists = lists.into_iter().map(|list| {
            let items = list.iter().map(Bound::unbind).collect();
            (list.unbind(), items)
        });
        Ok(Self {
            variables: variables(),
            dicts: dicts.collect::<PyResult<_>>()?,
            absent,
            lists: lists.collect(),
        })
    }

    /// It compares objects by identity. A dict that has only been rearranged counts as changed.
    fn is_current(&self, py: Python) -> bool {
        let holds = |dict, entry: &Entry| {
            next_entry(dict, &mut entry.position.clone())
                == Some((entry.key.as_ptr(), entry.value.as_ptr()))
        };
        let has_same_dicts = self.dicts.iter().all(|(dict, length, entries)| {
            let dict = dict.bind(py);
            dict.len() == *length && entries.iter().all(|entry| holds(dict, entry))
        });
        let has_same_lists = self.lists.iter().all(|(list, items)| {
            // SAFETY: it is a list, and the index is below its length.
            let item_at = |index| unsafe { ffi::PyList_GetItem(list.as_ptr(), index) };
            list.bind(py).len() == items.len()
                && (0..).zip(items).all(|(i, own)| item_at(i) == own.as_ptr())
        });
        let is_absent = |(dict, key): &(Py<PyDict>, Py<PyAny>)| {
            matches!(dict.bind(py).contains(key), Ok(false))
        };
        has_same_dicts
            && self.absent.iter().all(is_absent)
            && has_same_lists
            && variables() == self.variables
    }
}

/// It goes by the values, and so touches no other key of a large dict.
fn entries_of(dict: &Bound<PyDict>, keys: &Bound<PySet>) -> PyResult<Vec<Entry>> {
    let found = keys.iter().filter_map(|key| dict.get_item(key).transpose());
    let values: Vec<_> = found.collect::<PyResult<_>>()?;
    let (mut entries, mut position, mut next) = (Vec::new(), 0, 0);
    while let Some((key, value)) = next_entry(dict, &mut next) {
        if let Some(value) = values.iter().find(|own| own.as_ptr() == value) {
            entries.push(Entry {
                position,
                // SAFETY: the dict holds it.
                key: unsafe { Bound::from_borrowed_ptr(dict.py(), key) }.unbind(),
                value: value.clone().unbind(),
            });
        }
        position = next;
    }
    Ok(entries)
}

fn next_entry(
    dict: &Bound<PyDict>,
    position: &mut Py_ssize_t,
) -> Option<(*mut PyObject, *mut PyObject)> {
    let (mut key, mut value) = (null_mut(), null_mut());
    // SAFETY: it checks the position against the dict as that is now.
    let found = unsafe { ffi::PyDict_Next(dict.as_ptr(), position, &raw mut key, &raw mut value) };
    (found != 0).then_some((key, value))
}
