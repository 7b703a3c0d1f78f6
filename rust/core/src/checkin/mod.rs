//! The check-in protocol, as a state machine without I/O.
//!
//! The members of one call meet in a key-value store, led by their lowest rank:
//!
//! 1. The leader publishes a random *epoch* as the *head*. Every other key lies under the epoch.
//! 2. Each member signs the *roll*, publishes its addresses, and draws a *ticket* from a counter.
//!    The last ticket wakes the leader.
//! 3. The leader reads the roll, and decides *go* if it holds each rank once, on equal terms.
//! 4. Members read their peers' addresses and connect. The last to finish decides *commit*.
//!
//! Each decision is written once. Any member may write a failure instead, and first *seals* the
//! counter, so that a ticket alone tells a newcomer whether the epoch ended before it came. Only
//! a live leader writes *go*, so an epoch left by a crash can never succeed.
//!
//! A later call first tries a shorter form of steps 1 to 3, which `quick` describes.
//!
//! The driver feeds [`Machine::resume`] the time and the [`Reply`] to the last [`Request`].

mod connect;
mod counters;
mod diagnosis;
mod follower;
mod hosts;
mod keys;
mod leader;
mod leases;
mod liveness;
mod machine;
mod member;
mod pace;
mod quick;
mod request;
mod roll;
mod servers;
pub mod simulation;
mod store;
mod survey;
mod telling;
mod terms;
mod wire;

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::exchange::Shelf;
use crate::{Entry, Layout, Members, Rank, ranks};

pub use hosts::Placement;
pub use keys::Keys;
pub use leases::Leases;
pub use machine::{Machine, Time};
pub use quick::Signers;
pub use request::{Reply, Request, WrongReply};
pub use servers::{RANKS_PER_STORE, Relay, Server, serves, store_for};
pub use survey::{Sighting, State, survey};
pub use terms::{Origin, RoutedCall, Terms};

pub type Epoch = u64;

/// Who a process is, for diagnoses, and where it listens.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub host: String,
    pub pid: u32,
    /// Where gloo listens; empty if torch chooses.
    pub address: String,
    pub route: Route,
    pub beacon: Option<Beacon>,
    /// The ranks that its launcher started on its host, as the first and last of each run.
    pub neighbours: Vec<(Rank, Rank)>,
}

/// The member that made the call last.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slowest {
    pub rank: Rank,
    pub host: String,
    /// After half of the members, by their wall clocks.
    pub behind: Duration,
}

/// A port that a process listens on only to show that it exists.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Beacon {
    pub address: String,
    pub port: u16,
}

impl Beacon {
    fn is_loopback(&self) -> bool {
        self.address.starts_with("127.") || self.address == "::1"
    }
}

/// Something that blocks, while connecting, until all of its members have entered it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Step {
    /// The same on all of those members, and unlike any other step's.
    pub name: String,
    /// As in `the NCCL init`.
    pub what: String,
    /// The label and the members of the group that it is for.
    pub group: Option<(Option<String>, Members)>,
}

impl Step {
    fn title(&self) -> String {
        match &self.group {
            None => self.what.clone(),
            Some((_, Members::World(_))) => format!("{} of the world", self.what),
            Some((label, Members::Listed(ranks))) => {
                format!(
                    "{} of group {}",
                    self.what,
                    Entry::title(label.as_deref(), ranks)
                )
            }
        }
    }
}

/// How a process reaches the store.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Route {
    /// There is no route, or it did not choose gloo's address.
    #[default]
    Fixed,
    /// Over loopback, so gloo listens where other hosts cannot reach it.
    Loopback,
    /// At this address of the store's host.
    Network(String),
}

/// How a later call tries the quick check-in.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Quick {
    /// Without a commit, a member has finished once it has connected, as under torch.
    pub commits: bool,
    pub on_further_store: bool,
}

