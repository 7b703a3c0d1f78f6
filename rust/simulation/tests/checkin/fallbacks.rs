//! What follows an attempt that cannot succeed: another store, another address, or a word to peers.

use std::ops::Range;
use std::time::Duration;

use rankgroups_core::Rank;
use rankgroups_core::checkin::{FailureKind, Prepared, Request, Route, StoreHost};
use rankgroups_simulation::{Fault, Outage, Trace};

use crate::culprits::connecting;
use crate::{DEADLINE, drain, failure, further_store, steady};

const FOR_EVER: Duration = Duration::from_secs(1 << 30);

/// Each rank's trace. `plan` gives a rank's request, its delay in milliseconds and its fault.
fn run(
    outage: Option<Outage>,
    plan: impl Fn(Rank) -> (Request, u64, Option<(u64, Fault)>),
) -> Vec<Trace> {
    let mut simulation = steady();
    (simulation.outage, simulation.keep_addresses) = (outage, true);
    for (request, delay, fault) in (0..4).map(plan) {
        simulation.spawn(request, Duration::from_millis(delay), fault);
    }
    let mut traces = drain(&mut simulation);
    traces.sort_by_key(|trace| trace.process);
    traces
}

fn outage(is_further: bool, during: Range<Duration>, is_stopped: bool) -> Option<Outage> {
    Some(Outage {
        is_further,
        during,
        is_stopped,
    })
}

fn all_commit(traces: &[Trace]) -> bool {
    traces.iter().all(|trace| trace.outcome == Some(Ok(())))
}

fn on_further_store(rank: Rank) -> Request {
    Request {
        servers: [further_store()].into(),
        ..connecting(rank, false, DEADLINE)
    }
}

fn served_by_rank_0(rank: Rank) -> Request {
    Request {
        store_host: StoreHost::Rank0,
        ..connecting(rank, true, DEADLINE)
    }
}

#[test]
fn a_further_store_lost_before_go_costs_a_warning_and_none_of_the_deadline() {
    for (is_stopped, from) in [(false, 0), (true, 0), (false, 500), (true, 500)] {
        let lost = outage(true, Duration::from_millis(from)..FOR_EVER, is_stopped);
        // Too late for a deadline that had run from the start.
        let late = if is_stopped { 7_000 } else { 1_000 };
        let traces = run(lost, |rank| {
            (
                on_further_store(rank),
                if rank == 2 { late } else { 0 },
                None,
            )
        });
        assert!(all_commit(&traces), "{traces:?}");
        for trace in traces {
            let warnings = trace
                .logs
                .iter()
                .filter(|line| line.contains("served by rank 63"));
            assert_eq!(warnings.count(), 1);
        }
    }
}

#[test]
fn a_further_store_lost_at_any_moment_is_survived_or_named() {
    let mut failures = 0;
    for (micros, is_stopped) in (0..2_000).step_by(50).flat_map(|m| [(m, false), (m, true)]) {
        let lost = outage(true, Duration::from_micros(micros)..FOR_EVER, is_stopped);
        for trace in run(lost, |rank| (on_further_store(rank), 0, None)) {
            assert!(trace.elapsed < 3 * DEADLINE);
            if trace.outcome != Some(Ok(())) {
                failures += 1;
                let message = &failure(&trace).message;
                assert!(message.contains("served by rank 63 on node7"), "{message}");
            }
        }
    }
    assert!(failures > 10);
}

#[test]
fn a_store_that_opens_late_is_joined_soon_after_and_one_that_never_does_is_rank_0s_fault() {
    let opens = Duration::from_secs(6);
    let traces = run(outage(false, Duration::ZERO..opens, false), |rank| {
        (served_by_rank_0(rank), 0, None)
    });
    assert!(all_commit(&traces));
    assert!(traces[1].elapsed < opens + Duration::from_millis(400));
    assert!(traces[1].logs[0].contains("for rank 0 to open the store at node0:29500"));

    let never = outage(false, Duration::ZERO..FOR_EVER, false);
    let traces = run(never, |rank| (served_by_rank_0(rank), 0, None));
    assert_eq!(failure(&traces[1]).missing_ranks(), [0]);
    assert_eq!(traces[1].elapsed, DEADLINE);
}

