//! Several members fail while connecting, or take long over it.

use std::time::Duration;

use rankgroups_core::checkin::{FailureKind, Request};
use rankgroups_simulation::{Fault, Trace};

use crate::culprits::{connecting, run};
use crate::{failure, steady};

const LOST: &str = "Connection closed by remote peer";
const MINUTE: Duration = Duration::from_secs(60);

fn fails(millis: u64, reason: &'static str) -> Option<(u64, Fault)> {
    Some((0, Fault::FailsAfter(Duration::from_millis(millis), reason)))
}

fn first_line(trace: &Trace) -> &str {
    failure(trace).message.lines().next().unwrap()
}

#[test]
fn the_original_failure_leads_although_its_effects_were_reported_first() {
    for culprit in 0..4 {
        for (start, delay) in [(0, 0), (0, 1900), (0, 4000), (30_000, 10), (30_000, 4000)] {
            let traces = run(steady(), |rank| {
                let fault = match rank == culprit {
                    true => fails(start + delay, "Duplicate GPU"),
                    false => fails(start, LOST),
                };
                (connecting(rank, true, MINUTE), Duration::ZERO, fault)
            });
            for trace in &traces {
                let lead = format!("rank {culprit} on node0 failed in init_dist: Duplicate GPU");
                assert_eq!(first_line(trace), lead);
                let has_own = failure(trace).message.contains(LOST);
                assert_eq!(has_own, trace.process != culprit as usize);
            }
        }
    }
}

#[test]
fn members_that_fail_together_are_all_named() {
    let traces = run(steady(), |rank| {
        let fault = match rank {
            1 => fails(9_200, "rank 1 and rank 3 share a GPU"),
            3 => fails(9_000, "rank 3 and rank 1 share a GPU"),
            _ => fails(8_900, LOST),
        };
        (connecting(rank, false, MINUTE), Duration::ZERO, fault)
    });
    for trace in &traces {
        assert!(first_line(trace).starts_with("rank 3 on node0 failed"));
        let message = &failure(trace).message;
        assert!(message.contains("rank 1 on node0 failed too: rank 1 and rank 3"));
        assert!(
            message.contains("Then ranks 0, 2 lost a peer."),
            "{message}"
        );
    }
}

#[test]
fn a_member_that_dies_leads_before_those_that_lost_it() {
    let mut lost = 0;
    for (victim, firewall) in [(0, false), (2, false), (0, true), (2, true)] {
        for step in 0..60 {
            let beside = |others: Option<(u64, Fault)>| {
                let mut simulation = steady();
                simulation.firewall = firewall;
                run(simulation, |rank| {
                    let crash = (rank == victim).then_some((step, Fault::Crash));
                    let request = connecting(rank, true, MINUTE);
                    (request, Duration::ZERO, crash.or(others.clone()))
                })
            };
            let died = beside(Some((0, Fault::SlowLink(MINUTE))))[victim as usize].elapsed;
            // Behind a firewall, one that has spoken since *go* looks like a slow one.
            if firewall && died > Duration::from_millis(500) {
                continue;
            }
            for trace in beside(fails(died.as_millis() as u64 + 10, LOST)) {
                if trace.outcome.is_some() && failure(&trace).message.contains(LOST) {
                    lost += 1;
                    let lead = first_line(&trace);
                    assert!(lead.starts_with(&format!("rank {victim} on")), "{lead}");
                }
            }
        }
    }
    assert!(lost > 200, "{lost}");
}

#[test]
fn lost_peers_without_a_cause_say_so_by_the_deadline() {
    for timeout in [Duration::from_secs(2), MINUTE] {
        let traces = run(steady(), |rank| {
            let request = connecting(rank, true, timeout);
            (request, Duration::ZERO, fails(1_500, LOST))
        });
        for trace in &traces {
            assert_eq!(failure(trace).kind, FailureKind::PeerFailed);
            assert!(failure(trace).message.contains("No member has reported"));
            assert!(trace.elapsed < timeout.min(Duration::from_secs(7)) + Duration::from_secs(1));
        }
    }
}

#[test]
fn an_init_with_a_timeout_of_its_own_outlasts_the_check_ins() {
    let start = |delay: u64, init: u64| {
        run(steady(), |rank| {
            let request = Request {
                init_timeout: Some(MINUTE),
                ..connecting(rank, false, Duration::from_secs(3))
            };
            let delay = Duration::from_secs(if rank == 2 { delay } else { 0 });
            let slow = (0, Fault::SlowLink(Duration::from_secs(init)));
            (request, delay, (rank == 1).then_some(slow))
        })
    };
    assert!(start(2, 59).iter().all(|t| t.outcome == Some(Ok(()))));
    assert!(first_line(&start(0, 70)[0]).ends_with("connected within 60 s."));
    let absent = start(30, 0);
    assert!(first_line(&absent[0]).ends_with("checked in within 3 s."));
    assert!(absent[0].elapsed < Duration::from_secs(5));
}
