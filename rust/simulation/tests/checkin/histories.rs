//! Random histories of troubled jobs on one store.

use std::collections::HashMap;
use std::time::Duration;

use fastrand::Rng;
use rankgroups_core::Rank;
use rankgroups_core::checkin::{
    Epoch, FailureKind, Handed, HeldGroup, Holdings, Keys, Outcome, Request,
};
use rankgroups_core::exchange::AddressSet;
use rankgroups_simulation::{Fault, Simulation, Trace};

use crate::{DEADLINE, drain, further_store, member, terms};

const SCHEDULES: u64 = 20_000;
/// How long a member may stay past its deadline, to diagnose and to see its peers off.
const OVERRUN: Duration = Duration::from_secs(5);

/// How a later call of a world of ours is made.
#[derive(Clone, Copy)]
struct Later {
    all_or_nothing: bool,
    has_further_store: bool,
}

/// An outcome without what a suspended member adds about itself.
fn shared_part(outcome: &Outcome) -> Outcome {
    outcome.clone().map_err(|mut failure| {
        let end = failure.message.find("\n  This process, rank");
        failure.message.truncate(end.unwrap_or(usize::MAX));
        failure
    })
}

fn the_world(size: u32) -> HeldGroup {
    HeldGroup {
        name: "0".into(),
        ranks: (0..size).collect(),
        state: Some("released".into()),
        recipe: "its recipe".into(),
    }
}

/// One seeded history: troubled jobs, then a healthy one, all on one store.
struct History {
    seed: u64,
    rng: Rng,
    simulation: Simulation<Box<dyn FnMut() -> Duration>>,
    size: u32,
    makes_world: bool,
    /// Whether most processes had the world before, and the others take the places of dead ones.
    is_resumed: bool,
    later: Option<Later>,
    world: Epoch,
    carries: bool,
    /// Where addresses lie: on-demand groups' outlive the call.
    set: AddressSet,
    /// By process number.
    started: Vec<(Request, Option<Fault>)>,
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
        let makes_world = rng.bool();
        let later = Later {
            all_or_nothing: rng.bool(),
            has_further_store: rng.bool(),
        };
        Self {
            seed,
            set: rng.choice([AddressSet::Now, AddressSet::Later]).unwrap(),
            size: rng.u32(1..6),
            makes_world,
            is_resumed: makes_world && rng.bool(),
            later: (!makes_world && rng.bool()).then_some(later),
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
        let request = Request {
            wanted: peers.map(|peer| (self.set, peer)).collect(),
            makes_world: self.makes_world,
            holdings: (self.is_resumed && rng.u8(..4) > 0).then(|| {
                Holdings {
                    groups: vec![the_world(self.size)],
                    ..Holdings::default()
                }
                .into()
            }),
            failed_epoch: avoid,
            keys: match self.later {
                Some(_) => Keys::in_world(self.world, "call"),
                None => Keys::new("world"),
            },
            all_or_nothing: self.later.is_none_or(|later| later.all_or_nothing),
            servers: self
                .later
                .iter()
                .filter(|later| later.has_further_store)
                .map(|_| further_store())
                .collect(),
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
        let strike = fault.clone().map(|fault| (rng.u64(..28), fault));
        self.simulation.spawn(request.clone(), delay, strike);
        self.started.push((request, fault));
    }

    /// A world's call is made again only if it has committed nowhere, and one of torch's never.
    fn move_on(&mut self) {
        let committed = |trace: &Trace| trace.outcome == Some(Ok(()));
        self.world += u64::from(self.has_one_try() || self.traces.iter().any(committed));
    }

    fn has_one_try(&self) -> bool {
        self.later.is_some_and(|later| !later.all_or_nothing)
    }

    fn troubled_job(&mut self) {
        self.move_on();
        // Only the processes that made a world know its keys.
        let most = if self.later.is_some() { 1 } else { 2 };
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
            let can_retry =
                (trace.outcome.is_some() || self.later.is_none()) && !self.has_one_try();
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
            let (request, fault) = &self.started[trace.process];
            let paused = match fault {
                Some(Fault::Pause(length)) => *length,
                _ => Duration::ZERO,
            };
            assert!(
                trace.elapsed < DEADLINE + OVERRUN + paused,
                "seed {seed}: overran the deadline"
            );
            assert!(!trace.lost_the_store, "seed {seed}: blamed a healthy store");
            for (address, &(_, rank)) in trace.connected_to.iter().zip(&request.wanted) {
                let Some(&id) = address.first_chunk() else {
                    continue;
                };
                let peer = u64::from_le_bytes(id) as usize;
                let (theirs, _) = &self.started[peer];
                assert_eq!(
                    (theirs.rank, &theirs.terms),
                    (rank, &request.terms),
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
                (Some(Ok(())), _) if !request.all_or_nothing => {}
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
                    .entry((trace.epoch, request.rank))
                    .or_insert(trace.process);
                assert_eq!(
                    seated, trace.process,
                    "seed {seed}: two processes held one rank"
                );
            }
        }
        for trace in self.traces.iter().filter(|t| t.outcome == Some(Ok(()))) {
            let told = trace.resumption.as_ref().map(|own| &own.new);
            let is_new = |rank| {
                told.is_none_or(|runs| runs.iter().any(|run| (run.0..=run.1).contains(&rank)))
            };
            // A member that has crashed in a call that connects nothing has left no trace.
            for rank in 0..self.size {
                if let Some(&process) = seats.get(&(trace.epoch, rank)) {
                    let holdings = &self.started[process].0.holdings;
                    assert_eq!(is_new(rank), holdings.is_none(), "seed {seed}: who is new");
                }
            }
            let is_joining = told.is_some() && is_new(self.started[trace.process].0.rank);
            let handed = is_joining.then(|| Handed::Group(the_world(self.size)));
            assert_eq!(
                trace.handed,
                Vec::from_iter(handed),
                "seed {seed}: the hand-over"
            );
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
    let later = Some(Later {
        all_or_nothing: true,
        has_further_store: false,
    });
    for (makes_world, later, most) in [(true, None, 12 + 4), (false, None, 0), (false, later, 0)] {
        let mut history = History::new(1);
        history.later = later;
        (history.size, history.makes_world, history.set) = (4, makes_world, AddressSet::Now);
        for _ in 0..200 {
            history.healthy_job();
            let mut keys: Vec<_> = history.simulation.store.values.keys().collect();
            // All slow later calls are listed in this one key.
            keys.retain(|key| makes_world || *key != "rankgroups/waiters");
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
