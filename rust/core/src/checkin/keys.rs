//! The store keys of a check-in.

use super::Epoch;
use crate::Rank;
use crate::exchange::AddressSet;
use crate::name::digest;

/// The meeting place of one call.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Keys {
    name: String,
    world: Option<Epoch>,
}

/// The keys that the members of one epoch share.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Slot {
    Go,
    Commit,
    /// Counts arrivals and seals.
    Tickets,
    /// Counts members that have connected, and members that have left.
    Tally,
    Roster,
    /// Wakes the leader when every ticket is drawn.
    Full,
    /// Wakes the leader when every member has left.
    Gone,
    /// The terms of one member that disagrees with the leader.
    Dissent,
    /// Whom a slow leader is waiting for.
    Progress,
}

impl Keys {
    pub fn new(name: &str) -> Self {
        Self {
            name: name.into(),
            world: None,
        }
    }

    /// For a later call of the world that was made in `epoch`, apart from any other world's.
    pub fn in_world(epoch: Epoch, name: &str) -> Self {
        Self {
            name: format!("{epoch:016x}/{name}"),
            world: Some(epoch),
        }
    }

    /// Whether no earlier job can have met here.
    pub(super) fn is_one_worlds(&self) -> bool {
        self.world.is_some()
    }

    pub(super) fn world(&self) -> Option<Epoch> {
        self.world
    }

    /// Without the world's epoch.
    pub(super) fn call_name(&self) -> &str {
        let within = self.world.and(self.name.split_once('/'));
        within.map_or(&self.name, |(_, name)| name)
    }

    /// Why a member has left a call that nobody will make again.
    pub(super) fn abandoned(&self) -> String {
        format!("rankgroups/{}/abandoned", self.name)
    }

    pub(super) fn is_in(&self, world: Epoch) -> bool {
        self.world == Some(world)
    }

    pub(super) fn quick_epoch(&self) -> Epoch {
        digest(&self.name)
    }

    /// The store prefix, without a final slash, of everything that belongs to an epoch.
    pub fn prefix(epoch: Epoch) -> String {
        format!("rankgroups/{epoch:016x}")
    }

    /// Followed by a global rank, the key of that rank's addresses.
    pub fn address_prefix(epoch: Epoch, set: AddressSet) -> String {
        let name = match set {
            AddressSet::Now => "now",
            AddressSet::Later => "later",
        };
        format!("{}/{name}/", Self::prefix(epoch))
    }

    /// Where a rank says what it is waiting in, or gave up on.
    pub(super) fn status(rank: Rank) -> String {
        format!("rankgroups/status/{rank}")
    }

    /// Where slow calls are listed.
    pub(super) fn waiters() -> String {
        "rankgroups/waiters".into()
    }

    /// Where the ranks of the latest world are.
    pub(super) fn hosts() -> String {
        "rankgroups/hosts".into()
    }

    pub(super) fn addresses(epoch: Epoch, set: AddressSet, rank: Rank) -> String {
        format!("{}{rank}", Self::address_prefix(epoch, set))
    }

    /// Where survivors tell a new process of its groups.
    pub(super) fn handover(epoch: Epoch, rank: Rank) -> String {
        format!("{}/handover/{rank}", Self::prefix(epoch))
    }

    /// Where the ranks that have brought a group to the call list themselves.
    pub(super) fn holders(epoch: Epoch, group: &str) -> String {
        format!("{}/holders/{group}", Self::prefix(epoch))
    }

    pub(super) fn head(&self) -> String {
        format!("rankgroups/{}/head", self.name)
    }

    /// Appears when the head has moved on from `epoch`. Without one, when there first is a head.
    pub(super) fn opened(&self, epoch: Option<Epoch>) -> String {
        match epoch {
            Some(epoch) => format!("{}/opened", Self::prefix(epoch)),
            None => format!("rankgroups/{}/opened", self.name),
        }
    }

    pub(super) fn slot(epoch: Epoch, slot: Slot) -> String {
        format!("{}/{slot:?}", Self::prefix(epoch))
    }

    /// The keys of a quick check-in, up to *go* or through a commit.
    pub(super) fn quick(&self, committed: bool) -> impl Iterator<Item = String> {
        use Slot::{Commit, Go, Gone, Roster, Tally, Tickets};
        let epoch = self.quick_epoch();
        let slots = [Roster, Go, Tickets, Commit, Tally, Gone].into_iter();
        let slots = slots.take(if committed { 6 } else { 3 });
        slots.map(move |slot| Self::slot(epoch, slot))
    }

    /// An epoch's shared keys, in batches that different members may delete at the same time.
    ///
    /// The first batch is ordered for stragglers: one that finds a decision gone can tell from
    /// the roster, and one that draws a ticket from a fresh counter does not find an old *go*.
    pub(super) fn sweep(epoch: Epoch) -> impl Iterator<Item = Vec<String>> {
        let batches: [&[Slot]; 6] = [
            &[Slot::Roster, Slot::Go, Slot::Commit, Slot::Tickets],
            &[Slot::Tally],
            &[Slot::Full],
            &[Slot::Gone],
            &[Slot::Dissent],
            &[Slot::Progress],
        ];
        let keys = move |batch: &[Slot]| batch.iter().map(|&s| Self::slot(epoch, s)).collect();
        batches.into_iter().map(keys)
    }
}
