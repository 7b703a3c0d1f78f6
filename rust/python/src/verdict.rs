//! How a call has ended.

use pyo3::prelude::*;
use rankgroups_core::Rank;
use rankgroups_core::checkin::{Epoch, Failure, FailureKind, Placement};
use rankgroups_driver::Ending;

use crate::holdings::Resumption;
use crate::interpreted::{exception, store_object};

#[pyclass(frozen, get_all, module = "rankgroups._core")]
pub struct Verdict {
    outcome: &'static str,
    epoch: Option<Epoch>,
    slowest: Option<(Rank, String, f64)>,
    resumption: Option<Resumption>,
    further_store: Option<Py<PyAny>>,
    message: String,
    missing_ranks: Vec<Rank>,
    hosts: Placement,
    cause: Option<Py<PyAny>>,
    speaks: bool,
    began_to_connect: bool,
    is_retryable: bool,
    threads: Vec<u64>,
}

impl Verdict {
    pub fn new(py: Python, ending: Ending) -> PyResult<Self> {
        let verdict = ending.verdict;
        let unfinished = Err(Failure::new(FailureKind::Raised, String::new()));
        let failure = verdict.outcome.unwrap_or(unfinished).err();
        let cause = match ending.spawn_error {
            Some(error) => Some(error.into()),
            None => ending.cause.and_then(|fault| exception(py, fault)),
        };
        let further_store = ending.further_store.map(|store| store_object(py, &*store));
        let (outcome, missing_ranks) = (failure.as_ref()).map_or(("committed", Vec::new()), |f| {
            (name_of(&f.kind), f.missing_ranks())
        });
        let (message, hosts) = failure.map(|f| (f.message, f.hosts)).unwrap_or_default();
        Ok(Self {
            outcome,
            epoch: verdict.epoch,
            slowest: (verdict.slowest)
                .map(|last| (last.rank, last.host, last.behind.as_secs_f64())),
            resumption: (verdict.resumption)
                .map(|own| Resumption::new(own, verdict.handed, verdict.left_out)),
            further_store: further_store.transpose()?.map(Bound::unbind),
            message,
            missing_ranks,
            hosts,
            cause: cause.map(|error| error.into_value(py).into_any()),
            speaks: verdict.speaks,
            began_to_connect: verdict.began_to_connect,
            is_retryable: ending.is_retryable,
            threads: ending.threads,
        })
    }
}

fn name_of(kind: &FailureKind) -> &'static str {
    match kind {
        FailureKind::Mismatch => "mismatch",
        FailureKind::Timeout(_) => "timeout",
        FailureKind::PeerFailed | FailureKind::Replaced => "peer failed",
        FailureKind::NoStore { .. } => "no store",
        FailureKind::StoreLost => "store lost",
        FailureKind::CannotServe => "cannot serve",
        FailureKind::Local => "local",
        FailureKind::Raised => "raised",
        FailureKind::Rebind(_) | FailureKind::NotQuick => unreachable!("{kind:?} ends no call"),
    }
}
