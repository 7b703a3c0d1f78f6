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
//! The driver feeds [`Machine::resume`] the time and the [`Reply`] to the last [`Request`].

mod connect;
mod diagnosis;
mod follower;
mod keys;
mod leader;
mod leases;
mod machine;
mod member;
mod roll;
pub mod simulation;
mod terms;
mod wire;

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::exchange::Shelf;
use crate::{Layout, Members, Rank};

pub use keys::Keys;
pub use leases::Leases;
pub use machine::{Machine, Reply, Request};
pub use terms::Terms;

pub type Epoch = u64;

/// Who a process is, for diagnoses, and where it listens.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub host: String,
    pub pid: u32,
    /// Where gloo listens; empty if torch chooses.
    pub address: String,
    pub route: Route,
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

/// One member's part in one call.
#[derive(Debug, Clone)]
pub struct Config {
    /// Where the members meet.
    pub keys: Keys,
    pub members: Members,
    pub rank: Rank,
    /// What is being built, as in `waiting in {subject}`.
    pub subject: String,
    pub terms: Arc<Terms>,
    /// Lets a diagnosis say which groups need a missing rank.
    pub layout: Option<Arc<Layout>>,
    pub identity: Identity,
    /// The store's address, for messages.
    pub store: String,
    /// A fresh random number: the epoch, if this member leads.
    pub nonce: Epoch,
    /// An epoch that this process has already been through.
    pub avoid: Option<Epoch>,
    /// The wall-clock time at which the call began. It only tells old diagnostic notes from new.
    pub started: Duration,
    /// The deadline, on the clock that `resume` is given.
    pub deadline: Duration,
    /// Whether later jobs meet at the same keys. If so the next one sweeps this epoch away;
    /// otherwise the leader does, once every member has left.
    pub recurring: bool,
    /// Whether the store may die with this process, which must then leave last.
    pub hosts_store: bool,
    /// Opaque values that delimit themselves: a reader must ignore what follows the first.
    pub addresses: Vec<(Shelf, Vec<u8>)>,
    pub wanted: Vec<(Shelf, Rank)>,
    pub leases: Leases,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum FailureKind {
    Mismatch,
    /// The ranks at fault, as first and last of each run.
    Timeout(Vec<(Rank, Rank)>),
    PeerFailed,
    /// A newer attempt took over the keys; what this one decided may no longer be known.
    Replaced,
    /// Some members listen on loopback although others are remote. All should check in again,
    /// the former listening at this address, which is how the latter reach their host.
    Rebind(String),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    pub kind: FailureKind,
    pub message: String,
}

impl Failure {
    pub fn missing_ranks(&self) -> Vec<Rank> {
        match &self.kind {
            FailureKind::Timeout(runs) => runs.iter().flat_map(|&(a, b)| a..=b).collect(),
            _ => Vec::new(),
        }
    }
}

/// A commit, or why there is none.
pub type Outcome = Result<(), Failure>;