/// One member's part in one call.
#[derive(Debug, Clone, Default)]
pub struct Config {
    /// Where the members meet.
    pub keys: Keys,
    /// Only for keys within a world.
    pub quick: Option<Quick>,
    /// From the quick check-in that came before this full one.
    pub signers: Signers,
    pub members: Members,
    pub rank: Rank,
    /// What is being built, as in `waiting in {subject}`.
    pub subject: String,
    pub terms: Arc<Terms>,
    pub origin: Origin,
    /// Lets a diagnosis say which groups need a missing rank.
    pub layout: Option<Arc<Layout>>,
    pub identity: Identity,
    /// The store's address, for messages.
    pub store: String,
    /// A fresh random number: the epoch, if this member leads.
    pub nonce: Epoch,
    /// An epoch that this process has already been through.
    pub avoid: Option<Epoch>,
    /// The wall-clock time at which the call began. No deadline goes by it.
    pub started: Duration,
    /// How long the call may run, on the clock that `resume` is given.
    pub timeout: Duration,
    /// If set, members have this long from *go* to connect, even if `timeout` ends before that.
    pub init_timeout: Option<Duration>,
    /// Whether later jobs meet at the same keys. If so the next one sweeps this epoch away;
    /// otherwise the leader does, once every member has left.
    pub recurring: bool,
    /// Whether the store may die with this process, which must then leave last.
    pub hosts_store: bool,
    /// Opaque values that delimit themselves: a reader must ignore what follows the first.
    pub addresses: Vec<(Shelf, Vec<u8>)>,
    pub wanted: Vec<(Shelf, Rank)>,
    /// Whether the addresses may travel in the roll and in *go*: the call is small, and nobody
    /// reads one after it.
    pub carries: bool,
    /// Where this member serves a further store.
    pub serves: Option<Beacon>,
    pub leases: Leases,
    /// In the order in which the driver takes them.
    pub steps: Vec<Step>,
    /// For a call that was routed from torch's: followed by a group rank, the key that a member
    /// writes if it makes the call without routing. It is empty if there is no such key.
    pub unrouted_key: Option<String>,
}

/// Every member reads all carried addresses, and a store takes no value above 8 MB.
const MOST_CARRIED_BYTES: usize = 8 << 10;

impl Config {
    /// The addresses that go on the roll.
    fn carried(&self) -> &[(Shelf, Vec<u8>)] {
        let bytes: usize = self.addresses.iter().map(|(_, value)| value.len()).sum();
        match self.carries && bytes <= MOST_CARRIED_BYTES {
            true => &self.addresses,
            false => &[],
        }
    }

    /// Those that go under keys of their own.
    fn shelved(&self) -> &[(Shelf, Vec<u8>)] {
        &self.addresses[self.carried().len()..]
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum FailureKind {
    Mismatch,
    /// The ranks at fault, as first and last of each run.
    Timeout(Vec<(Rank, Rank)>),
    PeerFailed,
    /// A newer attempt took over the keys; what this one decided may no longer be known.
    Replaced,
    /// Some members listen on loopback, or on IPv4, where others cannot reach them. All should
    /// check in again, the former taking this address, at which the latter reach the store.
    /// Without one, torch is to choose.
    Rebind(Option<String>),
    /// The quick check-in was slow or amiss. The full one comes next, on the job's own store.
    NotQuick,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    pub kind: FailureKind,
    pub message: String,
    /// Those of the ranks at fault, where known.
    pub hosts: Placement,
}

impl Failure {
    fn new(kind: FailureKind, message: String) -> Self {
        let hosts = Vec::new();
        Self {
            kind,
            message,
            hosts,
        }
    }

    pub fn missing_ranks(&self) -> Vec<Rank> {
        match &self.kind {
            FailureKind::Timeout(runs) => ranks::in_runs(runs).collect(),
            _ => Vec::new(),
        }
    }
}

/// A commit, or why there is none.
pub type Outcome = Result<(), Failure>;
