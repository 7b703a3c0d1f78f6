//! The threads of one call.

use std::collections::HashMap;
use std::io;
use std::net::TcpListener;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Condvar, LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rankgroups_core::checkin::{Action, Epoch, Keys, Machine, Reply, Request, Verdict};

use crate::perform::{OpenStore, Performed, Performer};
use crate::schedule::{Scheduler, Task, Wakeups, Worker};
use crate::{Clock, Engine, Fault, Opener, Session, Store, lock, sys};

/// By call, for [`Request::failed_epoch`]. It outlasts a world that could not be made.
static FAILED_EPOCHS: LazyLock<Mutex<HashMap<Keys, Epoch>>> = LazyLock::new(Mutex::default);

pub type Log = Arc<dyn Fn(String) + Send + Sync>;

/// What a call runs on.
pub struct Setup {
    pub opener: Arc<dyn Opener>,
    /// Without one, the members only check in.
    pub engine: Option<Box<dyn Engine>>,
    /// Whether the engine's gloo listens at the address that it is given.
    pub chooses_address: bool,
    /// The first in `GLOO_SOCKET_IFNAME`.
    pub interface: Option<String>,
    /// In the call that makes a world, one rank in so many serves a further store.
    pub ranks_per_store: u32,
    pub clock: Arc<Clock>,
    pub log: Log,
}

pub struct Ending {
    pub verdict: Verdict,
    /// The last exception of a store's or the engine's.
    pub cause: Option<Fault>,
    /// Why a thread could not be started, if that ended the call.
    pub spawn_error: Option<io::Error>,
    /// Whether no thread can have been left behind in the job's store or in the engine.
    pub is_retryable: bool,
    /// The further store that the members met in.
    pub further_store: Option<Arc<dyn Store>>,
    /// The workers, by [`sys::thread_id`].
    pub threads: Vec<u64>,
}

/// What is dropped when the call ends, and never while the state is locked.
#[derive(Default)]
struct Held {
    /// By the scheduler's index.
    stores: Vec<OpenStore>,
    fetched: Vec<Vec<u8>>,
    liveness_port: Option<TcpListener>,
    faults: Vec<Fault>,
}

struct State {
    machine: Machine,
    scheduler: Scheduler,
    /// Until the call ends.
    performer: Option<Arc<Performer>>,
    held: Held,
    has_watcher_thread: bool,
    is_over: bool,
    has_stranded_a_thread: bool,
    spawn_error: Option<io::Error>,
    threads: Vec<u64>,
}

struct Shared {
    request: Arc<Request>,
    clock: Arc<Clock>,
    state: Mutex<State>,
    /// The caller waits on this too.
    wakes_watcher: Condvar,
    wakes_worker: Condvar,
}

pub struct RunningCall {
    shared: Arc<Shared>,
    session: Arc<Session>,
}

impl RunningCall {
    /// Fills in what the session and this process know. Nothing runs before the first `wait`.
    pub fn new(mut request: Request, session: Arc<Session>, setup: Setup) -> io::Result<Self> {
        (request.pid, request.nonce) = (std::process::id(), sys::random()?);
        request.started = setup.clock.started();
        request.failed_epoch = lock(&FAILED_EPOCHS).get(&request.keys).copied();
        (request.store_name, request.store_host) =
            (session.store_name.clone(), session.store_host());
        request.servers = session.servers();
        request.lost_servers = lock(&session.stores).lost_servers.clone();
        let (request, clock) = (Arc::new(request), setup.clock.clone());
        let state = State {
            machine: Machine::new(request.clone()),
            scheduler: Scheduler::new(&request.timing),
            performer: Some(Performer::new(request.clone(), session.clone(), setup).into()),
            held: Held::default(),
            has_watcher_thread: false,
            is_over: false,
            has_stranded_a_thread: false,
            spawn_error: None,
            threads: Vec::new(),
        };
        let shared = Arc::new(Shared {
            request,
            clock,
            state: state.into(),
            wakes_watcher: Condvar::new(),
            wakes_worker: Condvar::new(),
        });
        Ok(Self { shared, session })
    }

