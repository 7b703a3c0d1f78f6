//! The caller's thread, which never blocks for longer than a tick.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::state::{Driver, Kind, Progress, State, sleep};
use crate::{Host, Protocol, lock};

pub const TICK: Duration = Duration::from_millis(100);
/// How long an interrupted machine has to tell its peers, and a finished one's workers to end.
pub const GRACE: Duration = Duration::from_millis(600);
/// A thread's usual stack on Linux. NCCL's init runs on this one.
const STACK_BYTES: usize = 8 << 20;

pub struct Ending<E> {
    /// What stopped the machine short, if anything did.
    pub error: Option<E>,
    /// Whether the machine ran out of time with a request still under way.
    pub abandoned: bool,
    /// Whether no worker can still be blocked in connection 0.
    pub store_is_free: bool,
}

impl<P: Protocol, H: Host> Driver<P, H> {
    pub fn start(self: &Arc<Self>) -> io::Result<()> {
        self.clock.watch(true);
        self.start_worker(&mut self.state(), None)
    }

    /// Waits for up to a tick. Returns for how long the store has left a request that does not
    /// block unanswered; or `None` once the machine has finished, or its time has run out.
    pub fn watch(self: &Arc<Self>) -> io::Result<Option<Duration>> {
        let lost_at = lock(&self.protocol).store_is_lost_at();
        let (mut state, now) = (self.state(), self.clock.now());
        let end = state.limit.unwrap_or(lost_at);
        if state.finished || now >= end {
            return Ok(None);
        }
        let (mut wake, mut silence) = (end.min(now + TICK), Duration::ZERO);
        match state.leading {
            Some((kind, until)) if state.nudged || now >= until => {
                (state.leading, state.nudged) = (None, false);
                self.start_worker(&mut state, Some(kind))?;
            }
            Some((_, until)) => wake = wake.min(until),
            None => silence = now.saturating_sub(state.last_step),
        }
        state.next_look = wake;
        let finished = sleep(&self.watcher_bell, state, wake - now).finished;
        Ok((!finished).then_some(silence))
    }

    /// Further calls to [`Self::watch`] give the machine a moment to tell its peers.
    pub fn interrupt(&self, reason: String) {
        lock(&self.protocol).abort(reason);
        let mut state = self.state();
        (state.nudged, state.limit) = (true, Some(self.clock.now() + GRACE));
        self.worker_bell.notify_all();
    }

    /// The machine is not resumed after this.
    pub fn stop(&self) -> Ending<H::Error> {
        self.clock.watch(false);
        let mut state = self.state();
        state.stopped = true;
        self.worker_bell.notify_all();
        let mut abandoned = !state.finished;
        if state.finished && matches!(state.blocking[Kind::Connect as usize], Progress::Idle) {
            let limit = Instant::now() + GRACE;
            while state.workers > 0 && Instant::now() < limit {
                state = sleep(&self.watcher_bell, state, TICK);
            }
            abandoned = state.busy.contains(&true);
        }
        Ending {
            error: state.error.take(),
            abandoned,
            store_is_free: !abandoned && !state.busy[0],
        }
    }

    /// Starts a worker, which first tells the machine that a request of this kind is `late`.
    fn start_worker(
        self: &Arc<Self>,
        state: &mut State<H::Error>,
        late: Option<Kind>,
    ) -> io::Result<()> {
        let (driver, thread) = (self.clone(), std::thread::Builder::new());
        let thread = thread.stack_size(STACK_BYTES);
        thread.spawn(move || driver.work(late))?;
        state.workers += 1;
        Ok(())
    }
}
