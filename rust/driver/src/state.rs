//! What the watcher and the workers share.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rankgroups_core::checkin::Reply;

use crate::{Clock, Host, Protocol, lock};

pub struct Driver<P, H: Host> {
    pub(crate) protocol: Arc<Mutex<P>>,
    pub(crate) host: H,
    pub(crate) clock: Arc<Clock>,
    state: Mutex<State<H::Error>>,
    pub(crate) watcher_bell: Condvar,
    pub(crate) worker_bell: Condvar,
}

/// The requests that block. At most one of each kind is under way.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Wait,
    Fetch,
    Connect,
}

#[derive(Default)]
pub(crate) enum Progress<E> {
    #[default]
    Idle,
    UnderWay,
    Ended(Result<Reply, E>),
}

pub(crate) struct State<E> {
    /// Per connection, whether a blocking request is in it.
    pub busy: Vec<bool>,
    /// The connections before this one are another call's.
    pub first_own: usize,
    /// By [`Kind`].
    pub blocking: [Progress<E>; 3],
    /// What the worker that runs the machine is blocked in, and when that is late.
    pub leading: Option<(Kind, Duration)>,
    pub workers: usize,
    pub last_step: Duration,
    /// When the watcher looks next, unless its bell rings.
    pub next_look: Duration,
    /// Once interrupted, when the watcher gives up.
    pub limit: Option<Duration>,
    /// Whether the machine has yet to learn that it was aborted.
    pub nudged: bool,
    pub finished: bool,
    /// Whether the watcher has gone.
    pub stopped: bool,
    pub error: Option<E>,
}

impl<P: Protocol, H: Host> Driver<P, H> {
    /// If the `store_is_busy`, connection 0 is left alone.
    pub fn new(protocol: Arc<Mutex<P>>, host: H, clock: Arc<Clock>, store_is_busy: bool) -> Self {
        let state = Mutex::new(State {
            busy: vec![false],
            first_own: store_is_busy.into(),
            blocking: Default::default(),
            leading: None,
            workers: 0,
            last_step: clock.now(),
            next_look: Duration::ZERO,
            limit: None,
            nudged: false,
            finished: false,
            stopped: false,
            error: None,
        });
        Self {
            protocol,
            host,
            clock,
            state,
            watcher_bell: Condvar::new(),
            worker_bell: Condvar::new(),
        }
    }

    pub fn host(&self) -> &H {
        &self.host
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State<H::Error>> {
        lock(&self.state)
    }
}

/// Until the bell rings, or for so long.
pub(crate) fn sleep<'a, T>(
    bell: &Condvar,
    guard: MutexGuard<'a, T>,
    length: Duration,
) -> MutexGuard<'a, T> {
    let woken = bell.wait_timeout(guard, length);
    woken.unwrap_or_else(PoisonError::into_inner).0
}
