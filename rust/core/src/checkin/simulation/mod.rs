//! Runs check-in machines as their driver would, against a store in memory, on a simulated clock.
//!
//! A process's number is its beacon's port. Where addresses are kept, it is also the first eight
//! bytes of each address that it publishes.

mod store;

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashSet};
use std::time::Duration;

use super::{
    Beacon, Config, Epoch, FailureKind, Machine, Outcome, Relay, Reply, Request, Server, Time,
};

pub use store::{Store, Traffic};

/// The driver notices no shorter pause.
const SHORTEST_SUSPENSION: Duration = Duration::from_secs(1);
/// How often a process that is connecting looks whether its peers have come.
const CONNECT_POLL: Duration = Duration::from_millis(50);

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Fault {
    Crash,
    /// The process stops with the store's answer in hand, and then goes on.
    Pause(Duration),
    Abort,
    /// The attempt to connect fails.
    BadLink,
    /// Connecting takes this long, in the first step.
    SlowLink(Duration),
    /// The first step fails after so long, for this reason.
    FailsAfter(Duration, &'static str),
}

/// What one process did.
#[derive(Debug, Clone, Default)]
pub struct Trace {
    pub process: usize,
    /// `None` if it crashed, or lost the store, first.
    pub outcome: Option<Outcome>,
    /// Whether it took the store, which never fails here, for lost.
    pub lost_the_store: bool,
    pub epoch: Option<Epoch>,
    pub servers: Vec<Server>,
    /// How long it ran.
    pub elapsed: Duration,
    /// The addresses that it was told to connect to, if `Simulation::keep_addresses`.
    pub connected_to: Vec<Vec<u8>>,
    pub logs: Vec<String>,
    pub traffic: Traffic,
    /// What it asked of further stores, which are not simulated.
    pub relay: Relay,
}

/// What a process does at its next event.
enum Next {
    Resume(Option<Reply>),
    Send(Request),
}

struct Process {
    machine: Machine,
    /// What it goes on with if its quick check-in does not succeed.
    full: Option<Config>,
    start: Duration,
    suspended: Duration,
    /// Strikes when so many steps have been taken.
    fault: Option<(u64, Fault)>,
    steps: u64,
    next: Next,
    /// The keys that its first connection is blocked on.
    blocked: Option<Vec<String>>,
    /// Whether it is asleep in that request, and so must be woken by a write.
    parked: bool,
    /// The addresses that it has read, until it connects.
    fetched: Vec<Vec<u8>>,
    /// When it began to connect.
    connecting: Option<Duration>,
    /// Only the latest event of a process counts.
    event: u64,
    trace: Trace,
}

impl Process {
    /// A time on the machine's clock, on the simulation's.
    fn at(&self, running: Duration) -> Duration {
        self.start + self.suspended + running
    }
}

pub struct Simulation<Latency> {
    pub store: Store,
    pub now: Duration,
    /// Whether traces hold the addresses connected to, and connecting waits for those peers.
    pub keep_addresses: bool,
    /// Whether every beacon refuses connections, as behind a firewall.
    pub firewall: bool,
    latency: Latency,
    processes: Vec<Option<Box<Process>>>,
    /// The processes that have begun to connect.
    dialled: HashSet<usize>,
    events: BinaryHeap<Reverse<(Duration, u64, usize)>>,
    event_count: u64,
}

impl<Latency: FnMut() -> Duration> Simulation<Latency> {
    /// `latency` gives the time that each request takes.
    pub fn new(latency: Latency) -> Self {
        Self {
            store: Store::default(),
            now: Duration::ZERO,
            keep_addresses: false,
            firewall: false,
            latency,
            processes: Vec::new(),
            dialled: HashSet::new(),
            events: BinaryHeap::new(),
            event_count: 0,
        }
    }

    /// Starts a process after `delay`, and returns its number.
    pub fn spawn(
        &mut self,
        mut config: Config,
        delay: Duration,
        fault: Option<(u64, Fault)>,
    ) -> usize {
        let id = self.processes.len();
        config.started = self.now + delay;
        config.identity.beacon = u16::try_from(id).ok().map(|port| Beacon {
            address: "10.0.0.1".into(),
            port,
        });
        let mut process = Box::new(Process {
            start: config.started,
            full: config.quick.map(|_| Config {
                quick: None,
                ..config.clone()
            }),
            machine: Machine::new(config),
            suspended: Duration::ZERO,
            fault,
            steps: 0,
            next: Next::Resume(None),
            blocked: None,
            parked: false,
            fetched: Vec::new(),
            connecting: None,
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
            let alive = self.step(&mut process);
            self.wake_waiters();
            if !alive {
                return Some(Trace {
                    outcome: process.machine.outcome(),
                    epoch: process.machine.epoch(),
                    servers: process.machine.servers(),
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
        if self.now > process.at(process.machine.store_is_lost_at()) {
            process.trace.lost_the_store = true;
            return false;
        }
        let reply = match std::mem::replace(&mut process.next, Next::Resume(None)) {
            Next::Resume(reply) => reply,
            Next::Send(request) => match self.serve(process, request) {
                None => return true,
                reply => reply,
            },
        };
        process.steps += 1;
        match process
            .fault
            .clone()
            .filter(|(step, _)| step + 1 == process.steps)
        {
            Some((_, Fault::Crash)) => return false,
            Some((_, Fault::Abort)) => process.machine.abort("simulated failure".into()),
            Some((_, Fault::Pause(length))) => {
                if length >= SHORTEST_SUSPENSION {
                    process.suspended += length;
                }
                process.next = Next::Resume(reply);
                self.schedule(process, self.now + length);
                return true;
            }
            _ => {}
        }
        let time = Time {
            running: self.now - process.at(Duration::ZERO),
            suspended: process.suspended,
        };
        let request = process.machine.resume(time, reply);
        let Some(request) = request.expect("each reply fits its request") else {
            assert!(process.blocked.is_none(), "a connection was left blocked");
            let not_quick = |o: Outcome| o.is_err_and(|f| f.kind == FailureKind::NotQuick);
            if !process.machine.outcome().is_some_and(not_quick) {
                return false;
            }
            let mut full = process.full.take().expect("it was quick");
            full.signers = process.machine.signers();
            process.machine = Machine::new(full);
            if let Some((_, Fault::Abort)) = process
                .fault
                .take_if(|f| f.1 == Fault::Abort && f.0 < process.steps)
            {
                process.machine.abort("simulated failure".into());
            }
            self.schedule(process, self.now);
            return true;
        };
        let due = match &request {
            Request::Sleep { until } => process.at(*until).max(self.now),
            Request::Connect { .. } | Request::Probe { .. } | Request::Log { .. } => self.now,
            _ => self.now + (self.latency)(),
        };
        process.next = Next::Send(request);
        self.schedule(process, due);
        true
    }

    /// `None` if the process has to wait.
    fn serve(&mut self, process: &mut Process, request: Request) -> Option<Reply> {
        let (until, reply) = match &request {
            Request::Wait { key, until } => {
                (*until, self.block(process, std::slice::from_ref(key)))
            }
            Request::Fetch { keys, until } => {
                let reply = self.block(process, keys);
                if reply == Reply::Done {
                    let addresses = self.store.read(keys, &mut process.trace.traffic);
                    if self.keep_addresses {
                        process.fetched = addresses;
                    }
                }
                (*until, reply)
            }
            Request::Connect {
                addresses,
                relay,
                until,
            } => {
                if process.connecting.is_none() {
                    process.trace.relay = relay.clone();
                }
                if self.keep_addresses && process.connecting.is_none() {
                    process.fetched.extend(addresses.iter().cloned());
                }
                (*until, self.connect(process))
            }
            Request::Probe { beacons } => {
                let closed = |beacon: &Beacon| self.processes[usize::from(beacon.port)].is_none();
                return Some(Reply::Probed(
                    beacons
                        .iter()
                        .map(|b| Some(!self.firewall && !closed(b)))
                        .collect(),
                ));
            }
            Request::Sleep { .. } => return Some(Reply::Done),
            Request::Log { message } => {
                process.trace.logs.push(message.clone());
                return Some(Reply::Done);
            }
            _ => return Some(self.store.serve(request, &mut process.trace.traffic)),
        };
        process.parked = false;
        let wake = match reply {
            Reply::Late => process.at(until),
            Reply::Connecting(_) => process.at(until).min(self.now + CONNECT_POLL),
            _ => self.now,
        };
        if wake <= self.now {
            return Some(reply);
        }
        (process.parked, process.next) = (reply == Reply::Late, Next::Send(request));
        self.schedule(process, wake);
        None
    }

    fn block(&mut self, process: &mut Process, keys: &[String]) -> Reply {
        let id = process.trace.process;
        match &process.blocked {
            Some(blocked) => assert_eq!(blocked, keys, "one connection cannot wait twice"),
            None => self.store.block(id, keys, &mut process.trace.traffic),
        }
        process.blocked = self.store.blocks(id).then(|| keys.to_vec());
        match process.blocked {
            Some(_) => Reply::Late,
            None => Reply::Done,
        }
    }

    /// The first step needs no peer. In the second, as in gloo, the higher of two processes dials
    /// and is refused if the other has ended, while the lower can only wait.
    fn connect(&mut self, process: &mut Process) -> Reply {
        let (id, began) = (
            process.trace.process,
            *process.connecting.get_or_insert(self.now),
        );
        process.trace.connected_to.append(&mut process.fetched);
        match process.fault {
            Some((_, Fault::BadLink)) => return failed(0, "simulated bad link"),
            Some((_, Fault::SlowLink(length) | Fault::FailsAfter(length, _)))
                if self.now < began + length =>
            {
                return Reply::Connecting(0);
            }
            Some((_, Fault::FailsAfter(_, reason))) => return failed(0, reason),
            _ => self.dialled.insert(id),
        };
        let mut reply = Reply::Done;
        for address in &process.trace.connected_to {
            let peer = address
                .first_chunk()
                .map(|&bytes| u64::from_le_bytes(bytes) as usize);
            match peer.filter(|&peer| peer < self.processes.len()) {
                None => return failed(1, "a damaged address"),
                Some(peer) if self.dialled.contains(&peer) => {}
                Some(peer) if peer < id && self.processes[peer].is_none() => {
                    return failed(1, "connection refused");
                }
                Some(_) => reply = Reply::Connecting(1),
            }
        }
        reply
    }

    fn wake_waiters(&mut self) {
        for id in std::mem::take(&mut self.store.woken) {
            if let Some(mut process) = self.processes[id].take_if(|process| process.parked) {
                let due = self.now + (self.latency)();
                self.schedule(&mut process, due);
                self.processes[id] = Some(process);
            }
        }
    }

    fn schedule(&mut self, process: &mut Process, time: Duration) {
        self.event_count += 1;
        process.event = self.event_count;
        self.events
            .push(Reverse((time, process.event, process.trace.process)));
    }
}

fn failed(step: usize, reason: &str) -> Reply {
    let reason = reason.into();
    Reply::Failed { step, reason }
}
