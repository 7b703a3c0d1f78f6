//! Missing ranks are placed on their true hosts, or on none.

use std::collections::BTreeSet;
use std::time::Duration;

use rankgroups_core::checkin::{HostList, Request};
use rankgroups_core::ranks;

use crate::{drain, failure, member, steady, terms};

#[test]
fn every_silent_host_is_named_and_no_rank_is_misplaced() {
    let terms = terms("native");
    for seed in 0..300 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (nodes, size) = (rng.u32(2..6), rng.u32(6..20));
        let mut node_of = Vec::from_iter((0..size).map(|rank| rank % nodes));
        rng.shuffle(&mut node_of);
        let name = |node: u32| format!("n{node}");
        let on = |node| Vec::from_iter((0..size).filter(|&r| node_of[r as usize] == node));
        let (knows_neighbours, down) = (rng.bool(), rng.u32(..));
        let came = Vec::from_iter((0..size).filter(|&rank| {
            rank == 0 || (rank != 1 && down >> node_of[rank as usize] & 1 == 0 && rng.u8(..5) > 0)
        }));

        let mut simulation = steady();
        for &rank in &came {
            let node = node_of[rank as usize];
            let request = Request {
                host: name(node),
                neighbours: ranks::runs(&on(node))[..].repeat(knows_neighbours.into()),
                host_list: Some(HostList {
                    all: (0..nodes).map(name).collect(),
                    own: name(node),
                }),
                ..member(size, rank, u64::from(rank) + 1, &terms)
            };
            simulation.spawn(request, Duration::ZERO, None);
        }

        let seen = BTreeSet::from_iter(came.iter().map(|&rank| node_of[rank as usize]));
        for trace in drain(&mut simulation) {
            let hosts = &failure(&trace).hosts;
            for (host, runs) in hosts {
                let is_there = |rank| name(node_of[rank as usize]) == *host;
                assert!(ranks::in_runs(runs).all(is_there), "seed {seed}: {hosts:?}");
                let is_silent = !seen.iter().any(|&node| name(node) == *host);
                assert!(is_silent || !runs.is_empty(), "seed {seed}: {hosts:?}");
            }
            for node in (0..nodes).filter(|node| !seen.contains(node)) {
                assert!(
                    hosts.iter().any(|(host, _)| *host == name(node)),
                    "seed {seed}"
                );
            }
        }
    }
}
