//! A suspended world meets again where it was first made, so that a new process can join it there.

use serde::{Deserialize, Serialize};

use super::roster::Roster;
use crate::{Rank, ranks};

/// What a member says that had this world before.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resumes {
    /// Whether it has groups to build besides those of this call.
    pub has_more: bool,
}

/// What all members learn with *go*, if any of them resumes.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resumption {
    /// Those that do not, as the first and last of each run.
    new: Vec<(Rank, Rank)>,
    /// Whether any member has more to build.
    pub has_more: bool,
}

impl Resumption {
    pub(super) fn of(roster: &Roster) -> Option<Self> {
        let records = || roster.records.iter();
        let has_more = records().filter_map(|r| Some(r.resumes?.has_more)).max()?;
        let new = records().filter(|record| record.resumes.is_none());
        let new = ranks::runs(&Vec::from_iter(new.map(|record| record.rank)));
        Some(Self { new, has_more })
    }

    pub fn new_ranks(&self) -> Vec<Rank> {
        ranks::in_runs(&self.new).collect()
    }
}
