//! One try at a call: what stays the same throughout it.

use std::time::Duration;

use super::action::{Action, Reply};
use super::machine::Io;
use super::quick::Signers;
use super::{Epoch, Identity, Port, Request};
use crate::exchange::AddressSet;

/// Every member reads all carried addresses, and a store takes no value above 8 MB.
const MOST_CARRIED_BYTES: usize = 8 << 10;
/// In larger groups only one member at a time reads the roster: all of them would be quadratic.
const CHEAP_ROSTER: u32 = 256;
/// How many followers watch the leader.
const WATCHERS: u32 = 8;

pub(super) struct Attempt<'a> {
    pub request: &'a Request,
    pub io: &'a Io,
    pub is_quick: bool,
    pub is_on_further_store: bool,
    /// From the quick check-in that came before this full one.
    pub signers: Signers,
    pub identity: Identity,
    /// Opaque values that delimit themselves: a reader must ignore what follows the first.
    pub addresses: Vec<(AddressSet, Vec<u8>)>,
    /// Where this member serves a further store.
    pub serves: Option<Port>,
    pub store_name: String,
    /// The epoch, if this member leads.
    pub nonce: Epoch,
    /// An epoch that this process has already been through.
    pub avoid: Option<Epoch>,
    /// By the wall clock, when the time that `timeout` bounds began.
    pub started: Duration,
    pub timeout: Duration,
}

impl Attempt<'_> {
    /// The addresses that go on the roster.
    pub fn carried(&self) -> &[(AddressSet, Vec<u8>)] {
        let bytes: usize = self.addresses.iter().map(|(_, value)| value.len()).sum();
        match self.request.carries && bytes <= MOST_CARRIED_BYTES {
            true => &self.addresses,
            false => &[],
        }
    }

    /// Those that go under keys of their own.
    pub fn keyed(&self) -> &[(AddressSet, Vec<u8>)] {
        &self.addresses[self.carried().len()..]
    }

    pub fn watches_leader(&self) -> bool {
        let Request { members, rank, .. } = self.request;
        let stride = members.size().div_ceil(WATCHERS);
        let index = members.index_of(*rank).unwrap_or(0);
        !self.request.leads() && (index + 1) % stride == 0
    }

    pub fn roster_is_cheap(&self) -> bool {
        self.request.members.size() <= CHEAP_ROSTER
    }

    pub fn now(&self) -> Duration {
        self.io.now()
    }

    pub fn was_suspended(&self) -> bool {
        !self.io.mailbox().time.suspended.is_zero()
    }

    pub fn deadline(&self) -> Duration {
        self.io.mailbox().deadline
    }

    pub fn set_deadline(&self, until: Duration) {
        self.io.mailbox().deadline = until;
    }

    pub fn abort_reason(&self) -> Option<String> {
        self.io.mailbox().abort.clone()
    }

    /// Brings `until` forward once the call is interrupted. A wait that outlasted the call would
    /// block the job's connection to the store for good.
    pub fn unless_interrupted(&self, until: Duration) -> Duration {
        let is_interrupted = self.io.mailbox().is_interrupted;
        match is_interrupted {
            true => until.min(self.now() + self.request.timing.after_interrupt / 3),
            false => until,
        }
    }

    pub fn must_stop(&self) -> bool {
        self.abort_reason().is_some() || self.now() >= self.deadline()
    }

    pub async fn ask(&self, action: Action) -> Reply {
        self.io.ask(action).await
    }
}
