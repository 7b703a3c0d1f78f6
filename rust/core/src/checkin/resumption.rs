//! What members compare when they suspend or resume groups, and what they hand to a new process.
//!
//! Each member has other groups, so their lists cannot be compared. Instead every member of a group
//! adds a hash of it to a checksum, and the group's first member takes all of those away again. The
//! checksums of all members then add up to 0 if they agree.
//!
//! If they disagree, or a process is new, the call builds nothing. Its members exchange what they
//! know and commit, and may then make the call again.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::Epoch;
use super::keys::Keys;
use super::member::Member;
use super::roster::Roster;
use super::wire::{self, Record};
use crate::name::{Counter, digest};
use crate::{Occurrences, Rank, group_name, ranks};

/// Members of a larger group do not all look up who has left it out, which would be quadratic.
const READ_BY_ALL: usize = 256;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct HeldGroup {
    pub name: String,
    pub ranks: Vec<Rank>,
    /// What the call is to bring it back to. `None` if the call does not take it.
    pub state: Option<String>,
    /// What a new process needs to know of it.
    pub recipe: String,
}

/// What a world's ranks keep from one resume to the next.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct History {
    /// The epoch in which the world was first made.
    pub world: Epoch,
    /// The last round that this member took part in. Each call that commits is one.
    pub round: u64,
    /// A process that has missed this round has been replaced.
    pub least_round: u64,
    /// The new ranks of a recovery that is not yet over, as the first and last of each run.
    pub replaced: Vec<(Rank, Rank)>,
    /// Whether ranks may have stopped at different points of the program.
    pub was_aborted: bool,
    /// Of calls so far. The members learn the highest of each.
    pub counts: Vec<u64>,
}

/// What a member brings to a call for groups that exist. A new process has none.
#[derive(Debug, Clone, Default)]
pub struct Holdings {
    pub groups: Vec<HeldGroup>,
    pub history: History,
    pub occurrences: Occurrences,
}

/// What the roster shows of a member's holdings.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Survivor {
    history: History,
    floor: u64,
    highest_occurrence: u64,
    /// Of the groups that the call takes, of their states, and of the counters of names.
    checksums: [u64; 3],
}

/// What all members learn with *go*, if any of them has holdings.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resumption {
    pub history: History,
    /// The ranks without holdings, as the first and last of each run.
    pub new: Vec<(Rank, Rank)>,
    /// What every rank set's counters are to rise to.
    pub floor: u64,
    pub groups_agree: bool,
    pub states_agree: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Handed {
    Group(HeldGroup),
    Counter(Counter),
}

fn checksum<'a>(rank: Rank, items: impl Iterator<Item = (String, &'a Vec<Rank>)>) -> u64 {
    items.fold(0, |sum, (text, ranks)| {
        let taken_away = if ranks[0] == rank { ranks.len() } else { 0 };
        let share = digest(&text).wrapping_mul(1u64.wrapping_sub(taken_away as u64));
        sum.wrapping_add(share)
    })
}

impl Holdings {
    fn taken(&self) -> impl Iterator<Item = &HeldGroup> {
        self.groups.iter().filter(|group| group.state.is_some())
    }

    pub(super) fn on_roster(&self, rank: Rank) -> Survivor {
        let names = self.taken().map(|g| (g.name.clone(), &g.ranks));
        let states = (self.taken()).map(|g| (format!("{} {:?}", g.name, g.state), &g.ranks));
        let counters = self.occurrences.counters().map(|own| {
            let next_name = group_name(&own.ranks, own.groups);
            (format!("{next_name} {}", own.splits), &own.ranks)
        });
        Survivor {
            history: self.history.clone(),
            floor: self.occurrences.floor(),
            highest_occurrence: self.occurrences.highest(),
            checksums: [
                checksum(rank, names),
                checksum(rank, states),
                checksum(rank, counters),
            ],
        }
    }

    /// By new rank. Of the survivors that know of a group or a counter, the lowest hands it over.
    fn for_new(&self, rank: Rank, new: &BTreeSet<Rank>) -> BTreeMap<Rank, Vec<u8>> {
        let groups = (self.groups.iter()).map(|own| (&own.ranks, Handed::Group(own.clone())));
        let counters = self.occurrences.counters();
        let counters = counters.map(|own| (&own.ranks, Handed::Counter(own.clone())));
        let mut values: BTreeMap<Rank, Vec<u8>> = BTreeMap::new();
        for (ranks, item) in groups.chain(counters) {
            let (readers, survivors): (Vec<Rank>, _) = ranks.iter().partition(|r| new.contains(r));
            if survivors.iter().min() == Some(&rank) {
                for reader in readers {
                    let value = values.entry(reader).or_default();
                    value.extend(wire::encode(&item));
                }
            }
        }
        values
    }
}

