//! Runs check-in machines as their driver would, against a store in memory, on a simulated clock.
//!
//! A process's number is its liveness port's port. Where addresses are kept, it is also the first eight
//! bytes of each address that it publishes.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashSet};
use std::ops::Range;
use std::time::Duration;

use rankgroups_core::Rank;
use rankgroups_core::checkin::{
    Action, Epoch, Handed, Loss, Machine, Outcome, Port, Prepared, Refusal, Relay, Reply, Request,
    Resumption, Route, Time,
};
use rankgroups_core::exchange::AddressSet;

use crate::store::{Store, Traffic};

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
    /// Its engine cannot be prepared.
    NoInterface,
    /// The attempt to connect fails.
    BadLink,
    /// Connecting takes this long, in the first step.
    SlowLink(Duration),
    /// The first step fails after so long, for this reason.
    FailsAfter(Duration, &'static str),
}

/// A time for which a store does not answer.
#[derive(Debug, Clone)]
pub struct Outage {
    pub is_further: bool,
    pub during: Range<Duration>,
    /// Whether its process is stopped. Otherwise it is gone, and another with no keys follows it.
    pub is_stopped: bool,
}

/// What one process did.
#[derive(Debug, Clone, Default)]
pub struct Trace {
    pub process: usize,
    /// `None` if it crashed first.
    pub outcome: Option<Outcome>,
    /// Whether it took a store for lost because that was silent.
    pub lost_the_store: bool,
    pub epoch: Option<Epoch>,
    pub resumption: Option<Resumption>,
    pub handed: Vec<Handed>,
    pub left_out: Vec<(String, Vec<Rank>)>,
    /// How long it ran.
    pub elapsed: Duration,
    /// The addresses that it was told to connect to, if `Simulation::keep_addresses`.
    pub connected_to: Vec<Vec<u8>>,
    pub logs: Vec<String>,
    pub traffic: Traffic,
    /// What it asked of further stores for its addresses, which is not simulated.
    pub relay: Relay,
}

/// What a process does at its next event.
enum Next {
    Resume(Option<Reply>),
    Send(Action),
}