    /// Whether the call is over. Otherwise the caller may look for signals, and must wait again.
    ///
    /// The caller is the watcher at first, so that a prompt call needs one thread alone. From then
    /// on the call depends on nothing that the caller does.
    pub fn wait(&self) -> bool {
        let (shared, timing) = (&self.shared, &self.shared.request.timing);
        let mut state = lock(&shared.state);
        if state.has_watcher_thread {
            let is_running = |state: &mut State| !state.is_over;
            let waited =
                (shared.wakes_watcher).wait_timeout_while(state, timing.signal_poll, is_running);
            return waited.unwrap_or_else(PoisonError::into_inner).0.is_over;
        }
        shared.clock.watch(true);
        state = shared.watch(state, Some(Instant::now() + timing.tick));
        if !state.is_over {
            let own = shared.clone();
            state.has_watcher_thread = true;
            shared.spawn(&mut state, move || drop(own.watch(lock(&own.state), None)));
        }
        state.is_over
    }

    /// Gives the machine a moment to tell the peers, and waits for that.
    pub fn interrupt(&self, reason: String) {
        let mut guard = lock(&self.shared.state);
        let state = &mut *guard;
        (state.scheduler).interrupt(&mut state.machine, self.shared.clock.now(), reason);
        self.shared.wake(state.scheduler.take_wakeups());
        drop(guard);
        while !self.wait() {}
    }

    /// The machine is not resumed after this.
    pub fn finish(&self) -> Ending {
        let Shared { request, clock, .. } = &*self.shared;
        let mut state = lock(&self.shared.state);
        self.shared.stop(&mut state);
        let (performer, mut held) = (state.performer.take(), std::mem::take(&mut state.held));
        let verdict = state.machine.verdict();
        let on_further_store = held.stores.first().filter(|open| open.further.is_some());
        let ending = Ending {
            is_retryable: !verdict.began_to_connect && !state.has_stranded_a_thread,
            verdict,
            further_store: on_further_store.map(|open| open.store.clone()),
            cause: held.faults.pop(),
            spawn_error: state.spawn_error.take(),
            threads: std::mem::take(&mut state.threads),
        };
        drop(state);
        if let Some(performer) = performer {
            performer.has_ended.store(true, Ordering::Relaxed);
            self.remember(&ending.verdict);
            clock.watch(false);
            if !request.is_local && matches!(ending.verdict.outcome, Some(Ok(()))) {
                clock.lap("commit");
            }
        }
        ending
    }

    fn remember(&self, verdict: &Verdict) {
        let (request, mut failed) = (&self.shared.request, lock(&FAILED_EPOCHS));
        match verdict.epoch.filter(|_| verdict.outcome != Some(Ok(()))) {
            _ if request.is_local => None,
            Some(epoch) => failed.insert(request.keys.clone(), epoch),
            None => failed.remove(&request.keys),
        };
        if verdict.lost_servers.len() > request.lost_servers.len() {
            lock(&self.session.stores).lost_servers = verdict.lost_servers.clone();
        }
    }
}

impl Drop for RunningCall {
    fn drop(&mut self) {
        self.finish();
    }
}

