//! The check-in protocol under simulated crashes, delays, duplicates, retries and stale stores.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use rankgroups_core::checkin::simulation::{Fault, Simulation, Trace};
use rankgroups_core::checkin::{
    Config, Epoch, Failure, FailureKind, Identity, Keys, Leases, Terms,
};
use rankgroups_core::exchange::Shelf;
use rankgroups_core::{Layout, Members, Rank};

const SCHEDULES: u64 = 20_000;
const DEADLINE: Duration = Duration::from_secs(8);
/// How long a member may stay past its deadline, to diagnose and to see its peers off.
const OVERRUN: Duration = Duration::from_secs(5);

fn terms(engine: &str) -> Arc<Terms> {
    Arc::new(Terms::new(
        &[("engine".into(), engine.into())],
        &Layout::default(),
    ))
}

/// A member whose address is its `id`, and that reads nobody's.
fn member(size: u32, rank: Rank, id: u64, terms: &Arc<Terms>) -> Config {
    Config {
        keys: Keys::new("world"),
        members: Members::World(size),
        rank,
        subject: "init_dist".into(),
        terms: terms.clone(),
        layout: None,
        identity: Identity {
            host: format!("node{}", rank / 8),
            pid: id as u32,
            ..Identity::default()
        },
        store: "node0:29500".into(),
        nonce: id,
        avoid: None,
        started: Duration::ZERO,
        deadline: DEADLINE,
        recurring: true,
        hosts_store: rank == 0,
        addresses: vec![(Shelf::Now, id.to_le_bytes().into())],
        wanted: Vec::new(),
        leases: Leases::default(),
    }
}

fn steady() -> Simulation<impl FnMut() -> Duration> {
    Simulation::new(|| Duration::from_micros(100))
}

fn drain(simulation: &mut Simulation<impl FnMut() -> Duration>) -> Vec<Trace> {
    std::iter::from_fn(|| simulation.next_exit()).collect()
}

fn failure(trace: &Trace) -> &Failure {
    trace.outcome.as_ref().unwrap().as_ref().unwrap_err()
}

/// One seeded history: troubled jobs, then a healthy one, all on one store.
struct History {
    seed: u64,
    rng: Rng,
    simulation: Simulation<Box<dyn FnMut() -> Duration>>,
    size: u32,
    recurring: bool,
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
        Self {
            seed,
            size: rng.u32(1..6),
            recurring: rng.bool(),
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
            wanted: peers.map(|peer| (Shelf::Now, peer)).collect(),
            recurring: self.recurring,
            avoid,
            ..member(self.size, rank, self.started.len() as u64, &terms(engine))
        };
        let latest = rng.choice(if troubled {
            [1, 50, 3_000, 12_000]
        } else {
            [1, 50, 500, 4_000]
        });
        let delay = Duration::from_millis(rng.u64(..=latest.unwrap()));
        let freeze = Fault::Freeze(Duration::from_millis(rng.u64(..20_000)));
        let faults = [
            Fault::Crash,
            Fault::Crash,
            freeze,
            Fault::Abort,
            Fault::BadLink,
        ];
        let fault = rng.choice(faults).filter(|_| troubled && rng.u8(..4) == 0);
        let strike = fault.clone().map(|fault| (rng.u64(..26), fault));
        self.simulation.spawn(config.clone(), delay, strike);
        self.started.push((config, fault));
    }

    fn troubled_job(&mut self) {
        for rank in 0..self.size {
            for _ in 0..self
                .rng
                .choice([0, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 2])
                .unwrap()
            {
                self.start(rank, true, None);
            }
        }
        let mut retries = self.rng.u32(..2 * self.size);
        while let Some(trace) = self.simulation.next_exit() {
            if retries > 0 && trace.outcome != Some(Ok(())) {
                retries -= 1;
                let avoid = trace.epoch.filter(|_| trace.outcome.is_some());
                self.start(self.started[trace.process].0.rank, true, avoid);
            }
            self.traces.push(trace);
        }
    }

    fn healthy_job(&mut self) {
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
            if !matches!(fault, Some(Fault::Freeze(_))) {
                assert!(
                    trace.elapsed < DEADLINE + OVERRUN,
                    "seed {seed}: overran the deadline"
                );
            }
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
                (Some(outcome), Some(epoch)) => {
                    let first = *outcomes.entry(epoch).or_insert(outcome);
                    assert_eq!(first, outcome, "seed {seed}: members disagreed");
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
    // A world leaves its ten shared keys, and an address per rank, until the next replaces them.
    for (recurring, most) in [(true, 10 + 4), (false, 0)] {
        let mut history = History::new(1);
        (history.size, history.recurring) = (4, recurring);
        for _ in 0..200 {
            history.healthy_job();
            let keys: Vec<_> = history.simulation.store.keys().collect();
            assert!(keys.len() <= most, "{keys:?}");
        }
    }
}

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
                .map(|t| t.round_trips)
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
            deadline: Duration::from_secs(60),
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
    assert!(traces.iter().filter(|trace| trace.bytes > 100_000).count() <= 2);
    assert!(
        traces[0]
            .logs
            .iter()
            .any(|line| line.contains("ranks 512-1023"))
    );
}

#[test]
fn a_failure_reaches_a_peer_that_comes_just_after_it() {
    let (mut simulation, terms) = (steady(), terms("native"));
    for (rank, delay, fault) in [
        (0, 0, None),
        (1, 10, Some((0, Fault::Abort))),
        (2, 1_500, None),
    ] {
        let config = member(3, rank, rank.into(), &terms);
        simulation.spawn(config, Duration::from_millis(delay), fault);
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
fn any_damage_to_any_value_ends_in_an_outcome() {
    for seed in 0..2_000 {
        let mut history = History::new(seed);
        history.troubled_job();
        let mut keys: Vec<String> = history.simulation.store.keys().cloned().collect();
        keys.sort();
        for key in keys
            .iter()
            .filter(|key| !key.ends_with("Tickets") && !key.ends_with("Tally"))
        {
            let value = history.simulation.store.get_mut(key).unwrap();
            match history.rng.u8(..3) {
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
