//! The caller's thread, which never sleeps for longer than a tick.

use std::time::Duration;

use crate::{Driver, Kind, Progress, Protocol, Worker};

pub const TICK: Duration = Duration::from_millis(500);
/// How long an interrupted machine has to tell its peers, and a finished one's workers to end.
pub const GRACE: Duration = Duration::from_millis(600);

/// What the watcher does before it looks again.
pub struct Look {
    /// To be started on a thread.
    pub worker: Option<Worker>,
    pub sleep: Duration,
    /// For how long the store has left a request that does not block unanswered.
    pub silence: Duration,
}

pub struct Ending<E> {
    /// What stopped the machine short, if anything did.
    pub error: Option<E>,
    /// Whether the machine ran out of time with a request still under way.
    pub abandoned: bool,
    /// Whether no worker can still be blocked in connection 0.
    pub store_is_free: bool,
}

impl<E> Driver<E> {
    /// `None` once the machine has finished, or its time has run out.
    pub fn look(&mut self, machine: &impl Protocol, now: Duration) -> Option<Look> {
        let end = self.limit.unwrap_or_else(|| machine.store_is_lost_at());
        if self.finished || now >= end {
            return None;
        }
        let (mut worker, mut silence) = (None, Duration::ZERO);
        self.next_look = end.min(now + TICK);
        match (self.last_step, self.leading) {
            (None, _) => (self.last_step, worker) = (Some(now), Some(Worker::new(None))),
            (_, Some((kind, until))) if self.nudged || now >= until => {
                (self.leading, self.nudged) = (None, false);
                worker = Some(Worker::new(Some(kind)));
            }
            (_, Some((_, until))) => self.next_look = self.next_look.min(until),
            (Some(last_step), None) => silence = now.saturating_sub(last_step),
        }
        Some(Look {
            worker,
            sleep: self.next_look - now,
            silence,
        })
    }

    /// Further looks give the machine a moment to tell its peers.
    pub fn interrupt(&mut self, machine: &mut impl Protocol, now: Duration, reason: String) {
        machine.abort(reason);
        (self.nudged, self.limit, self.bells.worker) = (true, Some(now + GRACE), true);
    }

    /// Whether the workers are about to end, and so worth waiting for.
    pub fn is_winding_down(&self) -> bool {
        self.finished && matches!(self.blocking[Kind::Connect as usize], Progress::Idle)
    }

    /// The machine is not resumed after this.
    pub fn stop(&mut self) -> Ending<E> {
        (self.stopped, self.bells.worker) = (true, !self.finished);
        let abandoned = !self.finished || (self.is_winding_down() && self.busy.contains(&true));
        Ending {
            error: self.error.take(),
            abandoned,
            store_is_free: !abandoned && !self.busy[0],
        }
    }
}
