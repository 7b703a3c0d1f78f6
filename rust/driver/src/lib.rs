//! Carries out the check-in machine's requests, by a deadline and open to interruption.
//!
//! Store calls and constructors block without regard to either, so a worker thread runs the machine
//! while the caller's thread only watches. In a quick start that one worker does everything. When a
//! wait is late, a new worker takes over on a further connection, and the old one stays behind as
//! the wait's owner.
//!
//! This crate decides what each thread does next, and the threads are the caller's. Python ends a
//! thread that outlives it by unwinding its stack, which aborts the process if Rust is on it.

mod clock;
mod watcher;
mod worker;

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rankgroups_core::checkin::{Machine, Reply, Request, Time, WrongReply};

pub use clock::Clock;
pub use watcher::{Ending, GRACE, Look, TICK};
pub use worker::{Task, Worker};

/// What makes the requests.
pub trait Protocol {
    fn resume(&mut self, time: Time, reply: Option<Reply>) -> Result<Option<Request>, WrongReply>;
    fn store_is_lost_at(&self) -> Duration;
    fn abort(&mut self, reason: String);
}

impl Protocol for Machine {
    fn resume(&mut self, time: Time, reply: Option<Reply>) -> Result<Option<Request>, WrongReply> {
        self.resume(time, reply)
    }

    fn store_is_lost_at(&self) -> Duration {
        self.store_is_lost_at()
    }

    fn abort(&mut self, reason: String) {
        self.abort(reason);
    }
}

/// The requests that block. At most one of each kind is under way.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Kind {
    Wait,
    Fetch,
    Connect,
}

enum Progress<E> {
    Idle,
    UnderWay,
    Ended(Result<Reply, E>),
}

/// Who is to be woken from a sleep, or else spared the next.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Bells {
    pub watcher: bool,
    pub worker: bool,
}

/// What the watcher and the workers share. `E` is the error of a task.
pub struct Driver<E> {
    /// Per connection, whether a blocking request is in it.
    busy: Vec<bool>,
    /// The connections before this one are another call's.
    first_own: usize,
    /// By [`Kind`].
    blocking: [Progress<E>; 3],
    /// What the worker that runs the machine is blocked in, and when that is late.
    leading: Option<(Kind, Duration)>,
    /// When the machine was last resumed, from the watcher's first look on.
    last_step: Option<Duration>,
    /// When the watcher looks next, unless its bell rings.
    next_look: Duration,
    /// Once interrupted, when the watcher gives up.
    limit: Option<Duration>,
    /// Whether the machine has yet to learn that it was aborted.
    nudged: bool,
    finished: bool,
    /// Whether the watcher has gone.
    stopped: bool,
    error: Option<E>,
    bells: Bells,
}

impl<E> Driver<E> {
    /// If the `store_is_busy`, connection 0 is left alone.
    pub fn new(store_is_busy: bool) -> Self {
        Self {
            busy: vec![false],
            first_own: store_is_busy.into(),
            blocking: [const { Progress::Idle }; 3],
            leading: None,
            last_step: None,
            next_look: Duration::ZERO,
            limit: None,
            nudged: false,
            finished: false,
            stopped: false,
            error: None,
            bells: Bells::default(),
        }
    }

    /// To be rung after each step of a worker, and after an interruption.
    pub fn take_bells(&mut self) -> Bells {
        std::mem::take(&mut self.bells)
    }
}

/// No value here is left half changed by a panic.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
