//! What one rank builds: its groups, their names, and the order in which to connect them.

use std::collections::HashMap;

use crate::name::SetId;
use crate::ranks::{self, Rank};
use crate::{Entry, Layout, Occurrences};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PlannedGroup {
    pub entry: Entry,
    pub occurrence: u64,
    /// How many groups of its ranks precede it, counting those that torch has split off.
    pub number: u64,
    pub(crate) set: SetId,
    pub name: String,
    /// The name of the gloo twin. Mixed and host-only groups are a single communicator.
    pub twin: Option<String>,
}

#[derive(Debug, Clone)]
pub struct Plan {
    /// In connection order.
    pub groups: Vec<PlannedGroup>,
}

impl Plan {
    /// The groups that hold `rank`, named after those that `before` counts.
    pub fn for_rank(layout: &Layout, rank: Rank, mixed: bool, before: &Occurrences) -> Self {
        Self::of(layout.groups_of(rank), mixed, before)
    }

    /// The groups of all ranks. Each rank's own plan is the part of this one that holds it.
    pub fn for_all(layout: &Layout, mixed: bool, before: &Occurrences) -> Self {
        Self::of(layout.groups(), mixed, before)
    }

    fn of(entries: Vec<Entry>, mixed: bool, before: &Occurrences) -> Self {
        let mut next = HashMap::new();
        let named = entries.into_iter().map(|entry| {
            let set = SetId::of(&entry.ranks);
            let (groups, splits) = before.used(set);
            let occurrence = next.get(&set).copied().unwrap_or(groups);
            let has_twin = !mixed && !entry.host_only;
            next.insert(set, occurrence + 1 + u64::from(has_twin));
            PlannedGroup {
                entry,
                occurrence,
                number: occurrence + splits,
                set,
                name: set.name(occurrence),
                twin: has_twin.then(|| set.name(occurrence + 1)),
            }
        });
        let mut groups: Vec<PlannedGroup> = named.collect();
        groups.sort_by_cached_key(connection_order);
        Self { groups }
    }
}

/// One total order for all ranks, so blocking constructors cannot wait in a cycle. The gap
/// between the two lowest ranks comes first: it makes a mesh take one round per axis.
fn connection_order(group: &PlannedGroup) -> (u32, Vec<Rank>, u64) {
    let ascending = ranks::sorted(&group.entry.ranks);
    let gap = ascending.get(1).map_or(0, |second| second - ascending[0]);
    (gap, ascending, group.occurrence)
}
