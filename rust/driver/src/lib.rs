//! Carries out the check-in machine's actions on native threads, by a deadline and open to
//! interruption. It reaches torch through the traits in `torch`, and knows no Python.

pub mod abi;
mod call;
mod clock;
mod dial;
mod first_use;
mod location;
pub mod net;
mod perform;
pub mod schedule;
mod session;
pub mod sys;
mod torch;
mod watch;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use abi::Progress;
pub use call::{Ending, Log, RunningCall, Setup};
pub use clock::Clock;
pub use dial::{Endpoint, TcpEndpoint};
pub use first_use::FirstUse;
pub use location::Location;
pub use session::{Session, StoreKind};
pub use torch::{Answer, Engine, Fault, Opener, Opening, Query, Rendezvous, Store, summary};
pub use watch::{Listener, Watch};

/// No value here is left half changed by a panic.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
