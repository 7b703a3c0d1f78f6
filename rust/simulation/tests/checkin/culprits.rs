//! One fault at a time, at every step: who commits, who is blamed, and how soon.

use std::time::Duration;

use rankgroups_core::Rank;
use rankgroups_core::checkin::{
    FailureKind, Keys, Machine, Origin, Reply, Request, RoutedCall, Step, Time,
};
use rankgroups_core::exchange::AddressSet;
use rankgroups_simulation::{Fault, Simulation, Trace};

use crate::{DEADLINE, drain, failure, member, steady, terms};

const SIZE: u32 = 4;
/// More than any member takes in a quick call.
const STEPS: u64 = 26;
const NEVER: Duration = Duration::from_secs(1800);

/// A rank of a call that makes the world, or of a later one. Its process number is its rank.
pub fn connecting(rank: Rank, makes_world: bool, timeout: Duration) -> Request {
    let peers = (0..SIZE).filter(|&peer| peer != rank);
    Request {
        keys: if makes_world {
            Keys::new("world")
        } else {
            Keys::in_world(1, "group")
        },
        wanted: peers.map(|peer| (AddressSet::Now, peer)).collect(),
        makes_world,
        startup_timeout: timeout,
        ..member(SIZE, rank, rank.into(), &terms("native"))
    }
}

/// Each rank's trace. `plan` gives a rank's settings, its delay and its fault.
pub fn run(
    mut simulation: Simulation<impl FnMut() -> Duration>,
    plan: impl Fn(Rank) -> (Request, Duration, Option<(u64, Fault)>),
) -> Vec<Trace> {
    simulation.keep_addresses = true;
    for (request, delay, fault) in (0..SIZE).map(plan) {
        simulation.spawn(request, delay, fault);
    }
    let mut traces = drain(&mut simulation);
    traces.sort_by_key(|trace| trace.process);
    assert!(
        traces.iter().all(|trace| !trace.lost_the_store),
        "a healthy store was blamed"
    );
    traces
}

fn every_strike() -> impl Iterator<Item = (Rank, u64, bool)> {
    let steps = (0..SIZE).flat_map(|victim| (0..STEPS).map(move |step| (victim, step)));
    steps.flat_map(|(victim, step)| [false, true].map(|makes_world| (victim, step, makes_world)))
}

#[test]
fn a_paused_member_splits_nobody_is_blamed_alone_and_says_so() {
    let mut failures = 0;
    for (victim, step, makes_world) in every_strike() {
        for (pause, own_timeout) in [
            (1, 8),
            (7, 8),
            (9, 8),
            (30, 8),
            (30, 60),
            (30, 2),
            (3600, 8),
        ] {
            let [pause, own_timeout] = [pause, own_timeout].map(Duration::from_secs);
            let traces = run(steady(), |rank| match rank == victim {
                true => (
                    connecting(rank, makes_world, own_timeout),
                    Duration::ZERO,
                    Some((step, Fault::Pause(pause))),
                ),
                false => (
                    connecting(rank, makes_world, DEADLINE),
                    Duration::ZERO,
                    None,
                ),
            });
            let case = format!("rank {victim} paused for {pause:?} at step {step}");
            let committed = traces.iter().filter(|t| t.outcome == Some(Ok(()))).count();
            if committed > 0 || pause < DEADLINE {
                assert_eq!(committed, SIZE as usize, "{case}");
                continue;
            }
            failures += 1;
            for trace in &traces {
                let message = &failure(trace).message;
                assert_eq!(
                    failure(trace).missing_ranks(),
                    [victim],
                    "{case}: {message}"
                );
                let says_so = message.contains("was itself suspended");
                assert_eq!(
                    says_so,
                    trace.process == victim as usize,
                    "{case}: {message}"
                );
            }
        }
    }
    assert!(failures > 300);
}

#[test]
fn a_job_that_is_suspended_as_a_whole_goes_on() {
    for step in 0..4 {
        let pause = Some((step, Fault::Pause(NEVER)));
        let traces = run(steady(), |rank| {
            (
                connecting(rank, true, DEADLINE),
                Duration::ZERO,
                pause.clone(),
            )
        });
        assert!(traces.iter().all(|trace| trace.outcome == Some(Ok(()))));
    }
}

