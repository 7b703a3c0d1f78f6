//! What members compare in a resume, and what they hand to new processes, for random groups.

use std::time::Duration;

use fastrand::Rng;
use rankgroups_core::checkin::{Handed, HeldGroup, Holdings, Request, Resumption};
use rankgroups_core::{Counter, Rank};
use rankgroups_simulation::Trace;

use crate::{drain, member, steady, terms};

const SEEDS: u64 = 500;

fn group(number: usize, ranks: Vec<Rank>) -> HeldGroup {
    HeldGroup {
        name: format!("group {number}"),
        ranks,
        state: Some("released".into()),
        recipe: format!("recipe {number}"),
    }
}

/// The first has all ranks. No two have the same ranks.
fn random_groups(rng: &mut Rng, size: u32) -> Vec<HeldGroup> {
    let mut sets = vec![Vec::from_iter(0..size)];
    for _ in 0..rng.u8(..8) {
        let ranks = Vec::from_iter((0..size).filter(|_| rng.bool()));
        if !ranks.is_empty() && !sets.contains(&ranks) {
            sets.push(ranks);
        }
    }
    sets.iter_mut().for_each(|ranks| rng.shuffle(ranks));
    let numbered = sets.into_iter().enumerate();
    numbered.map(|(n, ranks)| group(n, ranks)).collect()
}

fn counter(group: &HeldGroup, groups: u64) -> Counter {
    let mut ranks = group.ranks.clone();
    ranks.sort_unstable();
    Counter {
        ranks,
        groups,
        splits: 1,
    }
}

fn holdings(size: u32, groups: &[HeldGroup]) -> Vec<Option<Holdings>> {
    let mut all = vec![Holdings::default(); size as usize];
    for group in groups {
        let counter = counter(group, 3);
        for &rank in &group.ranks {
            all[rank as usize].groups.push(group.clone());
            if group.ranks.len() < 100 {
                all[rank as usize].occurrences.adopt(&counter);
            }
        }
    }
    all.into_iter().map(Some).collect()
}

/// Returns what all have learnt, and their traces by rank.
fn resume(holdings: Vec<Option<Holdings>>) -> (Resumption, Vec<Trace>) {
    let (mut simulation, terms, size) = (steady(), terms("native"), holdings.len() as u32);
    for (rank, holdings) in (0..).zip(holdings) {
        let request = Request {
            holdings: holdings.map(Into::into),
            ..member(size, rank, rank.into(), &terms)
        };
        simulation.spawn(request, Duration::ZERO, None);
    }
    let mut traces = drain(&mut simulation);
    traces.sort_by_key(|trace| trace.process);
    for trace in &traces {
        assert_eq!(trace.outcome, Some(Ok(())));
        assert_eq!(trace.resumption, traces[0].resumption);
    }
    (traces[0].resumption.clone().unwrap(), traces)
}

#[test]
fn members_build_unless_one_differs_and_then_learn_how() {
    for seed in 0..SEEDS {
        let mut rng = Rng::with_seed(seed);
        let size = rng.u32(2..9);
        let groups = random_groups(&mut rng, size);
        let odd = rng
            .choice(Vec::from_iter(groups.iter().filter(|g| g.ranks.len() > 1)))
            .unwrap();
        let culprit = *rng.choice(&odd.ranks).unwrap();
        let with = |change: &dyn Fn(&mut Holdings, usize)| {
            let mut all = holdings(size, &groups);
            let own = all[culprit as usize].as_mut().unwrap();
            change(own, own.groups.iter().position(|g| g == odd).unwrap());
            resume(all)
        };

        let (alike, _) = with(&|own, _| own.history.was_aborted = true);
        assert!(alike.builds() && alike.floor == 0, "seed {seed}");

        let (paused, _) = with(&|own, index| own.groups[index].state = Some("paused".into()));
        assert!(paused.groups_agree && !paused.builds(), "seed {seed}");

        let (destroyed, traces) = with(&|own, index| drop(own.groups.remove(index)));
        assert!(!destroyed.groups_agree, "seed {seed}");
        for (rank, trace) in (0..).zip(traces) {
            let is_told = rank != culprit && odd.ranks.contains(&rank);
            let told = is_told.then(|| (odd.name.clone(), vec![culprit]));
            assert_eq!(trace.left_out, Vec::from_iter(told), "seed {seed}");
        }

        let (ahead, _) = with(&|own, _| {
            own.history.was_aborted = true;
            own.occurrences.adopt(&counter(odd, 7));
        });
        assert!(ahead.builds() && ahead.floor == 7, "seed {seed}");
    }
}

#[test]
fn a_new_process_gets_each_of_its_groups_and_counters_once() {
    for seed in 0..SEEDS {
        let mut rng = Rng::with_seed(seed);
        let size = rng.u32(2..9);
        let (groups, spared) = (random_groups(&mut rng, size), rng.u32(..size));
        let new = Vec::from_iter((0..size).filter(|&rank| rank != spared && rng.bool()));
        let mut all = holdings(size, &groups);
        new.iter().for_each(|&rank| all[rank as usize] = None);
        let (resumption, traces) = resume(all);
        assert_eq!(resumption.builds(), new.is_empty(), "seed {seed}");
        for (rank, trace) in (0..).zip(traces) {
            let owed = Vec::from_iter(groups.iter().filter(|group| {
                let has_survivor = group.ranks.iter().any(|member| !new.contains(member));
                new.contains(&rank) && group.ranks.contains(&rank) && has_survivor
            }));
            assert_eq!(trace.handed.len(), 2 * owed.len(), "seed {seed}");
            for group in owed {
                assert!(trace.handed.contains(&Handed::Group(group.clone())));
                assert!(trace.handed.contains(&Handed::Counter(counter(group, 3))));
            }
        }
    }
}

#[test]
fn a_hand_over_costs_a_survivor_no_more_in_a_large_job() {
    let most_requests = |size: u32| {
        let hosts = (0..size / 8).map(|host| Vec::from_iter(8 * host..8 * host + 8));
        let sets = hosts.chain([(0..size).collect()]).enumerate();
        let mut all = holdings(
            size,
            &Vec::from_iter(sets.map(|(n, ranks)| group(n, ranks))),
        );
        all[9] = None;
        let (_, traces) = resume(all);
        traces[1..].iter().map(|own| own.traffic.requests).max()
    };
    assert_eq!(most_requests(1024), most_requests(128));
}
