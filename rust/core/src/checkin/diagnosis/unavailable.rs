//! A store, or gloo, that this member cannot use. No peer can be told of the former.

use std::time::Duration;

use super::{INSPECTED, failure, seconds};
use crate::checkin::action::{HostProblem, Loss, Refusal};
use crate::checkin::{Failure, FailureKind, Request, StoreHost};

pub fn gloo(request: &Request, reason: &str) -> Failure {
    let Request { rank, host, .. } = request;
    let lines = vec![
        format!("rank {rank} cannot set up gloo on {host}: {reason}"),
        "Run `rankgroups doctor` there to check the interface and the descriptor limit.".into(),
    ];
    failure(FailureKind::Local, lines)
}

pub fn lost(request: &Request, loss: Loss, timeout: Duration, suspended: Duration) -> Failure {
    let mut cause = match loss {
        Loss::Raised => return Failure::new(FailureKind::Raised, String::new()),
        Loss::Failed(cause) => return lost_because(request, &cause),
        Loss::Silent => format!("it did not answer within {} s.", seconds(timeout)),
    };
    if !suspended.is_zero() {
        let more = suspended.as_secs_f64();
        cause += &format!(" This process was itself suspended for {more:.0} s more.");
    }
    lost_because(request, &cause)
}

fn lost_because(request: &Request, cause: &str) -> Failure {
    let (rank, store) = (request.rank, &request.store_name);
    let host = match request.store_host {
        StoreHost::Rank0 => " on rank 0's host",
        _ => "",
    };
    let mut lines = vec![
        format!("rank {rank} lost the store at {store}{host}: {cause}"),
        "The process that serves it (rank 0, or torchrun's agent) has exited, is stopped or is cut \
         off."
            .into(),
        "Keep it running for as long as any rank creates groups.".into(),
    ];
    if request.store_host == StoreHost::Unknown {
        lines
            .push("If the store is written in Python, its own code may be blocked instead.".into());
    }
    failure(FailureKind::StoreLost, lines)
}

pub fn still_closed(request: &Request, refusal: &Refusal, waited: Duration) -> String {
    let (rank, store, waited) = (request.rank, &request.store_name, waited.as_secs_f64());
    let server = match request.store_host {
        StoreHost::Agent => "torchrun's agent",
        _ => "rank 0",
    };
    match refusal {
        Refusal::Unresolved(cause) | Refusal::Unreachable(cause) => format!(
            "rank {rank} has waited {waited:.0} s for {server} to open the store at {store} \
             ({cause})"
        ),
        _ => format!("rank {rank} is waiting for the folder of the store at {store}"),
    }
}

pub fn never_opened(request: &Request, refusal: &Refusal, timeout: Duration) -> Failure {
    let (rank, store, limit) = (request.rank, &request.store_name, seconds(timeout));
    let headline =
        |cause| format!("rank {rank} found no store at {store} within {limit} s ({cause}).");
    let rank_0_serves = request.store_host == StoreHost::Rank0;
    let lines = match refusal {
        Refusal::Unresolved(cause) => vec![
            headline(cause),
            "That name has no address on this host. Check its spelling; where names appear as \
             hosts start, check that rank 0's has."
                .into(),
        ],
        Refusal::Unreachable(cause) if rank_0_serves => vec![
            headline(cause),
            "rank 0: serves the store, and never arrived or has left.".into(),
            "Check that its process started, that this address is that of its host, and that this \
             host can reach it."
                .into(),
        ],
        Refusal::Unreachable(cause) => return lost_because(request, &format!("{cause}.")),
        _ => {
            let lines = vec![
                format!("rank {rank} found no folder for the store at {store} within {limit} s."),
                "Make it, on a file system that every host sees.".into(),
            ];
            return failure(FailureKind::Timeout(Vec::new()), lines);
        }
    };
    failure(FailureKind::NoStore { rank_0_serves }, lines)
}

/// The warning that a call goes on without this further store.
pub fn moved_from(request: &Request, index: usize) -> String {
    format!(
        "rank {} has lost the further store at {}, and uses the job's own in its place. That rank \
         has exited, is stopped or is cut off.",
        request.rank, request.servers[index]
    )
}

pub fn further_store(request: &Request, index: usize) -> Failure {
    let (rank, subject, server) = (request.rank, &request.subject, &request.servers[index]);
    let lines = vec![
        format!("rank {rank} lost the further store at {server} in {subject}."),
        "That rank has exited, is stopped or is cut off. Keep it running while groups are made, or \
         set RANKGROUPS_RANKS_PER_STORE=0."
            .into(),
    ];
    failure(FailureKind::PeerFailed, lines)
}

/// What the stores may have to do with ranks that have not come.
pub fn hints(request: &Request, host_problem: Option<HostProblem>, lost: &[usize]) -> Vec<String> {
    let host_problem = host_problem.filter(|_| request.makes_world).map(|own| match own {
        HostProblem::Loopback(host) => format!(
            "Rank 0 was given {host}, so it listens on loopback, which other hosts cannot reach. \
             Give it the name that they use."
        ),
        HostProblem::Elsewhere(host) => format!(
            "Rank 0 serves the store on {}, but ranks look for it at {host}, which is another \
             address. If a process there is rank 0 too, then two processes claim rank 0: give each \
             its own rank. Otherwise, unless that address forwards here, give all ranks this host.",
            request.host
        ),
    });
    let silent = lost.iter().take(INSPECTED).map(|&index| {
        let server = &request.servers[index];
        format!("The further store at {server} has not answered.")
    });
    host_problem.into_iter().chain(silent).collect()
}