#[test]
fn a_death_after_signing_is_raised_within_seconds() {
    let mut prompt = 0;
    for (victim, step, makes_world) in every_strike() {
        let traces = run(steady(), |rank| {
            let fault = (rank == victim).then_some((step, Fault::Crash));
            (connecting(rank, makes_world, NEVER), Duration::ZERO, fault)
        });
        for trace in traces.iter().filter(|t| matches!(t.outcome, Some(Err(_)))) {
            let message = &failure(trace).message;
            assert!(message.contains(&format!("rank {victim}")), "{message}");
            // Nothing is known of a rank that has not signed, and a world's leader may come again.
            if message.contains("never arrived")
                || (victim == 0 && makes_world && message.contains("no longer answers"))
            {
                assert_eq!(failure(trace).missing_ranks(), [victim]);
            } else {
                assert!(trace.elapsed < Duration::from_secs(12), "{message}");
                prompt += 1;
            }
        }
    }
    assert!(prompt > 100);
}

#[test]
fn a_firewall_makes_no_slow_member_dead() {
    let mut simulation = steady();
    simulation.firewall = true;
    let traces = run(simulation, |rank| {
        let slow = (rank == 1).then_some((0, Fault::SlowLink(Duration::from_secs(100))));
        (
            connecting(rank, false, NEVER),
            Duration::from_secs(u64::from(rank) * 100),
            slow,
        )
    });
    assert!(traces.iter().all(|trace| trace.outcome == Some(Ok(()))));
}

#[test]
fn a_distant_store_is_not_blamed_for_an_absent_rank() {
    for milliseconds in [100, 500, 1500] {
        let timeout = Duration::from_millis(30 * milliseconds);
        let traces = run(
            Simulation::new(|| Duration::from_millis(milliseconds)),
            |rank| {
                let fault = (rank == 2).then_some((0, Fault::Crash));
                (connecting(rank, true, timeout), Duration::ZERO, fault)
            },
        );
        for rank in [0, 1, 3] {
            assert_eq!(
                failure(&traces[rank]).missing_ranks(),
                [2],
                "{milliseconds} ms"
            );
        }
    }
}

#[test]
fn a_rank_that_comes_at_the_deadline_gets_no_other_blamed() {
    for micros in (0..4000).step_by(50) {
        let late = DEADLINE - Duration::from_micros(micros);
        let traces = run(steady(), |rank| {
            (
                connecting(rank, true, DEADLINE),
                if rank == 2 { late } else { Duration::ZERO },
                None,
            )
        });
        for trace in [0, 1, 3]
            .map(|rank| &traces[rank])
            .into_iter()
            .filter(|t| t.outcome != Some(Ok(())))
        {
            assert_eq!(
                failure(trace).missing_ranks(),
                [2],
                "{}",
                failure(trace).message
            );
        }
    }
}

#[test]
fn a_stalled_step_is_named_with_whoever_has_not_entered_the_next() {
    let step = |name: &str| Step {
        name: name.into(),
        what: format!("the init of {name}"),
        group: None,
        exchanges_ids: false,
    };
    let traces = run(steady(), |rank| {
        let request = Request {
            steps: vec![step("the world"), step("tp")],
            ..connecting(rank, true, DEADLINE)
        };
        (
            request,
            Duration::ZERO,
            (rank == 2).then_some((0, Fault::SlowLink(NEVER))),
        )
    });
    for failure in traces.iter().map(failure) {
        assert_eq!(failure.missing_ranks(), [2]);
        for line in [
            "rank 2 on node0: still connecting, in the init of the world.",
            "ranks 0-1, 3 on node0: still connecting, in the init of tp, which rank 2 has not entered.",
        ] {
            assert!(failure.message.contains(line), "{}", failure.message);
        }
    }
}