#[test]
fn a_follower_that_has_reached_the_last_worlds_server_moves_to_the_next() {
    let replaced = Duration::from_millis(500)..Duration::from_millis(1_500);
    let plan = |request: fn(Rank) -> Request| {
        run(outage(false, replaced.clone(), false), |rank| {
            (request(rank), if rank == 0 { 1_500 } else { 0 }, None)
        })
    };
    assert!(all_commit(&plan(served_by_rank_0)));
    // Nobody opens an agent's store again.
    let traces = plan(|rank| connecting(rank, true, DEADLINE));
    assert_eq!(failure(&traces[1]).kind, FailureKind::StoreLost);
}

#[test]
fn a_stopped_store_is_waited_for_until_just_past_the_deadline() {
    for micros in (0..1_000).step_by(100) {
        let from = Duration::from_micros(micros);
        let plan = |rank| (connecting(rank, true, DEADLINE), 0, None);
        assert!(all_commit(&run(
            outage(false, from..DEADLINE / 2, true),
            plan
        )));
        for trace in run(outage(false, from..FOR_EVER, true), plan) {
            assert_eq!(failure(&trace).kind, FailureKind::StoreLost);
            assert!((DEADLINE..DEADLINE + Duration::from_secs(3)).contains(&trace.elapsed));
        }
    }
}

#[test]
fn members_on_loopback_move_to_the_address_that_the_others_reach_the_store_at() {
    for (remote, commits) in [
        (Route::Network("10.0.0.1".into()), true),
        (Route::Fixed, false),
    ] {
        let mut simulation = steady();
        for rank in 0..4 {
            let request = Request {
                host: format!("node{}", rank / 2),
                wanted: Vec::new(),
                ..connecting(rank, true, DEADLINE)
            };
            let route = if rank < 2 {
                Route::Loopback
            } else {
                remote.clone()
            };
            let prepared = Prepared {
                route,
                ..Prepared::default()
            };
            simulation.spawn_prepared(request, prepared, Duration::ZERO, None);
        }
        let traces = drain(&mut simulation);
        assert_eq!(all_commit(&traces), commits);
        if !commits {
            assert!(
                failure(&traces[0])
                    .message
                    .contains("Set GLOO_SOCKET_IFNAME.")
            );
        }
    }
}

#[test]
fn a_member_that_cannot_prepare_tells_its_peers_and_keeps_its_own_error() {
    for (victim, makes_world) in [(0, true), (2, true), (0, false), (2, false)] {
        let traces = run(None, |rank| {
            let fault = (rank == victim).then_some((0, Fault::NoInterface));
            (
                connecting(rank, makes_world, FOR_EVER),
                u64::from(rank) * 500,
                fault,
            )
        });
        for trace in &traces {
            let (failure, is_victim) = (failure(trace), trace.process == victim as usize);
            assert_eq!(failure.kind == FailureKind::Local, is_victim);
            assert!(
                failure
                    .message
                    .contains(&format!("rank {victim} cannot set up gloo"))
            );
            assert!(trace.elapsed < Duration::from_secs(5));
        }
    }
}

#[test]
fn a_member_that_abandons_a_routed_call_is_named_to_peers_that_come_at_any_time() {
    for (victim, step) in (0..4).flat_map(|victim| (0..24).map(move |step| (victim, step))) {
        for late in [(victim + 1) % 4, (victim + 3) % 4] {
            let traces = run(None, |rank| {
                let request = Request {
                    all_or_nothing: false,
                    ..connecting(rank, false, FOR_EVER)
                };
                let fault = (rank == victim).then_some((step, Fault::Abort));
                (request, if rank == late { 600_000 } else { 0 }, fault)
            });
            for trace in &traces {
                let message = &failure(trace).message;
                assert!(
                    message.starts_with(&format!("rank {victim} on node0 failed")),
                    "{message}"
                );
                assert!(trace.elapsed < Duration::from_secs(20));
            }
        }
    }
}