impl Shared {
    /// Starts workers as they are needed, until the call is over or it is time to `leave`.
    fn watch<'a>(
        self: &'a Arc<Self>,
        mut guard: MutexGuard<'a, State>,
        leave: Option<Instant>,
    ) -> MutexGuard<'a, State> {
        let timing = &self.request.timing;
        let mut next_log = timing.first_log;
        while !guard.is_over {
            let state = &mut *guard;
            let Some(look) = state.scheduler.look(&state.machine, self.clock.now()) else {
                self.stop(state);
                break;
            };
            if let Some(worker) = look.worker {
                let own = self.clone();
                self.spawn(state, move || own.work(worker));
            }
            if let Some(performer) = state.performer.clone().filter(|_| look.silence > next_log) {
                next_log += next_log.min(timing.longest_log_gap);
                drop(guard);
                let store = performer.store_name();
                performer.log(format!(
                    "still waiting for an answer from the store at {store}"
                ));
                drop(performer);
                guard = lock(&self.state);
                continue;
            }
            let left = leave.map_or(Duration::MAX, |at| {
                at.saturating_duration_since(Instant::now())
            });
            if left.is_zero() {
                break;
            }
            guard = sleep(&self.wakes_watcher, guard, look.sleep.min(left));
        }
        guard
    }

    fn work(&self, mut worker: Worker) {
        let (mut performed, mut needs_its_thread) = (Performed::Reply(Reply::Done), false);
        lock(&self.state).threads.push(sys::thread_id());
        loop {
            let mut guard = lock(&self.state);
            let state = &mut *guard;
            if !state.scheduler.employs(&worker) {
                drop(guard);
                drop(performed);
                break;
            }
            let reply = self.take_in(state, performed);
            let was_on_jobs_store = state
                .held
                .stores
                .first()
                .is_some_and(|open| open.further.is_none());
            let task =
                (state.scheduler).step(&mut state.machine, self.clock.read(), &mut worker, reply);
            state.has_stranded_a_thread |= state.scheduler.take_stranding() && was_on_jobs_store;
            let (Some(task), Some(performer)) = (task, state.performer.clone()) else {
                let wakeups = state.scheduler.take_wakeups();
                // The watcher would otherwise wake only to wait for this lock.
                drop(guard);
                self.wake(wakeups);
                break;
            };
            self.wake(state.scheduler.take_wakeups());
            performed = match task {
                Task::Sleep(length) => {
                    drop(sleep(&self.wakes_worker, guard, length));
                    Performed::Reply(Reply::Done)
                }
                Task::TellStep => {
                    drop(guard);
                    Performed::Reply(Reply::Connecting(
                        performer.progress.step.load(Ordering::Relaxed),
                    ))
                }
                Task::Do(action) => {
                    let turns = matches!(action, Action::Use { .. });
                    let earlier = turns.then(|| std::mem::take(&mut state.held.stores));
                    drop(guard);
                    drop(earlier);
                    performer.perform(action, self.clock.now())
                }
                Task::Reconnect => {
                    let first = state.held.stores[0].clone();
                    drop(guard);
                    performer.reconnect(&first)
                }
                Task::Ask(index, action) => {
                    let (open, connects) = (
                        state.held.stores[index].clone(),
                        matches!(action, Action::Connect { .. }),
                    );
                    let fetched = connects.then(|| std::mem::take(&mut state.held.fetched));
                    drop(guard);
                    let performed = performer.ask(&open, action, fetched.unwrap_or_default());
                    needs_its_thread |=
                        connects && performer.progress.needs_its_thread.load(Ordering::Relaxed);
                    performed
                }
            };
        }
        if needs_its_thread {
            sys::sleep_for_ever();
        }
    }

    fn take_in(&self, state: &mut State, performed: Performed) -> Reply {
        let held = &mut state.held;
        match performed {
            Performed::Reply(reply) => reply,
            Performed::Turned(open) => {
                state.scheduler.turn(open.claim.is_none());
                held.stores.push(open);
                self.clock.lap("store");
                Reply::Done
            }
            Performed::Reconnected(open) => {
                held.stores.push(open);
                Reply::Done
            }
            Performed::Prepared(prepared, listener) => {
                held.liveness_port = listener;
                self.clock.lap("prepare");
                Reply::Prepared(prepared.into())
            }
            Performed::Fetched(addresses) => {
                held.fetched = addresses;
                Reply::Done
            }
            Performed::Fault(fault, reply) => {
                held.faults.push(fault);
                reply
            }
        }
    }

    fn spawn(&self, state: &mut State, work: impl FnOnce() + Send + 'static) {
        if let Err(error) = sys::spawn(work) {
            state.spawn_error = Some(error);
            self.stop(state);
        }
    }

    fn stop(&self, state: &mut State) {
        if !std::mem::replace(&mut state.is_over, true) {
            state.has_stranded_a_thread |= state.scheduler.stop();
            self.wakes_watcher.notify_all();
            self.wakes_worker.notify_all();
        }
    }

    fn wake(&self, wakeups: Wakeups) {
        if wakeups.watcher {
            self.wakes_watcher.notify_all();
        }
        if wakeups.worker {
            self.wakes_worker.notify_all();
        }
    }
}

fn sleep<'a>(
    wakes: &Condvar,
    state: MutexGuard<'a, State>,
    length: Duration,
) -> MutexGuard<'a, State> {
    let woken = wakes.wait_timeout(state, length);
    woken.unwrap_or_else(PoisonError::into_inner).0
}
