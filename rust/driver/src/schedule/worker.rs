//! The threads that run the machine, and block in its actions.

use std::time::Duration;

use rankgroups_core::checkin::{Action, Loss, Reply, Time};

use super::{ActionState, Kind, Protocol, Scheduler};

/// What a worker's thread does next. Unless it says otherwise, the reply is `Done`.
#[derive(Debug, PartialEq, Eq)]
pub enum Task {
    /// Answer this on the connection of that index, however long it takes.
    Ask(usize, Action),
    /// Answer this, which needs no connection. It is never a `Sleep`.
    Do(Action),
    /// Open the next connection to the store. Connection 0 is there from the start.
    Reconnect,
    /// Reply `Connecting`, with the step that the connect is in.
    TellStep,
    /// Sleep for so long, or until the worker is woken.
    Sleep(Duration),
}

pub struct Worker {
    pub(super) place: Place,
    pub(super) losses: u32,
}

pub(super) enum Place {
    /// About to start the machine.
    First,
    /// About to tell it that an action of this kind is late.
    TakingOver(Kind),
    /// About to tell it that the store is lost.
    AfterSilence,
    Asking,
    /// Opening a connection for this action.
    Opening(Action),
    /// In an action, on that connection.
    Blocked(Kind, usize),
    /// Waiting until then for an action that an earlier worker is blocked in.
    Rejoining(Kind, Duration),
}

/// A worker either has something to do, or has a reply for the machine.
enum Move {
    Do(Place, Task),
    Resume(Option<Reply>),
}

impl Scheduler {
    /// Whether the result of this worker's task still counts.
    pub fn employs(&self, worker: &Worker) -> bool {
        !self.stopped && worker.losses == self.losses
    }

    /// Takes the result of the worker's last task (`Done` at first). `None` ends its thread.
    pub fn step(
        &mut self,
        machine: &mut impl Protocol,
        time: Time,
        worker: &mut Worker,
        result: Reply,
    ) -> Option<Task> {
        if !self.employs(worker) {
            return None;
        }
        let now = time.running;
        let mut next = match (std::mem::replace(&mut worker.place, Place::Asking), result) {
            (Place::Blocked(kind, connection), result) => self.unblock(kind, connection, result)?,
            (Place::Asking, result) | (_, result @ Reply::Lost(_)) => Move::Resume(Some(result)),
            (Place::First, _) => Move::Resume(None),
            (Place::TakingOver(kind), _) => late(kind),
            (Place::AfterSilence, _) => Move::Resume(Some(Reply::Lost(Loss::Silent))),
            (Place::Rejoining(kind, until), _) => self.rejoin(kind, until, now),
            (Place::Opening(action), _) => {
                self.busy.push(false);
                self.serve(action, now)
            }
        };
        loop {
            let reply = match next {
                Move::Resume(reply) => reply,
                Move::Do(place, task) => {
                    worker.place = place;
                    return Some(task);
                }
            };
            if let Some(Reply::Lost(_)) = reply {
                self.abandon();
                worker.losses = self.losses;
            }
            self.last_step = Some(now);
            let Some(action) = machine.resume(time, reply) else {
                (self.finished, self.wakeups.watcher) = (true, true);
                return None;
            };
            next = self.serve(action, now);
        }
    }

    fn serve(&mut self, action: Action, now: Duration) -> Move {
        let blocks = match action {
            Action::Wait { until, .. } => Some((Kind::Wait, until)),
            Action::Fetch { until, .. } => Some((Kind::Fetch, until)),
            Action::Connect { until, .. } => Some((Kind::Connect, until)),
            Action::Sleep { until } => {
                return Move::Do(Place::Asking, Task::Sleep(until.saturating_sub(now)));
            }
            Action::Use { .. }
            | Action::Close
            | Action::Prepare { .. }
            | Action::Rebind { .. }
            | Action::Probe { .. }
            | Action::Log { .. } => {
                return Move::Do(Place::Asking, Task::Do(action));
            }
            _ => None,
        };
        let is_idle = |kind: Kind| matches!(self.blocking[kind as usize], ActionState::Idle);
        if let Some((kind, until)) = blocks.filter(|&(kind, _)| !is_idle(kind)) {
            return self.rejoin(kind, until, now);
        }
        let Some(connection) = (self.first_own..self.busy.len()).find(|&i| !self.busy[i]) else {
            return Move::Do(Place::Opening(action), Task::Reconnect);
        };
        let Some((kind, until)) = blocks else {
            return Move::Do(Place::Asking, Task::Ask(connection, action));
        };
        self.busy[connection] = true;
        self.blocking[kind as usize] = ActionState::UnderWay;
        self.leading = blocks;
        self.wakeups.watcher |= self.nudged || until < self.next_look;
        let place = Place::Blocked(kind, connection);
        Move::Do(place, Task::Ask(connection, action))
    }

    /// `None` if another worker has taken over meanwhile.
    fn unblock(&mut self, kind: Kind, connection: usize, result: Reply) -> Option<Move> {
        self.busy[connection] = false;
        if self.leading.take_if(|(own, _)| *own == kind).is_none() {
            (self.blocking[kind as usize], self.wakeups.worker) =
                (ActionState::Ended(result), true);
            return None;
        }
        self.blocking[kind as usize] = ActionState::Idle;
        Some(Move::Resume(Some(result)))
    }

    fn rejoin(&mut self, kind: Kind, until: Duration, now: Duration) -> Move {
        let (nudged, progress) = (
            std::mem::take(&mut self.nudged),
            &mut self.blocking[kind as usize],
        );
        if let ActionState::Ended(result) = std::mem::replace(progress, ActionState::UnderWay) {
            *progress = ActionState::Idle;
            return Move::Resume(Some(result));
        }
        match nudged || now >= until {
            true => late(kind),
            false => Move::Do(Place::Rejoining(kind, until), Task::Sleep(until - now)),
        }
    }
}

fn late(kind: Kind) -> Move {
    match kind {
        Kind::Connect => Move::Do(Place::Asking, Task::TellStep),
        Kind::Wait | Kind::Fetch => Move::Resume(Some(Reply::Late)),
    }
}
