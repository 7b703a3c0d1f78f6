//! The threads that run the machine, and block in its requests.

use std::time::Duration;

use rankgroups_core::checkin::{Reply, Request};

use crate::state::{Driver, Kind, Progress, State, sleep};
use crate::{Host, Protocol, lock};

/// Why a worker leaves the machine before it has finished.
enum Exit<E> {
    /// Another worker has taken over, or the watcher has gone.
    Relieved,
    Failed(E),
}

impl<E> From<E> for Exit<E> {
    fn from(error: E) -> Self {
        Self::Failed(error)
    }
}

type Answer<H> = Result<Reply, Exit<<H as Host>::Error>>;

impl<P: Protocol, H: Host> Driver<P, H> {
    pub(crate) fn work(&self, late: Option<Kind>) {
        let exit = self.host.enter(|| self.run_machine(late));
        // Only now, since the caller may go on to shut the host down.
        let mut state = self.state();
        state.workers -= 1;
        state.finished |= !matches!(exit, Err(Exit::Relieved));
        if let Err(Exit::Failed(error)) = exit {
            state.error = Some(error);
        }
        drop(state);
        self.watcher_bell.notify_one();
    }

    fn run_machine(&self, late: Option<Kind>) -> Result<(), Exit<H::Error>> {
        let mut reply = late.map(|kind| self.late(kind)).transpose()?;
        loop {
            let time = self.clock.read();
            let mut state = self.state();
            if state.stopped {
                return Err(Exit::Relieved);
            }
            state.last_step = time.running;
            drop(state);
            let next = lock(&self.protocol).resume(time, reply);
            match next.map_err(|wrong| self.host.error(wrong))? {
                Some(request) => reply = Some(self.serve(request)?),
                None => return Ok(()),
            }
        }
    }

    fn serve(&self, request: Request) -> Answer<H> {
        match request {
            Request::Wait { until, .. } => self.block(Kind::Wait, until, request),
            Request::Fetch { until, .. } => self.block(Kind::Fetch, until, request),
            Request::Connect { until, .. } => self.block(Kind::Connect, until, request),
            Request::Sleep { until } => {
                self.rest(until, |_| false);
                Ok(Reply::Done)
            }
            Request::Probe { .. } | Request::Log { .. } => Ok(self.host.answer(0, request)?),
            _ => Ok(self.host.answer(self.free_connection()?, request)?),
        }
    }

    fn free_connection(&self) -> Result<usize, H::Error> {
        let state = self.state();
        let count = state.busy.len();
        if let Some(index) = (state.first_own..count).find(|&index| !state.busy[index]) {
            return Ok(index);
        }
        drop(state);
        self.host.open()?;
        self.state().busy.push(false);
        Ok(count)
    }

    fn block(&self, kind: Kind, until: Duration, request: Request) -> Answer<H> {
        if !matches!(self.state().blocking[kind as usize], Progress::Idle) {
            return self.rejoin(kind, until);
        }
        let connection = self.free_connection()?;
        let mut state = self.state();
        state.busy[connection] = true;
        state.blocking[kind as usize] = Progress::UnderWay;
        state.leading = Some((kind, until));
        if state.nudged || until < state.next_look {
            self.watcher_bell.notify_one();
        }
        drop(state);

        let result = self.host.answer(connection, request);
        let mut state = self.state();
        state.busy[connection] = false;
        if state.leading.take_if(|(own, _)| *own == kind).is_some() {
            state.blocking[kind as usize] = Progress::Idle;
            return Ok(result?);
        }
        state.blocking[kind as usize] = Progress::Ended(result);
        self.worker_bell.notify_all();
        Err(Exit::Relieved)
    }

    /// Waits for a request that an earlier worker is blocked in.
    fn rejoin(&self, kind: Kind, until: Duration) -> Answer<H> {
        let index = kind as usize;
        self.rest(until, |state| {
            matches!(state.blocking[index], Progress::Ended(_))
        });
        let mut state = self.state();
        state.nudged = false;
        if let Progress::Ended(result) = std::mem::take(&mut state.blocking[index]) {
            return Ok(result?);
        }
        state.blocking[index] = Progress::UnderWay;
        drop(state);
        Ok(self.late(kind)?)
    }

    /// Until that time, or until the wait `is_over` or the machine has been aborted.
    fn rest(&self, until: Duration, is_over: impl Fn(&State<H::Error>) -> bool + Send) {
        self.host.idle(move || {
            let mut state = self.state();
            while !(is_over(&state) || state.nudged || state.stopped) {
                let left = until.saturating_sub(self.clock.now());
                if left.is_zero() {
                    break;
                }
                state = sleep(&self.worker_bell, state, left);
            }
        });
    }

    fn late(&self, kind: Kind) -> Result<Reply, H::Error> {
        match kind {
            Kind::Connect => self.host.step().map(Reply::Connecting),
            Kind::Wait | Kind::Fetch => Ok(Reply::Late),
        }
    }
}
