//! Runs check-in machines against an in-memory store, on a simulated clock.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::time::Duration;

use super::{Config, Epoch, Machine, Outcome, Reply, Request};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Fault {
    Crash,
    Freeze(Duration),
    Abort,
    /// Every later attempt to connect fails.
    BadLink,
}

/// What one process did.
#[derive(Debug, Clone, Default)]
pub struct Trace {
    pub process: usize,
    /// `None` if it crashed first.
    pub outcome: Option<Outcome>,
    pub epoch: Option<Epoch>,
    /// How long it ran.
    pub elapsed: Duration,
    /// The addresses that it was told to connect to, if `Simulation::keep_addresses`.
    pub connected_to: Vec<Vec<u8>>,
    pub logs: Vec<String>,
    /// As a `TCPStore` would count them: a read of several keys first waits for them.
    pub requests: u64,
    /// Requests that the store answers.
    pub round_trips: u64,
    /// Keys and values, in both directions.
    pub bytes: u64,
}

struct Process {
    machine: Machine,
    start: Duration,
    /// Strikes when so many steps have been taken.
    fault: Option<(u64, Fault)>,
    steps: u64,
    /// The request on its way to the store.
    pending: Option<Request>,
    /// The addresses that it has read, until it connects.
    fetched: Vec<Vec<u8>>,
    /// The key that its first connection is blocked on, and whether that has appeared since.
    blocked: Option<(String, bool)>,
    /// Whether it is asleep in a `Wait`, and so must be woken by a write.
    parked: bool,
    /// Only the latest event of a process counts.
    event: u64,
    trace: Trace,
}

pub struct Simulation<Latency> {
    pub store: HashMap<String, Vec<u8>>,
    pub now: Duration,
    /// Whether traces hold the addresses connected to, and reading them takes time.
    pub keep_addresses: bool,
    latency: Latency,
    processes: Vec<Option<Box<Process>>>,
    waiters: HashMap<String, Vec<usize>>,
    events: BinaryHeap<Reverse<(Duration, u64, usize)>>,
    event_count: u64,
}

impl<Latency: FnMut() -> Duration> Simulation<Latency> {
    /// `latency` gives the time that each request takes.
    pub fn new(latency: Latency) -> Self {
        Self {
            store: HashMap::new(),
            now: Duration::ZERO,
            keep_addresses: false,
            latency,
            processes: Vec::new(),
            waiters: HashMap::new(),
            events: BinaryHeap::new(),
            event_count: 0,
        }
    }

    /// Starts a process after `delay`, and returns its number.
    pub fn spawn(&mut self, config: Config, delay: Duration, fault: Option<(u64, Fault)>) -> usize {
        let id = self.processes.len();
        let mut process = Box::new(Process {
            machine: Machine::new(config),
            start: self.now + delay,
            fault,
            steps: 0,
            pending: None,
            fetched: Vec::new(),
            blocked: None,
            parked: false,
            event: 0,
            trace: Trace {
                process: id,
                ..Trace::default()
            },
        });
        self.schedule(&mut process, self.now + delay);
        self.processes.push(Some(process));
        id
    }

    /// Runs until some process ends. `None` when none is left.
    pub fn next_exit(&mut self) -> Option<Trace> {
        while let Some(Reverse((time, event, id))) = self.events.pop() {
            let Some(mut process) = self.processes[id].take_if(|p| p.event == event) else {
                continue;
            };
            self.now = time;
            if !self.step(&mut process) {
                return Some(Trace {
                    outcome: process.machine.outcome(),
                    epoch: process.machine.epoch(),
                    elapsed: self.now - process.start,
                    ..process.trace
                });
            }
            self.processes[id] = Some(process);
        }
        None
    }

    /// Serves the pending request and takes the next. False if the process has ended.
    fn step(&mut self, process: &mut Process) -> bool {
        let reply = match process.pending.take() {
            Some(request) => match self.serve(process, request) {
                None => return true,
                reply => reply,
            },
            None => None,
        };
        let mut delay = (self.latency)();
        match &process.fault {
            Some((step, Fault::Crash)) if *step == process.steps => return false,
            Some((step, Fault::Freeze(length))) if *step == process.steps => delay += *length,
            Some((step, Fault::Abort)) if *step == process.steps => {
                process.machine.abort("simulated failure".into());
            }
            _ => {}
        }
        process.steps += 1;
        process.pending = process.machine.resume(self.now - process.start, reply);
        match &process.pending {
            None => {
                assert!(process.blocked.is_none(), "a connection was left blocked");
                return false;
            }
            Some(Request::Sleep { until }) => {
                delay = delay.max((process.start + *until).saturating_sub(self.now));
            }
            // Served at once, so that not every rank of a large world holds its addresses together.
            Some(Request::Fetch { .. } | Request::Connect { .. }) if !self.keep_addresses => {
                return self.step(process);
            }
            Some(_) => {}
        }
        self.schedule(process, self.now + delay);
        true
    }