impl Resumption {
    pub(super) fn of(roster: &Roster) -> Option<Self> {
        let survivors = Vec::from_iter(roster.records.iter().filter_map(|r| r.survivor.as_ref()));
        let first = &survivors.first()?.history;
        let highest = |value: &dyn Fn(&Survivor) -> u64| {
            (survivors.iter().map(|own| value(own)).max()).unwrap_or_default()
        };
        let new = roster.records.iter().filter(|r| r.survivor.is_none());
        let new = Vec::from_iter(new.map(|record| record.rank));
        let [groups_agree, states_agree, names_agree] = std::array::from_fn(|index| {
            let parts = survivors.iter().map(|own| own.checksums[index]);
            !new.is_empty() || parts.fold(0, u64::wrapping_add) == 0
        });
        let lists = BTreeSet::from_iter(survivors.iter().map(|own| &own.history.replaced));
        let earlier = lists.into_iter().flat_map(|runs| ranks::in_runs(runs));
        let replaced = Vec::from_iter(BTreeSet::from_iter(earlier.chain(new.iter().copied())));
        let last_round = highest(&|own| own.history.round);
        let was_aborted = !new.is_empty() || survivors.iter().any(|own| own.history.was_aborted);
        let count = |index: usize| {
            highest(&|own| own.history.counts.get(index).copied().unwrap_or_default())
        };
        Some(Self {
            history: History {
                world: first.world,
                round: last_round + 1,
                // Only now is it known that the round with the new processes reached everyone.
                least_round: match new.is_empty() && !replaced.is_empty() {
                    true => last_round,
                    false => highest(&|own| own.history.least_round),
                },
                replaced: ranks::runs(&replaced),
                was_aborted,
                counts: (0..first.counts.len()).map(count).collect(),
            },
            new: ranks::runs(&new),
            floor: match was_aborted && !names_agree {
                true => highest(&|own| own.highest_occurrence),
                false => highest(&|own| own.floor),
            },
            groups_agree,
            states_agree,
        })
    }

    /// A process that has missed a recovery, in which another therefore had its rank.
    pub(super) fn outsider(roster: &Roster) -> Option<&Record> {
        let survivors =
            || (roster.records.iter()).filter_map(|r| Some((r, &r.survivor.as_ref()?.history)));
        let least = survivors().map(|(_, own)| own.least_round).max()?;
        Some(survivors().find(|(_, own)| own.round < least)?.0)
    }

    pub fn builds(&self) -> bool {
        self.new.is_empty() && self.groups_agree && self.states_agree
    }

    /// Writes what peers are to read after the commit. It takes the place of connecting.
    pub(super) async fn tell(&self, member: &Member<'_>, epoch: Epoch) {
        let (rank, store) = (member.request.rank, member.store);
        let Some(holdings) = &member.request.holdings else {
            return;
        };
        let new = BTreeSet::from_iter(ranks::in_runs(&self.new));
        for (reader, value) in holdings.for_new(rank, &new) {
            (store.append_bytes(Keys::handover(epoch, reader), value)).await;
        }
        for group in holdings.taken().filter(|_| !self.groups_agree) {
            store.append(Keys::holders(epoch, &group.name), &rank).await;
        }
    }

    /// Puts in the verdict what the peers have told this member.
    pub(super) async fn hear(
        &self,
        member: &Member<'_>,
        epoch: Epoch,
    ) -> Result<(), super::Failure> {
        let (attempt, store) = (member.attempt, member.store);
        let Some(holdings) = &member.request.holdings else {
            let key = Keys::handover(epoch, member.request.rank);
            let handed = store.peek_all(key.clone()).await?;
            attempt.io.mailbox().verdict.handed = handed;
            store.delete(key).await;
            return Ok(());
        };
        let reads_all = member.request.leads() || attempt.watches_leader();
        for group in holdings.taken().filter(|_| !self.groups_agree) {
            if reads_all || group.ranks.len() <= READ_BY_ALL {
                let holders = store.peek_all(Keys::holders(epoch, &group.name)).await?;
                let mut others = BTreeSet::from_iter(group.ranks.iter().copied());
                holders.iter().for_each(|rank| _ = others.remove(rank));
                let entry = (group.name.clone(), Vec::from_iter(others));
                let left_out = &mut attempt.io.mailbox().verdict.left_out;
                left_out.extend(Some(entry).filter(|(_, ranks)| !ranks.is_empty()));
            }
        }
        Ok(())
    }
}
