//! The check-in's requests, replies and verdicts, as Python classes.

use pyo3::prelude::*;
use rankgroups_core::Rank;
use rankgroups_core::checkin::{self as core, FailureKind, Outcome, Placement};

/// Times are seconds on the call's clock.
#[pyclass(frozen, module = "rankgroups._core")]
pub enum Request {
    Exists {
        key: String,
    },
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
    SetOnce {
        key: String,
        value: Vec<u8>,
    },
    Add {
        key: String,
        amount: i64,
    },
    Delete {
        key: String,
    },
    Wait {
        key: String,
        until: f64,
    },
    Fetch {
        keys: Vec<String>,
        until: f64,
    },
    Connect {
        addresses: Vec<Vec<u8>>,
        writes: Vec<(usize, String, Vec<u8>)>,
        reads: Vec<(usize, Vec<String>)>,
        until: f64,
    },
    Probe {
        beacons: Vec<(String, u16)>,
    },
    Sleep {
        until: f64,
    },
    Log {
        message: String,
    },
}

impl From<core::Request> for Request {
    fn from(request: core::Request) -> Self {
        use core::Request as Core;
        match request {
            Core::Exists { key } => Self::Exists { key },
            Core::Peek { key } => Self::Peek { key },
            Core::Set { key, value } => Self::Set { key, value },
            Core::Append { key, value } => Self::Append { key, value },
            Core::SetOnce { key, value } => Self::SetOnce { key, value },
            Core::Add { key, amount } => Self::Add { key, amount },
            Core::Delete { key } => Self::Delete { key },
            Core::Wait { key, until } => Self::Wait {
                key,
                until: until.as_secs_f64(),
            },
            Core::Fetch { keys, until } => Self::Fetch {
                keys,
                until: until.as_secs_f64(),
            },
            Core::Connect {
                addresses,
                relay,
                until,
            } => Self::Connect {
                addresses,
                writes: relay.writes,
                reads: relay.reads,
                until: until.as_secs_f64(),
            },
            Core::Probe { beacons } => Self::Probe {
                beacons: beacons.into_iter().map(|b| (b.address, b.port)).collect(),
            },
            Core::Sleep { until } => Self::Sleep {
                until: until.as_secs_f64(),
            },
            Core::Log { message } => Self::Log { message },
        }
    }
}

#[pyclass(frozen, module = "rankgroups._core")]
pub enum Reply {
    Done {},
    Late {},
    Connecting { step: usize },
    Failed { reason: String },
    Found { exists: bool },
    Sum { total: i64 },
    Value { value: Option<Vec<u8>> },
    Probed { listening: Vec<Option<bool>> },
}

impl From<&Reply> for core::Reply {
    fn from(reply: &Reply) -> Self {
        match reply {
            Reply::Done {} => Self::Done,
            Reply::Late {} => Self::Late,
            Reply::Connecting { step } => Self::Connecting(*step),
            Reply::Failed { reason } => Self::Failed(reason.clone()),
            Reply::Found { exists } => Self::Found(*exists),
            Reply::Sum { total } => Self::Sum(*total),
            Reply::Value { value } => Self::Value(value.clone()),
            Reply::Probed { listening } => Self::Probed(listening.clone()),
        }
    }
}

#[pyclass(frozen, module = "rankgroups._core")]
pub enum Verdict {
    Commit {},
    NotQuick {},
    Mismatch {
        message: String,
    },
    Timeout {
        message: String,
        missing_ranks: Vec<Rank>,
        hosts: Placement,
    },
    PeerFailed {
        message: String,
    },
    Rebind {
        message: String,
        address: Option<String>,
    },
}

impl From<Outcome> for Verdict {
    fn from(outcome: Outcome) -> Self {
        let Err(failure) = outcome else {
            return Self::Commit {};
        };
        let (missing_ranks, message) = (failure.missing_ranks(), failure.message);
        match failure.kind {
            FailureKind::NotQuick => Self::NotQuick {},
            FailureKind::Mismatch => Self::Mismatch { message },
            FailureKind::Timeout(_) => Self::Timeout {
                message,
                missing_ranks,
                hosts: failure.hosts,
            },
            FailureKind::PeerFailed | FailureKind::Replaced => Self::PeerFailed { message },
            FailureKind::Rebind(address) => Self::Rebind { message, address },
        }
    }
}
