//! What a rank brings to a suspend or a resume, and what it learns there.

use pyo3::prelude::*;
use rankgroups_core::checkin::{self, Epoch, Handed, HeldGroup};
use rankgroups_core::{Counter, Rank, ranks};

use crate::plan::Occurrences;

/// `rankgroups._calls.requests.History`.
type History = (Epoch, u64, u64, Vec<Rank>, bool, Vec<u64>);

/// `rankgroups._calls.requests.Holdings`.
#[derive(FromPyObject)]
pub struct Holdings<'py> {
    groups: Vec<(String, Vec<Rank>, Option<String>, String)>,
    history: History,
    occurrences: Option<PyRef<'py, Occurrences>>,
}

impl From<Holdings<'_>> for checkin::Holdings {
    fn from(given: Holdings) -> Self {
        let (world, round, least_round, replaced, was_aborted, counts) = given.history;
        let groups = given.groups.into_iter();
        Self {
            groups: Vec::from_iter(groups.map(|(name, ranks, state, recipe)| HeldGroup {
                name,
                ranks,
                state,
                recipe,
            })),
            history: checkin::History {
                world,
                round,
                least_round,
                replaced: ranks::runs(&replaced),
                was_aborted,
                counts,
            },
            occurrences: (given.occurrences.map(|own| own.0.clone())).unwrap_or_default(),
        }
    }
}

#[derive(Clone)]
#[pyclass(frozen, module = "rankgroups._core")]
pub struct Resumption {
    #[pyo3(get)]
    history: History,
    #[pyo3(get)]
    new_ranks: Vec<Rank>,
    #[pyo3(get)]
    groups_agree: bool,
    #[pyo3(get)]
    has_built: bool,
    #[pyo3(get)]
    left_out: Vec<(String, Vec<Rank>)>,
    #[pyo3(get)]
    handed: Vec<(String, Vec<Rank>, String)>,
    pub floor: u64,
    pub counters: Vec<Counter>,
}

impl Resumption {
    pub fn new(
        own: checkin::Resumption,
        items: Vec<Handed>,
        left_out: Vec<(String, Vec<Rank>)>,
    ) -> Self {
        let (mut handed, mut counters) = (Vec::new(), Vec::new());
        for item in items {
            match item {
                Handed::Group(group) => handed.push((group.name, group.ranks, group.recipe)),
                Handed::Counter(counter) => counters.push(counter),
            }
        }
        let (has_built, past) = (own.builds(), own.history);
        let replaced = ranks::in_runs(&past.replaced).collect();
        Self {
            history: (
                past.world,
                past.round,
                past.least_round,
                replaced,
                past.was_aborted,
                past.counts,
            ),
            new_ranks: ranks::in_runs(&own.new).collect(),
            groups_agree: own.groups_agree,
            has_built,
            left_out,
            handed,
            floor: own.floor,
            counters,
        }
    }
}
