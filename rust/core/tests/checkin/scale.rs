//! What the check-in costs in large jobs.

use std::time::Duration;

use rankgroups_core::checkin::Config;
use rankgroups_core::exchange::Shelf;

use crate::{drain, failure, member, steady, terms};

#[test]
fn round_trips_do_not_follow_the_number_of_ranks() {
    for size in [2, 64, 4096] {
        let (mut simulation, terms) = (steady(), terms("native"));
        for restart in 0..2 {
            for rank in 0..size {
                let config = Config {
                    wanted: vec![(Shelf::Now, (rank + 1) % size)],
                    ..member(size, rank, restart, &terms)
                };
                simulation.spawn(config, Duration::ZERO, None);
            }
            let most = drain(&mut simulation)
                .iter()
                .map(|t| t.traffic.round_trips)
                .max()
                .unwrap();
            assert!(
                most <= [14, 23][restart as usize],
                "{most} round trips at {size} ranks"
            );
        }
    }
}

#[test]
fn a_diagnosis_at_100_000_ranks_is_short_and_made_once() {
    let (mut simulation, terms) = (steady(), terms("native"));
    for rank in (0..100_000).filter(|rank| !(512..1024).contains(rank)) {
        let config = Config {
            timeout: Duration::from_secs(60),
            ..member(100_000, rank, rank.into(), &terms)
        };
        simulation.spawn(config, Duration::ZERO, None);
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