struct Process {
    machine: Machine,
    prepared: Prepared,
    /// Whether it has turned to a further store, and when it opened the store that it is on.
    is_on_further_store: bool,
    opened: Option<Duration>,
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
    /// Stands for all further stores.
    pub further_store: Store,
    pub outage: Option<Outage>,
    pub now: Duration,
    /// Whether traces hold the addresses connected to, and connecting waits for those peers.
    pub keep_addresses: bool,
    /// Whether every liveness port refuses connections, as behind a firewall.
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
            further_store: Store::default(),
            outage: None,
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
        request: Request,
        delay: Duration,
        fault: Option<(u64, Fault)>,
    ) -> usize {
        let set = request
            .wanted
            .first()
            .map_or(AddressSet::Now, |each| each.0);
        let prepared = Prepared {
            addresses: vec![(set, self.processes.len().to_le_bytes().into())],
            ..Prepared::default()
        };
        self.spawn_prepared(request, prepared, delay, fault)
    }

    pub fn spawn_prepared(
        &mut self,
        mut request: Request,
        mut prepared: Prepared,
        delay: Duration,
        fault: Option<(u64, Fault)>,
    ) -> usize {
        let id = self.processes.len();
        request.started = self.now + delay;
        prepared.liveness_port = u16::try_from(id).ok().map(|port| Port {
            address: "10.0.0.1".into(),
            port,
        });
        let mut process = Box::new(Process {
            start: request.started,
            machine: Machine::new(request.into()),
            prepared,
            is_on_further_store: false,
            opened: None,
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
                let verdict = process.machine.verdict();
                return Some(Trace {
                    outcome: verdict.outcome,
                    epoch: verdict.epoch,
                    resumption: verdict.resumption,
                    handed: verdict.handed,
                    left_out: verdict.left_out,
                    elapsed: self.now - process.start,
                    ..process.trace
                });
            }
            self.processes[id] = Some(process);
        }
        None
    }

    /// Serves the pending action and takes the next. False if the process has ended.
    fn step(&mut self, process: &mut Process) -> bool {
        let reply = match std::mem::replace(&mut process.next, Next::Resume(None)) {
            Next::Resume(reply) => reply,
            Next::Send(_) if self.now > process.at(process.machine.store_is_lost_at()) => {
                process.trace.lost_the_store = true;
                Some(self.lose(process, Loss::Silent))
            }
            Next::Send(action) => match self.reach(process, action) {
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
        let action = process.machine.resume(time, reply);
        let Some(action) = action.expect("each reply fits its action") else {
            assert!(process.blocked.is_none(), "a connection was left blocked");
            return false;
        };
        let due = match &action {
            Action::Sleep { until } => process.at(*until).max(self.now),
            _ if is_for_the_store(&action) => self.now + (self.latency)(),
            _ => self.now,
        };
        process.next = Next::Send(action);
        self.schedule(process, due);
        true
    }

    /// As `serve`, unless an outage is in the way.
    fn reach(&mut self, process: &mut Process, action: Action) -> Option<Reply> {
        if let Action::Use { further, .. } = action {
            process
                .opened
                .take_if(|_| process.is_on_further_store != further.is_some());
            process.is_on_further_store = further.is_some();
        }
        let opens = matches!(action, Action::Use { .. }) && process.opened.is_none();
        let outage = self.outage.clone().filter(|outage| {
            let applies = outage.is_further == process.is_on_further_store;
            applies && self.now >= outage.during.start && (opens || is_for_the_store(&action))
        });
        let Some(Outage {
            during, is_stopped, ..
        }) = outage
        else {
            return self.serve(process, action);
        };
        if is_stopped && self.now < during.end {
            let lost_at = process.at(process.machine.store_is_lost_at()) + Duration::from_nanos(1);
            (process.parked, process.next) = (false, Next::Send(action));
            self.schedule(process, lost_at.min(during.end));
            return None;
        }
        if !is_stopped
            && (self.now < during.end || process.opened.is_some_and(|at| at < during.start))
        {
            if self.now < during.end {
                self.store_of(process).values.clear();
            }
            return Some(match opens {
                true => Reply::Refused(Refusal::Unreachable("connection refused".into())),
                false => self.lose(process, Loss::Failed("connection reset".into())),
            });
        }
        self.serve(process, action)
    }

    fn lose(&mut self, process: &mut Process, loss: Loss) -> Reply {
        self.store_of(process).forget(process.trace.process);
        (process.blocked, process.parked) = (None, false);
        Reply::Lost(loss)
    }

    fn store_of(&mut self, process: &Process) -> &mut Store {
        match process.is_on_further_store {
            true => &mut self.further_store,
            false => &mut self.store,
        }
    }

    /// `None` if the process has to wait.
    fn serve(&mut self, process: &mut Process, action: Action) -> Option<Reply> {
        let (until, reply) = match &action {
            Action::Wait { key, until } => (*until, self.block(process, std::slice::from_ref(key))),
            Action::Fetch { keys, until } => {
                let reply = self.block(process, keys);
                if reply == Reply::Done {
                    let addresses = self
                        .store_of(process)
                        .read(keys, &mut process.trace.traffic);
                    if self.keep_addresses {
                        process.fetched = addresses;
                    }
                }
                (*until, reply)
            }
            Action::Connect {
                addresses,
                relay,
                until,
                ..
            } => {
                if process.connecting.is_none() {
                    process.trace.relay = relay.clone();
                }
                if self.keep_addresses && process.connecting.is_none() {
                    process.fetched.extend(addresses.iter().cloned());
                }
                (*until, self.connect(process))
            }
            Action::Probe { ports } => {
                let closed = |liveness_port: &Port| {
                    self.processes[usize::from(liveness_port.port)].is_none()
                };
                return Some(Reply::Probed(
                    ports
                        .iter()
                        .map(|b| Some(!self.firewall && !closed(b)))
                        .collect(),
                ));
            }
            Action::Use { .. } => {
                process.opened.get_or_insert(self.now);
                return Some(Reply::Done);
            }
            Action::Close => {
                process.opened = None;
                return Some(Reply::Done);
            }
            Action::Prepare { builds: true }
                if matches!(process.fault, Some((_, Fault::NoInterface))) =>
            {
                return Some(failed(0, "no such interface"));
            }
            Action::Prepare { .. } => {
                return Some(Reply::Prepared(process.prepared.clone().into()));
            }
            Action::Rebind { address } => {
                let route = &mut process.prepared.route;
                if let (Route::Loopback, Some(address)) = (&route, address) {
                    *route = Route::Network(address.clone());
                }
                return Some(Reply::Found(*route != Route::Loopback));
            }
            Action::Sleep { .. } => return Some(Reply::Done),
            Action::Log { message } => {
                process.trace.logs.push(message.clone());
                return Some(Reply::Done);
            }
            _ => {
                return Some(
                    self.store_of(process)
                        .serve(action, &mut process.trace.traffic),
                );
            }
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
        (process.parked, process.next) = (reply == Reply::Late, Next::Send(action));
        self.schedule(process, wake);
        None
    }

    fn block(&mut self, process: &mut Process, keys: &[String]) -> Reply {
        let id = process.trace.process;
        match &process.blocked {
            Some(blocked) => assert_eq!(blocked, keys, "one connection cannot wait twice"),
            None => self
                .store_of(process)
                .block(id, keys, &mut process.trace.traffic),
        }
        process.blocked = self.store_of(process).blocks(id).then(|| keys.to_vec());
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
        let mut reply = Reply::Connected {
            spent_keys: Vec::new(),
        };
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
        self.store.woken.append(&mut self.further_store.woken);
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

fn is_for_the_store(action: &Action) -> bool {
    use Action::{Add, Append, Delete, Exists, Fetch, Peek, Set, SetOnce, Wait};
    matches!(
        action,
        Exists { .. }
            | Peek { .. }
            | Set { .. }
            | Append { .. }
            | SetOnce { .. }
            | Add { .. }
            | Delete { .. }
            | Wait { .. }
            | Fetch { .. }
    )
}

fn failed(step: usize, reason: &str) -> Reply {
    let reason = reason.into();
    Reply::Failed { step, reason }
}
