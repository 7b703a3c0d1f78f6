//! Decides what each thread of a call does next.
//!
//! Store calls and constructors block without regard to deadlines or signals, so a worker runs the
//! machine while a watcher looks at the clock. In a prompt call that one worker does everything.
//! When a wait is late, a new worker takes over on a further connection, and the old one stays
//! behind as the wait's owner.

mod watcher;
mod worker;

use std::time::Duration;

use rankgroups_core::Timing;
use rankgroups_core::checkin::{Action, Machine, Reply, Time};

pub use watcher::Look;
pub use worker::{Task, Worker};

/// What makes the actions.
pub trait Protocol {
    fn resume(&mut self, time: Time, reply: Option<Reply>) -> Option<Action>;
    fn store_is_lost_at(&self) -> Duration;
    fn abort(&mut self, reason: String);
}

impl Protocol for Machine {
    fn resume(&mut self, time: Time, reply: Option<Reply>) -> Option<Action> {
        self.resume(time, reply)
            .expect("each reply fits its action")
    }

    fn store_is_lost_at(&self) -> Duration {
        self.store_is_lost_at()
    }

    fn abort(&mut self, reason: String) {
        self.abort(reason);
    }
}

/// The actions that block. At most one of each kind is under way.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Kind {
    Wait,
    Fetch,
    Connect,
}

enum ActionState {
    Idle,
    UnderWay,
    Ended(Reply),
}

/// Who is to be woken.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Wakeups {
    pub watcher: bool,
    pub worker: bool,
}

/// What the watcher and the workers share.
pub struct Scheduler {
    /// Per connection, whether a blocking action is in it.
    busy: Vec<bool>,
    /// The connections before this one are another call's.
    first_own: usize,
    /// By [`Kind`].
    blocking: [ActionState; 3],
    /// What the worker that runs the machine is blocked in, and when that is late.
    leading: Option<(Kind, Duration)>,
    /// When the machine was last resumed, from the watcher's first look on.
    last_step: Option<Duration>,
    /// When the watcher looks next, unless it is woken.
    next_look: Duration,
    /// Once interrupted, when the watcher gives up.
    limit: Option<Duration>,
    /// Whether the machine has yet to learn that it was aborted.
    nudged: bool,
    finished: bool,
    /// Whether the watcher has gone.
    stopped: bool,
    /// How many stores have been lost. A worker from before a loss is dismissed.
    losses: u32,
    /// Whether one was left in a lost store.
    has_stranded: bool,
    tick: Duration,
    after_interrupt: Duration,
    wakeups: Wakeups,
}

impl Scheduler {
    pub fn new(timing: &Timing) -> Self {
        Self {
            busy: vec![false],
            first_own: 0,
            blocking: [const { ActionState::Idle }; 3],
            leading: None,
            last_step: None,
            next_look: Duration::ZERO,
            limit: None,
            nudged: false,
            finished: false,
            stopped: false,
            losses: 0,
            has_stranded: false,
            tick: timing.tick,
            after_interrupt: timing.after_interrupt,
            wakeups: Wakeups::default(),
        }
    }

    /// The call has turned to a store. If that `is_busy`, connection 0 is left alone.
    pub fn turn(&mut self, is_busy: bool) {
        (self.busy, self.first_own) = (vec![false], is_busy.into());
    }

    pub fn take_stranding(&mut self) -> bool {
        std::mem::take(&mut self.has_stranded)
    }

    /// Gives up on all that is under way.
    fn abandon(&mut self) {
        self.has_stranded |= self.busy.contains(&true);
        (self.losses, self.leading) = (self.losses + 1, None);
        self.blocking = [const { ActionState::Idle }; 3];
        self.turn(false);
    }

    /// Says whom to wake. Call it after each step of a worker, and after an interruption.
    pub fn take_wakeups(&mut self) -> Wakeups {
        std::mem::take(&mut self.wakeups)
    }
}
