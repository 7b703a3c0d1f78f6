//! How a check-in has ended, as Python classes.

use pyo3::prelude::*;
use rankgroups_core::Rank;
use rankgroups_core::checkin::{FailureKind, Outcome, Placement};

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
