//! What the machine asks of its driver, and the replies that it takes.

use std::time::Duration;

use super::{Epoch, Failure, Port, Relay, Route};
use crate::exchange::AddressSet;

/// What the driver must do next.
///
/// `Wait`, `Fetch` and `Connect` block. Once `until` has passed, or the machine was aborted, they
/// are answered with [`Reply::Late`] or [`Reply::Connecting`]. The operation is then still under
/// way, and the same action resumes waiting for it. The machine sees to it that a late `Wait` or
/// `Fetch` has returned before it starts another.
///
/// Any action may be answered with [`Reply::Lost`]. Whatever was under way is then abandoned.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Action {
    /// Turn to the further store of this index, or else to the job's own. If it is not open, try
    /// once to open it. The reply may be [`Reply::Refused`].
    Use {
        further: Option<usize>,
        until: Duration,
    },
    /// Drop the connection to the store that was last turned to.
    Close,
    /// Drop what an earlier attempt has prepared, and do all that needs no peer:
    /// [`Reply::Prepared`] or [`Reply::Failed`].
    Prepare {
        /// If not, the engine is left alone.
        builds: bool,
    },
    /// Take this address as the store's: [`Reply::Found`] if gloo then no longer listens on loopback.
    Rebind {
        address: Option<String>,
    },
    /// Whether a key exists: [`Reply::Found`].
    Exists {
        key: String,
    },
    /// Read a key that may be absent: [`Reply::Value`]. A `TCPStore` then wakes whoever waits for
    /// that key even though it is absent, so a key that is waited for needs `Exists` first.
    Peek {
        key: String,
    },
    Set {
        key: String,
        value: Vec<u8>,
    },
    Append {
        key: String,
        value: Vec<u8>,
    },
    /// Write a key unless it exists, and return what it then holds: [`Reply::Value`].
    SetOnce {
        key: String,
        value: Vec<u8>,
    },
    /// Add to a counter: [`Reply::Sum`].
    Add {
        key: String,
        amount: i64,
    },
    Delete {
        key: String,
    },
    /// Block until a key exists.
    Wait {
        key: String,
        until: Duration,
    },
    /// Read the peers' addresses, blocking until they exist. The driver keeps them for `Connect`.
    Fetch {
        keys: Vec<String>,
        until: Duration,
    },
    /// Build the communicators: [`Reply::Connected`] or [`Reply::Failed`].
    Connect {
        epoch: Epoch,
        /// The peers' addresses that came with *go*, in the first such action.
        addresses: Vec<Vec<u8>>,
        /// How to get the others, before building. It too is in the first action alone.
        relay: Relay,
        until: Duration,
    },
    /// Try to connect to each, briefly: [`Reply::Probed`].
    Probe {
        ports: Vec<Port>,
    },
    Sleep {
        until: Duration,
    },
    Log {
        message: String,
    },
}

/// What a process has set up for an attempt.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Prepared {
    /// Where gloo listens; empty if torch chooses.
    pub address: String,
    pub route: Route,
    pub is_on_loopback: bool,
    pub liveness_port: Option<Port>,
    pub addresses: Vec<(AddressSet, Vec<u8>)>,
    /// Where it serves a further store.
    pub serves: Option<Port>,
    pub host_problem: Option<HostProblem>,
}

/// How the host that rank 0 was given for the store may keep other ranks from reaching it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum HostProblem {
    /// It therefore serves on loopback alone.
    Loopback(String),
    /// It leads to an address that is not its host's.
    Elsewhere(String),
}

