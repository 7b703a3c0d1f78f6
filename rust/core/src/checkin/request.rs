//! What the machine asks of its driver, and the replies that it takes.

use std::time::Duration;

use super::{Beacon, Relay};

/// What the driver must do next.
///
/// `Wait`, `Fetch` and `Connect` block. Once `until` has passed, or the machine was aborted, they
/// are answered with [`Reply::Late`] or [`Reply::Connecting`]. The operation is then still under
/// way, and the same request resumes waiting for it. The machine sees to it that a late `Wait` or
/// `Fetch` has returned before it starts another.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Request {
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
    /// Build the communicators. The reply may be [`Reply::Failed`].
    Connect {
        /// The peers' addresses that came with *go*, in the first such request.
        addresses: Vec<Vec<u8>>,
        /// How to get the others, before building. It too is in the first request alone.
        relay: Relay,
        until: Duration,
    },
    /// Try to connect to each, briefly: [`Reply::Probed`].
    Probe {
        beacons: Vec<Beacon>,
    },
    Sleep {
        until: Duration,
    },
    Log {
        message: String,
    },
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Reply {
    Done,
    Late,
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
    /// Per beacon, whether something listens there, if its host said.
    Probed(Vec<Option<bool>>),
}

/// A request without its arguments.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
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
#[error("the check-in was given the reply {reply:?} to the request {asked:?}")]
pub struct WrongReply {
    pub asked: Option<Kind>,
    pub reply: Option<Reply>,
}

impl Request {
    pub(super) fn kind(&self) -> Kind {
        match self {
            Self::Exists { .. } => Kind::Exists,
            Self::Peek { .. } | Self::SetOnce { .. } => Kind::Read,
            Self::Add { .. } => Kind::Add,
            Self::Delete { .. } => Kind::Delete,
            Self::Wait { .. } | Self::Fetch { .. } => Kind::Block,
            Self::Connect { .. } => Kind::Connect,
            Self::Probe { .. } => Kind::Probe,
            Self::Set { .. } | Self::Append { .. } | Self::Sleep { .. } | Self::Log { .. } => {
                Kind::Unanswered
            }
        }
    }
}

impl Kind {
    pub(super) fn takes(self, reply: &Reply) -> bool {
        matches!(
            (self, reply),
            (Self::Exists, Reply::Found(_))
                | (Self::Read, Reply::Value(_))
                | (Self::Add, Reply::Sum(_))
                | (Self::Delete | Self::Unanswered, Reply::Done)
                | (Self::Block, Reply::Done | Reply::Late)
                | (
                    Self::Connect,
                    Reply::Done | Reply::Connecting(_) | Reply::Failed { .. }
                )
                | (Self::Probe, Reply::Probed(_))
        )
    }

    /// Whether the time that the reply takes is the store's distance.
    pub(super) fn is_round_trip(self) -> bool {
        matches!(self, Self::Exists | Self::Read | Self::Add | Self::Delete)
    }
}

/// The machine has checked each reply against its request before these see it.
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
