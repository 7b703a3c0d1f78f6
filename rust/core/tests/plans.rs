//! Seeded properties of plans, over every rank of random layouts.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use fastrand::Rng;
use rankgroups_core::checkin::Terms;
use rankgroups_core::exchange::{AddressSet, Exchange, Mode};
use rankgroups_core::{Layout, Members, Mesh, Occurrences, Plan, group_name, ranks};

const SEEDS: u64 = 500;

#[derive(Clone)]
enum Part {
    Mesh(Mesh),
    Tuple(Option<String>, Vec<i64>),
}

fn some_ranks(rng: &mut Rng, world: u32, count: usize) -> Vec<i64> {
    let mut ranks: Vec<i64> = (0..world.into()).collect();
    rng.shuffle(&mut ranks);
    ranks.truncate(count);
    ranks
}

fn random_parts(rng: &mut Rng, world: u32) -> Vec<(Part, bool)> {
    let part = |rng: &mut Rng| {
        let (rows, columns) = (rng.i64(1..4), rng.i64(1..4));
        if rng.u8(..4) == 0 && rows * columns <= world.into() {
            let ranks = some_ranks(rng, world, (rows * columns) as usize);
            let axes = [("a".into(), rows), ("b".into(), columns)];
            return Part::Mesh(Mesh::new(&axes, Some(&ranks)).unwrap());
        }
        let label = rng.choice([None, None, Some("a"), Some("c")]).unwrap();
        let count = rng.usize(1..=world.min(4) as usize);
        Part::Tuple(label.map(String::from), some_ranks(rng, world, count))
    };
    (0..rng.usize(..12))
        .map(|_| (part(rng), rng.u8(..5) == 0))
        .collect()
}

fn layout_of(parts: &[(Part, bool)]) -> Layout {
    let mut layout = Layout::default();
    for (part, host_only) in parts.iter().cloned() {
        match part {
            Part::Mesh(mesh) => layout.add_mesh(mesh, host_only),
            Part::Tuple(label, ranks) => layout.add_tuple(label, &ranks, host_only).unwrap(),
        }
    }
    layout
}

fn mesh(sizes: &[i64]) -> Layout {
    let axes: Vec<_> = (0..)
        .zip(sizes)
        .map(|(i, &n)| (format!("x{i}"), n))
        .collect();
    layout_of(&[(Part::Mesh(Mesh::new(&axes, None).unwrap()), false)])
}

fn fresh_plans(layout: &Layout, world: u32) -> Vec<Plan> {
    let plan = |rank| Plan::for_rank(layout, rank, false, &Occurrences::default());
    (0..world).map(plan).collect()
}

/// How many rounds it takes if each group blocks until all its members have reached it.
fn rounds(plans: &[Plan]) -> Option<usize> {
    let mut queues: Vec<VecDeque<_>> = plans.iter().map(|p| p.groups.iter().collect()).collect();
    for round in 0.. {
        let fronts: Vec<_> = queues.iter().map(|queue| queue.front().copied()).collect();
        if fronts.iter().all(Option::is_none) {
            return Some(round);
        }
        let mut moved = false;
        for (queue, front) in queues.iter_mut().zip(&fronts) {
            if front.is_some_and(|g| g.entry.ranks.iter().all(|&r| fronts[r as usize] == *front)) {
                moved = queue.pop_front().is_some();
            }
        }
        if !moved {
            break;
        }
    }
    None
}

#[test]
fn members_agree_on_names_and_no_two_groups_share_one() {
    for seed in 0..SEEDS {
        let mut rng = Rng::with_seed(seed);
        let world = rng.u32(1..10);
        let mut counts = vec![Occurrences::default(); world as usize];
        let mut holders: BTreeMap<String, (_, BTreeSet<u32>)> = BTreeMap::new();
        for call in 0..3 {
            let (mut parts, mixed) = (random_parts(&mut rng, world), rng.bool());
            for (rank, counts) in (0..).zip(&mut counts) {
                rng.shuffle(&mut parts);
                let plan = Plan::for_rank(&layout_of(&parts), rank, mixed, counts);
                counts.commit(&plan);
                for group in plan.groups {
                    assert_eq!(group.name, group_name(&group.entry.ranks, group.occurrence));
                    for (name, is_twin) in [(Some(group.name), false), (group.twin, true)] {
                        let Some(name) = name else { continue };
                        let identity = (call, group.entry.clone(), is_twin);
                        let held = holders.entry(name).or_insert((identity.clone(), [].into()));
                        assert_eq!(held.0, identity, "seed {seed}: two groups share a name");
                        held.1.insert(rank);
                    }
                }
            }
        }
        for ((_, entry, _), ranks) in holders.into_values() {
            assert_eq!(
                Vec::from_iter(ranks),
                ranks::sorted(&entry.ranks),
                "seed {seed}"
            );
        }
    }
}

