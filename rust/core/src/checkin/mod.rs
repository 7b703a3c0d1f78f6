//! The check-in protocol, as a state machine without I/O.
//!
//! The members of one call meet in a key-value store, led by their lowest rank:
//!
//! 1. The leader publishes a random *epoch* as the *head*. Every other key lies under the epoch.
//! 2. Each member signs the *roster*, publishes its addresses, and draws a *ticket* from a counter.
//!    The last ticket wakes the leader.
//! 3. The leader reads the roster, and decides *go* if it holds each rank once, on equal terms.
//! 4. Members read their peers' addresses and connect. The last to finish decides *commit*.
//!
//! Each decision is written once. Any member may write a failure instead, and first *seals* the
//! counter, so that a ticket alone tells a newcomer whether the epoch ended before it came. Only
//! a live leader writes *go*, so an epoch left by a crash can never succeed.
//!
//! A later call first tries a shorter form of steps 1 to 3, which `quick` describes.
//!
//! `call` decides which attempt follows which. In each, a `member` goes through the steps above as
//! the `leader` or as a `follower`, and then through `connect`.
//!
//! The driver feeds [`Machine::resume`] the time and the [`Reply`] to the last [`Action`].

mod action;
mod attempt;
mod call;
mod connect;
mod counters;
mod diagnosis;
mod follower;
mod hosts;
mod keys;
mod leader;
mod liveness;
mod machine;
mod member;
mod open;
mod pace;
mod quick;
mod reporter;
mod request;
mod resumption;
mod roster;
mod servers;
mod status;
mod store;
mod terms;
mod verdict;
mod waits;
pub(crate) mod wire;

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Entry, Members, Rank};

pub use action::{Action, HostProblem, Loss, Prepared, Refusal, Reply, WrongReply};
pub use hosts::{HostList, Placement};
pub use keys::Keys;
pub use machine::{Machine, Time};
pub use request::{Request, StoreHost};
pub use resumption::{Handed, HeldGroup, History, Holdings, Resumption};
pub use servers::{RANKS_PER_STORE, Relay, Server, serves, store_for};
pub use status::{CallStatus, State, read_status};
pub use terms::{Origin, RoutedCall, Terms};
pub use verdict::{Failure, FailureKind, Outcome, Verdict};

pub type Epoch = u64;

/// Who a process is, for diagnoses, and where it listens.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub host: String,
    pub pid: u32,
    /// Where gloo listens; empty if torch chooses.
    pub address: String,
    pub route: Route,
    /// It listens there only to show that it exists.
    pub liveness_port: Option<Port>,
    /// The ranks that its launcher started on its host, as the first and last of each run.
    pub neighbours: Vec<(Rank, Rank)>,
    /// Its host's entry in the launcher's list, which need not be the host's own name.
    pub listed_as: Option<String>,
    /// Whether gloo listens on loopback, whoever chose that.
    pub is_on_loopback: bool,
}

/// The member that made the call last.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slowest {
    pub rank: Rank,
    pub host: String,
    /// After half of the members, by their wall clocks.
    pub behind: Duration,
}

/// Where a process listens.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Port {
    pub address: String,
    pub port: u16,
}

impl Port {
    fn is_loopback(&self) -> bool {
        self.address.starts_with("127.") || self.address == "::1"
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.address.contains(':') {
            true => write!(f, "[{}]:{}", self.address, self.port),
            false => write!(f, "{}:{}", self.address, self.port),
        }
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
    /// Whether it passes NCCL's ids through the store.
    pub exchanges_ids: bool,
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
