//! Random histories of troubled jobs on one store.

use std::collections::HashMap;
use std::time::Duration;

use fastrand::Rng;
use rankgroups_core::Rank;
use rankgroups_core::checkin::simulation::{Fault, Simulation, Trace};
use rankgroups_core::checkin::{Config, Epoch, FailureKind, Keys, Leases, Outcome, Quick};
use rankgroups_core::exchange::Shelf;

use crate::{DEADLINE, drain, member, steady, terms};

const SCHEDULES: u64 = 20_000;
/// How long a member may stay past its deadline, to diagnose and to see its peers off.
const OVERRUN: Duration = Duration::from_secs(5);

/// An outcome without what a suspended member adds about itself.
fn shared_part(outcome: &Outcome) -> Outcome {
    outcome.clone().map_err(|mut failure| {
        let end = failure.message.find("\n  This process, rank");
        failure.message.truncate(end.unwrap_or(usize::MAX));
        failure
    })
}

/// One seeded history: troubled jobs, then a healthy one, all on one store.
struct History {
    seed: u64,
    rng: Rng,
    simulation: Simulation<Box<dyn FnMut() -> Duration>>,
    size: u32,
    recurring: bool,
    /// For a later call of a world of ours.
    quick: Option<Quick>,
    world: Epoch,
    carries: bool,
    /// Where addresses lie: on-demand groups' outlive the call.
    shelf: Shelf,
    /// By process number.
    started: Vec<(Config, Option<Fault>)>,
    traces: Vec<Trace>,
}