#[test]
fn the_connection_order_has_no_wait_cycle() {
    for seed in 0..SEEDS {
        let mut rng = Rng::with_seed(seed);
        let world = rng.u32(1..10);
        let plans = fresh_plans(&layout_of(&random_parts(&mut rng, world)), world);
        assert!(rounds(&plans).is_some(), "seed {seed}");
    }
}

#[test]
fn a_mesh_connects_in_one_round_per_axis() {
    assert_eq!(rounds(&fresh_plans(&mesh(&[4, 3, 5]), 60)), Some(3));
}

#[test]
fn a_ranks_plan_is_its_part_of_the_whole() {
    for seed in 0..SEEDS {
        let mut rng = Rng::with_seed(seed);
        let world = rng.u32(1..10);
        let layout = layout_of(&random_parts(&mut rng, world));
        let whole = Plan::for_all(&layout, false, &Occurrences::default());
        for (rank, plan) in (0..).zip(fresh_plans(&layout, world)) {
            let own = whole
                .groups
                .iter()
                .filter(|g| g.entry.ranks.contains(&rank));
            assert!(own.eq(&plan.groups), "seed {seed}");
        }
    }
}

#[test]
fn terms_ignore_the_order_of_entries_and_nothing_else() {
    for seed in 0..SEEDS {
        let mut rng = Rng::with_seed(seed);
        let mut parts = random_parts(&mut rng, 8);
        let terms = Terms::new(&[], &layout_of(&parts));
        rng.shuffle(&mut parts);
        assert_eq!(terms, Terms::new(&[], &layout_of(&parts)), "seed {seed}");
        parts.push((Part::Tuple(Some("new".into()), vec![0]), false));
        assert_ne!(terms, Terms::new(&[], &layout_of(&parts)), "seed {seed}");
    }
}

#[test]
fn occurrences_follow_label_then_tuple_with_the_twin_second() {
    let tuple =
        |label: Option<&str>, ranks: [i64; 2]| Part::Tuple(label.map(Into::into), ranks.into());
    let layout = layout_of(&[
        (tuple(Some("tp"), [0, 1]), false),
        (tuple(Some("sp"), [1, 0]), true),
        (tuple(Some("sp"), [0, 1]), false),
        (tuple(None, [0, 1]), false),
        (tuple(None, [0, 1]), true),
    ]);
    let plan = &fresh_plans(&layout, 2)[0];
    let found: Vec<_> = plan
        .groups
        .iter()
        .map(|g| (g.entry.to_string(), g.occurrence))
        .collect();
    let expected = [
        ("(0, 1)", 0),
        ("\"sp\" (0, 1)", 2),
        ("\"sp\" (1, 0)", 4),
        ("\"tp\" (0, 1)", 5),
    ];
    assert_eq!(found, expected.map(|(text, n)| (text.to_owned(), n)));
    assert_eq!(plan.groups[0].twin, Some(group_name(&[0, 1], 1)));
    assert_eq!(plan.groups[2].twin, None);
}

#[test]
fn the_last_axis_varies_fastest() {
    let lines: Vec<_> = mesh(&[2, 3])
        .groups_of(4)
        .into_iter()
        .map(|e| e.ranks)
        .collect();
    assert_eq!(lines, [vec![1, 4], vec![3, 4, 5]]);
}

#[test]
fn a_large_world_prefetches_only_its_neighbours() {
    let exchange = Exchange::new(0, &[Members::World(100)], Mode::Auto, 64);
    let peers = [1, 2, 4, 8, 16, 32, 36, 64, 68, 84, 92, 96, 98, 99];
    assert_eq!(exchange.wanted, peers.map(|peer| (AddressSet::Later, peer)));
}

#[test]
fn long_rank_lists_are_compressed() {
    let run: Vec<u32> = [3].into_iter().chain(512..1024).collect();
    assert_eq!(ranks::phrase(&run), "ranks 3, 512-1023");
    let evens: Vec<u32> = (0..100_000).step_by(2).collect();
    assert_eq!(
        ranks::phrase(&evens),
        "ranks 0, 2, 4, 6, 8, 10, 12, 14 and 49992 more"
    );
}
