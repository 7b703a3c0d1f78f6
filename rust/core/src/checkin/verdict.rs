//! How a call ends.

use serde::{Deserialize, Serialize};

use super::{Epoch, Handed, Placement, Resumption, Slowest};
use crate::{Rank, ranks};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum FailureKind {
    Mismatch,
    /// The ranks at fault, as first and last of each run.
    Timeout(Vec<(Rank, Rank)>),
    PeerFailed,
    /// A newer attempt took over the keys; what this one decided may no longer be known.
    Replaced,

    // These end an attempt, and never a call.
    /// Some members listen on loopback, or on IPv4, where others cannot reach them. All should
    /// check in again, the former taking this address, at which the latter reach the store.
    /// Without one, torch is to choose.
    Rebind(Option<String>),
    /// The quick check-in was slow or amiss. The full one comes next, on the job's own store.
    NotQuick,

    // These are one member's own.
    /// The job's store did not open by the deadline.
    NoStore {
        rank_0_serves: bool,
    },
    StoreLost,
    CannotServe,
    /// Something is amiss in this process.
    Local,
    /// The driver holds an error that is to reach the caller as it is.
    Raised,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    pub kind: FailureKind,
    pub message: String,
    /// Those of the ranks at fault, where known.
    pub hosts: Placement,
}

impl Failure {
    pub fn new(kind: FailureKind, message: String) -> Self {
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
            FailureKind::NoStore {
                rank_0_serves: true,
            } => vec![0],
            _ => Vec::new(),
        }
    }
}

/// A commit, or why there is none.
pub type Outcome = Result<(), Failure>;

#[derive(Debug, Clone, Default)]
pub struct Verdict {
    /// `None` if the machine was not run to its end, and has not committed.
    pub outcome: Option<Outcome>,
    /// The last epoch that this member joined.
    pub epoch: Option<Epoch>,
    pub slowest: Option<Slowest>,
    pub resumption: Option<Resumption>,
    /// In a new process: its groups and counters, as the survivors have them.
    pub handed: Vec<Handed>,
    /// By name, this member's groups that other members have not brought to the call, and who.
    pub left_out: Vec<(String, Vec<Rank>)>,
    /// Whether this member is one of the few that should print a failure in full.
    pub speaks: bool,
    /// Whether gloo or NCCL has been given peers, and so may be holding on to a thread.
    pub began_to_connect: bool,
    /// The request's, and those lost since.
    pub lost_servers: Vec<usize>,
}
