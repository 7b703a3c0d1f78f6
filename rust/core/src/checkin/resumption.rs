//! A suspended world meets again where it was first made, so that a new process can join it there.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::roster::Roster;
use super::wire::Record;
use crate::{Rank, ranks};

/// What a member says that had this world before.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resumes {
    /// Whether it has groups to build besides those of this call.
    pub has_more: bool,
    /// The last round that it took part in. Each such call that commits is one.
    pub round: u64,
    /// The last round with new processes that it knows all members to have taken part in.
    pub least_round: u64,
    /// Ranks that were new in recoveries that then failed, as the first and last of each run.
    pub untold: Vec<(Rank, Rank)>,
}

/// What all members learn with *go*, if any of them resumes.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resumption {
    /// Those that do not, as the first and last of each run.
    new: Vec<(Rank, Rank)>,
    untold: Vec<(Rank, Rank)>,
    /// Whether any member has more to build.
    pub has_more: bool,
    pub round: u64,
}

impl Resumption {
    pub(super) fn of(roster: &Roster) -> Option<Self> {
        let survivors = || roster.records.iter().filter_map(|r| r.resumes.as_ref());
        let new = roster.records.iter().filter(|r| r.resumes.is_none());
        let lists = BTreeSet::from_iter(survivors().map(|own| &own.untold));
        let untold = BTreeSet::from_iter(lists.into_iter().flat_map(|runs| ranks::in_runs(runs)));
        Some(Self {
            has_more: survivors().map(|own| own.has_more).max()?,
            round: survivors().map(|own| own.round).max()? + 1,
            new: ranks::runs(&Vec::from_iter(new.map(|record| record.rank))),
            untold: ranks::runs(&Vec::from_iter(untold)),
        })
    }

    /// A process that has missed a recovery, in which another therefore had its rank.
    pub(super) fn outsider(roster: &Roster) -> Option<&Record> {
        let survivors = || (roster.records.iter()).filter_map(|r| Some((r, r.resumes.as_ref()?)));
        let least = survivors().map(|(_, own)| own.least_round).max()?;
        Some(survivors().find(|(_, own)| own.round < least)?.0)
    }

    pub fn new_ranks(&self) -> Vec<Rank> {
        ranks::in_runs(&self.new).collect()
    }

    /// Those that some member's program has not been told of, from before this call.
    pub fn untold_ranks(&self) -> Vec<Rank> {
        ranks::in_runs(&self.untold).collect()
    }
}
