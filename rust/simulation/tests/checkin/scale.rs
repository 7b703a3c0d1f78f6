//! What the check-in costs in large jobs.

use std::time::Duration;

use rankgroups_core::checkin::{Keys, Port, Prepared, Request, serves};
use rankgroups_core::exchange::AddressSet;

use crate::{drain, failure, member, steady, terms};

#[test]
fn round_trips_do_not_follow_the_number_of_ranks() {
    for size in [2, 64, 4096] {
        let (mut simulation, terms) = (steady(), terms("native"));
        for restart in 0..2 {
            for rank in 0..size {
                let request = Request {
                    wanted: vec![(AddressSet::Now, (rank + 1) % size)],
                    ..member(size, rank, restart, &terms)
                };
                simulation.spawn(request, Duration::ZERO, None);
            }
            let most = drain(&mut simulation)
                .iter()
                .map(|t| t.traffic.round_trips)
                .max()
                .unwrap();
            assert!(
                most <= [13, 23][restart as usize],
                "{most} round trips at {size} ranks"
            );
        }
    }
}

#[test]
fn a_quick_call_without_a_commit_takes_three_round_trips() {
    for size in [2, 64, 4096] {
        let (mut simulation, terms) = (steady(), terms("native"));
        for rank in 0..size {
            let request = Request {
                keys: Keys::in_world(1, "call"),
                all_or_nothing: false,
                makes_world: false,
                carries: size <= 64,
                wanted: vec![(AddressSet::Now, (rank + 1) % size)],
                ..member(size, rank, rank.into(), &terms)
            };
            simulation.spawn(request, Duration::ZERO, None);
        }
        for trace in drain(&mut simulation) {
            assert_eq!(trace.outcome, Some(Ok(())));
            // A larger group reads its addresses afterwards.
            assert_eq!(trace.traffic.round_trips, if size <= 64 { 3 } else { 5 });
        }
    }
}

#[test]
fn go_lists_the_further_stores_that_the_leader_can_reach() {
    for (firewall, expected) in [(false, vec![15, 31, 47]), (true, vec![])] {
        let (mut simulation, terms) = (steady(), terms("native"));
        simulation.firewall = firewall;
        for rank in 0..64 {
            let address = if rank == 63 { "127.0.0.1" } else { "10.0.0.1" };
            let port = Port {
                address: address.into(),
                port: rank as u16,
            };
            let prepared = Prepared {
                serves: serves(rank, 64, 16).then_some(port),
                ..Prepared::default()
            };
            let request = member(64, rank, rank.into(), &terms);
            simulation.spawn_prepared(request, prepared, Duration::ZERO, None);
        }
        for trace in drain(&mut simulation) {
            assert_eq!(
                Vec::from_iter(trace.relay.servers.iter().map(|s| s.rank)),
                expected
            );
        }
    }
}

#[test]
fn a_diagnosis_at_100_000_ranks_is_short_and_made_once() {
    let (mut simulation, terms) = (steady(), terms("native"));
    for rank in (0..100_000).filter(|rank| !(512..1024).contains(rank)) {
        let request = Request {
            startup_timeout: Duration::from_secs(60),
            ..member(100_000, rank, rank.into(), &terms)
        };
        simulation.spawn(request, Duration::ZERO, None);
    }
    let traces = drain(&mut simulation);
    let first = failure(&traces[0]);
    assert!(traces.iter().all(|trace| failure(trace) == first));
    assert_eq!(first.missing_ranks(), Vec::from_iter(512..1024));
    assert!(
        first.message.contains("ranks 512-1023: never arrived"),
        "{}",
        first.message
    );
    assert!(first.message.len() < 300, "{}", first.message);
    assert!(
        traces
            .iter()
            .filter(|trace| trace.traffic.bytes > 100_000)
            .count()
            <= 2
    );
    assert!(
        traces[0]
            .logs
            .iter()
            .any(|line| line.contains("ranks 512-1023"))
    );
}