    /// `None` if the process has to wait.
    fn serve(&mut self, process: &mut Process, request: Request) -> Option<Reply> {
        if let (
            Request::Set { key, .. } | Request::Append { key, .. } | Request::SetOnce { key, .. },
            Some((blocked_on, appeared)),
        ) = (&request, &mut process.blocked)
        {
            *appeared |= key == blocked_on;
        }
        let trace = &mut process.trace;
        let mut charge = |requests, round_trips, bytes: usize| {
            trace.requests += requests;
            trace.round_trips += round_trips;
            trace.bytes += bytes as u64;
        };
        Some(match request {
            Request::Exists { key } => {
                charge(1, 1, key.len() + 1);
                Reply::Number(self.store.contains_key(&key).into())
            }
            Request::Peek { key } => {
                if !self.store.contains_key(&key) {
                    self.wake(&key);
                }
                let value = self.store.get(&key).cloned();
                charge(1, 1, key.len() + value.as_ref().map_or(0, Vec::len));
                Reply::Value(value)
            }
            Request::Fetch { keys } => {
                let values = keys.iter().map(|key| self.store.get(key).cloned());
                let values: Vec<Vec<u8>> = values.map(Option::unwrap_or_default).collect();
                let key_bytes: usize = keys.iter().map(String::len).sum();
                charge(
                    2,
                    2,
                    2 * key_bytes + values.iter().map(Vec::len).sum::<usize>(),
                );
                process.fetched = values;
                Reply::Done
            }
            Request::Set { key, value } => {
                charge(1, 0, key.len() + value.len());
                *self.entry(key) = value;
                Reply::Done
            }
            Request::Append { key, value } => {
                charge(1, 0, key.len() + value.len());
                self.entry(key).extend(value);
                Reply::Done
            }
            Request::SetOnce { key, value } => {
                charge(1, 1, key.len() + 2 * value.len());
                let held = self.entry(key);
                if held.is_empty() {
                    *held = value;
                }
                Reply::Value(Some(held.clone()))
            }
            Request::Add { key, amount } => {
                charge(1, 1, key.len() + 16);
                let held = self.entry(key);
                let sum = held.first_chunk().map_or(0, |&b| i64::from_le_bytes(b)) + amount;
                *held = sum.to_le_bytes().into();
                Reply::Number(sum)
            }
            Request::Delete { key } => {
                charge(1, 1, key.len() + 8);
                self.store.remove(&key);
                Reply::Done
            }
            Request::Wait { key, until } => {
                if process.blocked.is_none() {
                    charge(1, 1, key.len());
                }
                return self.wait(process, key, until);
            }
            Request::Connect { .. } => {
                let addresses = std::mem::take(&mut process.fetched);
                if self.keep_addresses {
                    trace.connected_to = addresses;
                }
                match process.fault {
                    Some((_, Fault::BadLink)) => Reply::Failed("simulated bad link".into()),
                    _ => Reply::Done,
                }
            }
            Request::Sleep { .. } => Reply::Done,
            Request::Log { message } => {
                trace.logs.push(message);
                Reply::Done
            }
        })
    }

    fn wait(&mut self, process: &mut Process, key: String, until: Duration) -> Option<Reply> {
        let (blocked_on, appeared) = process.blocked.get_or_insert_with(|| {
            let exists = self.store.contains_key(&key);
            if !exists {
                self.waiters
                    .entry(key.clone())
                    .or_default()
                    .push(process.trace.process);
            }
            (key.clone(), exists)
        });
        assert_eq!(*blocked_on, key, "one connection cannot wait for two keys");
        process.parked = false;
        if *appeared {
            process.blocked = None;
            return Some(Reply::Done);
        }
        if self.now >= process.start + until {
            return Some(Reply::Late);
        }
        process.parked = true;
        process.pending = Some(Request::Wait { key, until });
        self.schedule(process, process.start + until);
        None
    }

    /// The value under `key`, about to be written, which wakes those who wait for it.
    fn entry(&mut self, key: String) -> &mut Vec<u8> {
        self.wake(&key);
        self.store.entry(key).or_default()
    }

    fn wake(&mut self, key: &str) {
        for id in self.waiters.remove(key).unwrap_or_default() {
            let Some(mut process) = self.processes[id].take() else {
                continue;
            };
            process.blocked = Some((key.into(), true));
            if process.parked {
                let delay = (self.latency)();
                self.schedule(&mut process, self.now + delay);
            }
            self.processes[id] = Some(process);
        }
    }

    fn schedule(&mut self, process: &mut Process, time: Duration) {
        self.event_count += 1;
        process.event = self.event_count;
        self.events
            .push(Reverse((time, process.event, process.trace.process)));
    }
}