impl History {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let (mut jitter, scale) = (rng.fork(), rng.choice([100, 2_000, 20_000]).unwrap());
        let latency: Box<dyn FnMut() -> Duration> =
            Box::new(move || Duration::from_micros(jitter.u64(1..scale)));
        let mut simulation = Simulation::new(latency);
        simulation.keep_addresses = true;
        simulation.firewall = rng.u8(..4) == 0;
        let recurring = rng.bool();
        let quick = Quick {
            commits: rng.bool(),
            on_further_store: rng.bool(),
        };
        Self {
            seed,
            shelf: rng.choice([Shelf::Now, Shelf::Later]).unwrap(),
            size: rng.u32(1..6),
            recurring,
            quick: (!recurring && rng.bool()).then_some(quick),
            world: 0,
            carries: rng.bool(),
            rng,
            simulation,
            started: Vec::new(),
            traces: Vec::new(),
        }
    }

    fn start(&mut self, rank: Rank, troubled: bool, avoid: Option<Epoch>) {
        let rng = &mut self.rng;
        let engine = if troubled && rng.u8(..30) == 0 {
            "torch"
        } else {
            "native"
        };
        let peers = (0..self.size).filter(|&peer| peer != rank);
        let config = Config {
            wanted: peers.map(|peer| (self.shelf, peer)).collect(),
            addresses: vec![(self.shelf, self.started.len().to_le_bytes().into())],
            recurring: self.recurring,
            avoid,
            keys: match self.quick {
                Some(_) => Keys::in_world(self.world, "call"),
                None => Keys::new("world"),
            },
            quick: self.quick.filter(|_| avoid.is_none()),
            carries: self.carries,
            ..member(self.size, rank, self.started.len() as u64, &terms(engine))
        };
        let latest = rng.choice(if troubled {
            [1, 50, 3_000, 12_000]
        } else {
            [1, 50, 500, 4_000]
        });
        let delay = Duration::from_millis(rng.u64(..=latest.unwrap()));
        let length = Duration::from_millis(rng.u64(..20_000));
        let faults = [
            Fault::Crash,
            Fault::Crash,
            Fault::Pause(length),
            Fault::Pause(length),
            Fault::SlowLink(length),
            Fault::Abort,
            Fault::BadLink,
        ];
        let fault = rng.choice(faults).filter(|_| troubled && rng.u8(..4) == 0);
        let strike = fault.clone().map(|fault| (rng.u64(..26), fault));
        self.simulation.spawn(config.clone(), delay, strike);
        self.started.push((config, fault));
    }

    /// A world's call is made again only if it has committed nowhere.
    fn move_on(&mut self) {
        let committed = |trace: &Trace| trace.outcome == Some(Ok(()));
        self.world += u64::from(self.traces.iter().any(committed));
    }

    fn troubled_job(&mut self) {
        self.move_on();
        // Only the processes that made a world know its keys.
        let most = if self.quick.is_some() { 1 } else { 2 };
        for rank in 0..self.size {
            for _ in 0..self
                .rng
                .choice([0, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, most])
                .unwrap()
            {
                self.start(rank, true, None);
            }
        }
        let mut retries = self.rng.u32(..2 * self.size);
        while let Some(trace) = self.simulation.next_exit() {
            let can_retry = trace.outcome.is_some() || self.quick.is_none();
            if retries > 0 && can_retry && trace.outcome != Some(Ok(())) {
                retries -= 1;
                let avoid = trace.epoch.filter(|_| trace.outcome.is_some());
                self.start(self.started[trace.process].0.rank, true, avoid);
            }
            self.traces.push(trace);
        }
    }

    fn healthy_job(&mut self) {
        self.move_on();
        for rank in 0..self.size {
            self.start(rank, false, None);
        }
        for trace in drain(&mut self.simulation) {
            assert_eq!(
                trace.outcome,
                Some(Ok(())),
                "seed {}: a healthy job failed",
                self.seed
            );
            self.traces.push(trace);
        }
    }

    fn check(&self) {
        let seed = self.seed;
        let by_process: HashMap<usize, &Trace> =
            self.traces.iter().map(|t| (t.process, t)).collect();
        let mut outcomes = HashMap::new();
        let mut seats = HashMap::new();
        for trace in &self.traces {
            let (config, fault) = &self.started[trace.process];
            let paused = match fault {
                Some(Fault::Pause(length)) => *length,
                _ => Duration::ZERO,
            };
            assert!(
                trace.elapsed < DEADLINE + OVERRUN + paused,
                "seed {seed}: overran the deadline"
            );
            assert!(!trace.lost_the_store, "seed {seed}: blamed a healthy store");
            for (address, &(_, rank)) in trace.connected_to.iter().zip(&config.wanted) {
                let Some(&id) = address.first_chunk() else {
                    continue;
                };
                let peer = u64::from_le_bytes(id) as usize;
                let (theirs, _) = &self.started[peer];
                assert_eq!(
                    (theirs.rank, &theirs.terms),
                    (rank, &config.terms),
                    "seed {seed}"
                );
                if trace.outcome == Some(Ok(())) {
                    assert_eq!(
                        by_process[&peer].epoch, trace.epoch,
                        "seed {seed}: attempts mixed"
                    );
                    let seated = *seats.entry((trace.epoch, rank)).or_insert(peer);
                    assert_eq!(seated, peer, "seed {seed}: two processes held one rank");
                }
            }
            match (&trace.outcome, trace.epoch) {
                (Some(Err(failure)), _) if failure.kind == FailureKind::Replaced => {}
                // Without a commit, a member that has connected owes nothing to those that fail.
                (Some(Ok(())), _) if config.quick.is_some_and(|quick| !quick.commits) => {}
                (Some(outcome), Some(epoch)) => {
                    let first = outcomes.entry(epoch).or_insert(shared_part(outcome));
                    assert_eq!(
                        *first,
                        shared_part(outcome),
                        "seed {seed}: members disagreed"
                    );
                }
                _ => {}
            }
            if trace.outcome == Some(Ok(())) {
                let seated = *seats
                    .entry((trace.epoch, config.rank))
                    .or_insert(trace.process);
                assert_eq!(
                    seated, trace.process,
                    "seed {seed}: two processes held one rank"
                );
            }
        }
    }
}