/// Why a store did not open.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Refusal {
    /// Its host's name has no address.
    Unresolved(String),
    Unreachable(String),
    /// Another rank may be about to make it, and a shared file system may show it late.
    NoFolder,
    /// No further try would mend it.
    Final(Failure),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Loss {
    /// There was no answer by [`Machine::store_is_lost_at`](super::Machine::store_is_lost_at).
    Silent,
    Failed(String),
    /// A store of the program's own has raised something that is no failure of a store.
    Raised,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Reply {
    Done,
    Late,
    Lost(Loss),
    Refused(Refusal),
    Prepared(Box<Prepared>),
    Connected {
        /// What the engine has written to the store that nobody needs once all have connected.
        spent_keys: Vec<String>,
    },
    /// Still at work, on the step of this index.
    Connecting(usize),
    /// In the step of this index.
    Failed {
        step: usize,
        reason: String,
    },
    Found(bool),
    Sum(i64),
    Value(Option<Vec<u8>>),
    /// Per liveness port, whether something listens there, if its host said.
    Probed(Vec<Option<bool>>),
}

/// An action without its arguments.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Use,
    Prepare,
    Rebind,
    Exists,
    Read,
    Add,
    Delete,
    Block,
    Connect,
    Probe,
    /// Those to which the store gives no answer.
    Unanswered,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("the check-in was given the reply {reply:?} to the action {asked:?}")]
pub struct WrongReply {
    pub asked: Option<Kind>,
    pub reply: Option<Reply>,
}

impl Action {
    pub(super) fn kind(&self) -> Kind {
        match self {
            Self::Use { .. } => Kind::Use,
            Self::Prepare { .. } => Kind::Prepare,
            Self::Rebind { .. } => Kind::Rebind,
            Self::Exists { .. } => Kind::Exists,
            Self::Peek { .. } | Self::SetOnce { .. } => Kind::Read,
            Self::Add { .. } => Kind::Add,
            Self::Delete { .. } => Kind::Delete,
            Self::Wait { .. } | Self::Fetch { .. } => Kind::Block,
            Self::Connect { .. } => Kind::Connect,
            Self::Probe { .. } => Kind::Probe,
            Self::Set { .. }
            | Self::Append { .. }
            | Self::Sleep { .. }
            | Self::Log { .. }
            | Self::Close => Kind::Unanswered,
        }
    }

    pub(super) fn until(&mut self) -> Option<&mut Duration> {
        match self {
            Self::Use { until, .. }
            | Self::Wait { until, .. }
            | Self::Fetch { until, .. }
            | Self::Connect { until, .. }
            | Self::Sleep { until } => Some(until),
            _ => None,
        }
    }
}

impl Kind {
    pub(super) fn takes(self, reply: &Reply) -> bool {
        matches!(
            (self, reply),
            (_, Reply::Lost(_))
                | (Self::Use, Reply::Done | Reply::Refused(_))
                | (Self::Prepare, Reply::Prepared(_) | Reply::Failed { .. })
                | (Self::Exists | Self::Rebind, Reply::Found(_))
                | (Self::Read, Reply::Value(_))
                | (Self::Add, Reply::Sum(_))
                | (Self::Delete | Self::Unanswered, Reply::Done)
                | (Self::Block, Reply::Done | Reply::Late)
                | (
                    Self::Connect,
                    Reply::Connected { .. } | Reply::Connecting(_) | Reply::Failed { .. }
                )
                | (Self::Probe, Reply::Probed(_))
        )
    }

    /// Whether the time that the reply takes is the store's distance.
    pub(super) fn is_round_trip(self) -> bool {
        matches!(self, Self::Exists | Self::Read | Self::Add | Self::Delete)
    }
}

/// The machine has checked each reply against its action before these see it.
impl Reply {
    pub(super) fn sum(self) -> i64 {
        let Self::Sum(sum) = self else {
            unreachable!("{self:?} is no sum")
        };
        sum
    }

    pub(super) fn value(self) -> Option<Vec<u8>> {
        let Self::Value(value) = self else {
            unreachable!("{self:?} is no value")
        };
        value
    }

    pub(super) fn probed(self) -> Vec<Option<bool>> {
        let Self::Probed(answers) = self else {
            unreachable!("{self:?} answers no probe")
        };
        answers
    }
}
