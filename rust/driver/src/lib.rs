//! Carries out the check-in machine's requests, by a deadline and open to interruption.
//!
//! Store calls and constructors block without regard to either, so a worker thread runs the machine
//! while the caller's thread only watches. In a quick start that one worker does everything. When a
//! wait is late, a new worker takes over on a further connection, and the old one stays behind as
//! the wait's owner.

mod clock;
mod state;
mod watcher;
mod worker;

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rankgroups_core::checkin::{Machine, Reply, Request, Time, WrongReply};

pub use clock::Clock;
pub use state::Driver;
pub use watcher::{Ending, GRACE, TICK};

/// What makes the requests.
pub trait Protocol: Send + 'static {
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

/// What answers them. Workers call it while they hold none of the driver's locks.
pub trait Host: Send + Sync + 'static {
    type Error: Send;

    /// Runs the whole of a worker's life.
    fn enter<T>(&self, work: impl FnOnce() -> T) -> T;
    /// Runs a wait within that life, in which the worker needs nothing of the host's.
    fn idle<T: Send>(&self, wait: impl FnOnce() -> T + Send) -> T;

    /// Opens the next connection to the store. Connection 0 is there from the start.
    fn open(&self) -> Result<(), Self::Error>;
    /// Answers any request but `Sleep`, however long that takes.
    fn answer(&self, connection: usize, request: Request) -> Result<Reply, Self::Error>;
    /// The index of the step that `Connect` is in.
    fn step(&self) -> Result<usize, Self::Error>;
    fn error(&self, wrong: WrongReply) -> Self::Error;
}

/// No value here is left half changed by a panic.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