#[test]
fn attempts_never_mix_members_agree_and_a_healthy_job_finishes() {
    let mut endings = HashMap::new();
    for seed in 0..SCHEDULES {
        let mut history = History::new(seed);
        for _ in 0..history.rng.u8(1..4) {
            history.troubled_job();
        }
        history.healthy_job();
        history.check();
        for trace in history.traces {
            let kind = trace
                .outcome
                .map(|o| o.map_err(|f| std::mem::discriminant(&f.kind)));
            *endings.entry(kind).or_insert(0) += 1;
        }
    }
    // Crash, commit, mismatch, timeout, failed peer and replaced: the schedules reach them all.
    assert_eq!(endings.values().filter(|&&count| count > 100).count(), 6);
}

#[test]
fn finished_attempts_leave_no_pile_of_keys() {
    // A world leaves twelve shared keys, and an address per rank, until the next replaces them.
    let quick = Some(Quick {
        commits: true,
        on_further_store: false,
    });
    for (recurring, quick, most) in [(true, None, 12 + 4), (false, None, 0), (false, quick, 0)] {
        let mut history = History::new(1);
        history.quick = quick;
        (history.size, history.recurring, history.shelf) = (4, recurring, Shelf::Now);
        for _ in 0..200 {
            history.healthy_job();
            let mut keys: Vec<_> = history.simulation.store.values.keys().collect();
            // All slow later calls are listed in this one key.
            keys.retain(|key| recurring || *key != "rankgroups/waiters");
            assert!(keys.len() <= most, "{keys:?}");
        }
    }
}

#[test]
fn any_damage_to_any_value_ends_in_an_outcome() {
    for seed in 0..2_000 {
        let mut history = History::new(seed);
        history.troubled_job();
        let mut keys: Vec<String> = history.simulation.store.values.keys().cloned().collect();
        keys.sort();
        for key in keys
            .iter()
            .filter(|key| !key.ends_with("Tickets") && !key.ends_with("Tally"))
        {
            let value = history.simulation.store.values.get_mut(key).unwrap();
            match history.rng.u8(..3) {
                _ if value.is_empty() => value.push(0),
                0 => value.truncate(history.rng.usize(..value.len())),
                1 => *history.rng.choice(value.iter_mut()).unwrap() ^= 0x10,
                _ => {}
            }
        }
        for rank in 0..history.size {
            history.start(rank, false, None);
        }
        assert!(
            drain(&mut history.simulation)
                .iter()
                .all(|t| t.outcome.is_some()),
            "seed {seed}"
        );
    }
}

#[test]
fn on_demand_addresses_stay_while_their_groups_live_and_no_longer() {
    let (mut simulation, terms) = (steady(), terms("native"));
    let mut rng = Rng::with_seed(7);
    for world in 1..20 {
        let mut live: Vec<Epoch> = Vec::new();
        for call in 0..rng.u64(1..12) {
            let (expired, kept) = live.iter().partition(|_| rng.u8(..3) == 0);
            let (epoch, leases) = (
                world * 100 + call,
                Leases {
                    holder: world,
                    live: kept,
                    expired,
                },
            );
            for rank in 0..3 {
                let config = Config {
                    keys: match call {
                        0 => Keys::new("world"),
                        _ => Keys::in_world(world, &call.to_string()),
                    },
                    recurring: call == 0,
                    addresses: vec![(Shelf::Later, vec![1])],
                    leases: leases.clone(),
                    ..member(3, rank, epoch, &terms)
                };
                simulation.spawn(config, Duration::from_millis(rng.u64(..5)), None);
            }
            assert!(
                drain(&mut simulation)
                    .iter()
                    .all(|t| t.outcome == Some(Ok(())))
            );
            live = leases.live;
            live.extend((call > 0).then_some(epoch));
            let keys = simulation.store.values.keys().cloned();
            let mut found: Vec<String> = keys.filter(|key| key.contains("/later/")).collect();
            found.sort();
            let epochs = std::iter::once(world * 100).chain(live.iter().copied());
            let shelves = epochs.map(|epoch| Keys::shelf(epoch, Shelf::Later));
            let expected =
                shelves.flat_map(|shelf| (0..3).map(move |rank| format!("{shelf}{rank}")));
            assert_eq!(found, Vec::from_iter(expected));
        }
    }
}
