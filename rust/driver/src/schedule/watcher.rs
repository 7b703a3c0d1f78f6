//! The watcher, which never sleeps for longer than a tick.

use std::time::Duration;

use super::worker::Place;
use super::{ActionState, Kind, Protocol, Scheduler, Worker};

/// What the watcher does before it looks again.
pub struct Look {
    /// To be started on a thread.
    pub worker: Option<Worker>,
    pub sleep: Duration,
    /// For how long the store has left an action that does not block unanswered.
    pub silence: Duration,
}

impl Scheduler {
    /// `None` once the machine has finished, or its time after an interruption has run out.
    pub fn look(&mut self, machine: &impl Protocol, now: Duration) -> Option<Look> {
        let end = self.limit.unwrap_or_else(|| machine.store_is_lost_at());
        if self.finished || (self.limit.is_some() && now >= end) {
            return None;
        }
        let (mut place, mut silence) = (None, Duration::ZERO);
        self.next_look = if now < end {
            end.min(now + self.tick)
        } else {
            now + self.tick
        };
        match (self.last_step, self.leading) {
            (None, _) => (self.last_step, place) = (Some(now), Some(Place::First)),
            _ if now >= end => {
                self.abandon();
                (self.has_stranded, place) = (true, Some(Place::AfterSilence));
            }
            (_, Some((kind, until))) if self.nudged || now >= until => {
                (self.leading, self.nudged) = (None, false);
                place = Some(Place::TakingOver(kind));
            }
            (_, Some((_, until))) => self.next_look = self.next_look.min(until),
            (Some(last_step), None) => silence = now.saturating_sub(last_step),
        }
        Some(Look {
            worker: place.map(|place| Worker {
                place,
                losses: self.losses,
            }),
            sleep: self.next_look - now,
            silence,
        })
    }

    /// Further looks give the machine a moment to tell its peers.
    pub fn interrupt(&mut self, machine: &mut impl Protocol, now: Duration, reason: String) {
        machine.abort(reason);
        (self.nudged, self.limit) = (true, Some(now + self.after_interrupt));
        (self.wakeups.watcher, self.wakeups.worker) = (true, true);
    }

    /// The machine is not resumed after this. Returns whether a worker may be left in the store.
    pub fn stop(&mut self) -> bool {
        self.stopped = true;
        let is_connecting = !matches!(self.blocking[Kind::Connect as usize], ActionState::Idle);
        !self.finished || (!is_connecting && self.busy.contains(&true))
    }
}