#[test]
fn another_job_is_refused_and_another_launch_is_logged() {
    let launched = |job: Option<&str>, id: &str| Origin {
        job: job.map(String::from),
        launch_ids: vec![("SLURM_JOB_ID".into(), id.into())],
        routed: None,
    };
    let with = |job: Option<&str>, odd: Origin| {
        run(steady(), |rank| {
            let usual = launched(job, "7");
            let origin = if rank == 2 { odd.clone() } else { usual };
            (
                Request {
                    origin,
                    ..connecting(rank, true, DEADLINE)
                },
                Duration::ZERO,
                None,
            )
        })
    };
    let differing = [
        (Some("a"), launched(Some("b"), "7"), ["=\"a\"", "=\"b\""]),
        (None, launched(None, "8"), ["=\"7\"", "=\"8\""]),
    ];
    for (job, odd, texts) in differing {
        for trace in with(job, odd) {
            let failure = failure(&trace);
            assert_eq!(failure.kind, FailureKind::Mismatch);
            assert!(texts.iter().all(|text| failure.message.contains(text)));
        }
    }
    for (job, odd) in [
        (Some("a"), launched(Some("a"), "8")),
        (None, Origin::default()),
    ] {
        for trace in with(job, odd) {
            assert_eq!((trace.outcome, trace.logs), (Some(Ok(())), Vec::new()));
        }
    }
}

#[test]
fn members_of_an_ordinary_call_must_all_agree_on_one_count() {
    let (ordinary, other, joining) = (|counts: &[u64]| Some(counts.to_vec()), None, Some(vec![]));
    let usual = ordinary(&[5, 3]);
    for (first, second, agree) in [
        (ordinary(&[5, 4]), usual.clone(), true),
        (ordinary(&[6, 3]), ordinary(&[7, 3]), true),
        (joining.clone(), usual.clone(), true),
        (ordinary(&[6, 4]), usual.clone(), false),
        (ordinary(&[5, 4]), ordinary(&[6, 3]), false),
        (joining, ordinary(&[6, 4]), false),
        (other.clone(), usual.clone(), false),
        (usual.clone(), other, false),
    ] {
        let traces = run(steady(), |rank| {
            let counts = [&first, &second]
                .get(rank as usize)
                .map_or(&usual, |own| own);
            let mut request = connecting(rank, true, DEADLINE);
            request.origin.routed = Some(RoutedCall::new("tp", counts.clone()));
            (request, Duration::ZERO, None)
        });
        for trace in traces {
            match agree {
                true => assert_eq!(trace.outcome, Some(Ok(()))),
                false => assert_eq!(failure(&trace).kind, FailureKind::Mismatch),
            }
        }
    }
}

#[test]
fn a_reply_that_does_not_fit_its_request_is_an_error() {
    let mut machine = Machine::new(connecting(1, true, DEADLINE).into());
    assert!(machine.resume(Time::default(), Some(Reply::Done)).is_err());
    assert!(machine.resume(Time::default(), None).is_ok());
    let value = Some(Reply::Value(None));
    assert!(machine.resume(Time::default(), value).is_err());
    assert!(machine.resume(Time::default(), Some(Reply::Done)).is_ok());
}

#[test]
fn a_failure_reaches_a_peer_that_comes_just_after_it() {
    let (mut simulation, terms) = (steady(), terms("native"));
    for (rank, delay, fault) in [
        (0, 0, None),
        (1, 10, Some((0, Fault::Abort))),
        (2, 1_500, None),
    ] {
        let request = member(3, rank, rank.into(), &terms);
        simulation.spawn(request, Duration::from_millis(delay), fault);
    }
    for trace in drain(&mut simulation) {
        assert!(
            failure(&trace)
                .message
                .starts_with("rank 1 on node0 failed")
        );
        assert!(trace.elapsed < Duration::from_secs(2));
    }
}

#[test]
fn a_leader_that_comes_as_the_others_give_up_says_of_none_that_it_never_came() {
    let (mut simulation, terms) = (steady(), terms("native"));
    for rank in 0..8 {
        let fault = (rank == 0).then_some((0, Fault::Pause(DEADLINE * 2)));
        simulation.spawn(member(8, rank, rank.into(), &terms), Duration::ZERO, fault);
    }
    let traces = drain(&mut simulation);
    let leader = traces.iter().find(|trace| trace.process == 0).unwrap();
    let message = &failure(leader).message;
    assert!(message.contains("before rank 0 opened it"), "{message}");
    assert!(message.contains("ranks 5-7: also missing."), "{message}");
    assert!(!message.contains("never arrived"), "{message}");
}
