//! The threads that run the machine, and block in its requests.

use std::time::Duration;

use rankgroups_core::checkin::{Reply, Request, Time, WrongReply};

use crate::{Driver, Kind, Progress, Protocol};

/// What a worker's thread does next. Unless it says otherwise, the reply is `Done`.
#[derive(Debug, PartialEq, Eq)]
pub enum Task {
    /// Answer this on the connection of that index, however long it takes. It is never a `Sleep`.
    Ask(usize, Request),
    /// Open the next connection to the store. Connection 0 is there from the start.
    Open,
    /// Reply `Connecting`, with the step that the connect is in.
    TellStep,
    /// Sleep for so long, or until the worker's bell rings.
    Sleep(Duration),
}

pub struct Worker(Place);

enum Place {
    /// About to tell the machine that a request of this kind is late, or else to start it.
    New(Option<Kind>),
    Asking,
    /// Opening a connection for this request.
    Opening(Request),
    /// In a request, on that connection.
    Blocked(Kind, usize),
    /// Waiting until then for a request that an earlier worker is blocked in.
    Rejoining(Kind, Duration),
}

impl Worker {
    pub(crate) fn new(late: Option<Kind>) -> Self {
        Self(Place::New(late))
    }
}

/// A worker either has something to do, or has a reply for the machine.
enum Move<E> {
    Do(Place, Task),
    Resume(Result<Option<Reply>, E>),
}

impl<E: From<WrongReply>> Driver<E> {
    /// Takes the result of the worker's last task (`Done` at first). `None` ends its thread.
    pub fn step(
        &mut self,
        machine: &mut impl Protocol,
        time: Time,
        worker: &mut Worker,
        result: Result<Reply, E>,
    ) -> Option<Task> {
        if self.stopped {
            return None;
        }
        let now = time.running;
        let mut next = match (std::mem::replace(&mut worker.0, Place::Asking), result) {
            (Place::Blocked(kind, connection), result) => self.unblock(kind, connection, result)?,
            (Place::Asking, result) | (_, result @ Err(_)) => Move::Resume(result.map(Some)),
            (Place::New(None), _) => Move::Resume(Ok(None)),
            (Place::New(Some(kind)), _) => late(kind),
            (Place::Rejoining(kind, until), _) => self.rejoin(kind, until, now),
            (Place::Opening(request), _) => {
                self.busy.push(false);
                self.serve(request, now)
            }
        };
        loop {
            let reply = match next {
                Move::Resume(reply) => reply,
                Move::Do(place, task) => {
                    worker.0 = place;
                    return Some(task);
                }
            };
            self.last_step = Some(now);
            match reply.and_then(|reply| Ok(machine.resume(time, reply)?)) {
                Ok(Some(request)) => next = self.serve(request, now),
                ended => {
                    (self.error, self.finished, self.bells.watcher) = (ended.err(), true, true);
                    return None;
                }
            }
        }
    }

    fn serve(&mut self, request: Request, now: Duration) -> Move<E> {
        let blocks = match request {
            Request::Wait { until, .. } => Some((Kind::Wait, until)),
            Request::Fetch { until, .. } => Some((Kind::Fetch, until)),
            Request::Connect { until, .. } => Some((Kind::Connect, until)),
            Request::Sleep { until } => {
                return Move::Do(Place::Asking, Task::Sleep(until.saturating_sub(now)));
            }
            Request::Probe { .. } | Request::Log { .. } => {
                return Move::Do(Place::Asking, Task::Ask(0, request));
            }
            _ => None,
        };
        let is_idle = |kind: Kind| matches!(self.blocking[kind as usize], Progress::Idle);
        if let Some((kind, until)) = blocks.filter(|&(kind, _)| !is_idle(kind)) {
            return self.rejoin(kind, until, now);
        }
        let Some(connection) = (self.first_own..self.busy.len()).find(|&i| !self.busy[i]) else {
            return Move::Do(Place::Opening(request), Task::Open);
        };
        let Some((kind, until)) = blocks else {
            return Move::Do(Place::Asking, Task::Ask(connection, request));
        };
        self.busy[connection] = true;
        self.blocking[kind as usize] = Progress::UnderWay;
        self.leading = blocks;
        self.bells.watcher |= self.nudged || until < self.next_look;
        let place = Place::Blocked(kind, connection);
        Move::Do(place, Task::Ask(connection, request))
    }

    /// `None` if another worker has taken over meanwhile.
    fn unblock(
        &mut self,
        kind: Kind,
        connection: usize,
        result: Result<Reply, E>,
    ) -> Option<Move<E>> {
        self.busy[connection] = false;
        if self.leading.take_if(|(own, _)| *own == kind).is_none() {
            (self.blocking[kind as usize], self.bells.worker) = (Progress::Ended(result), true);
            return None;
        }
        self.blocking[kind as usize] = Progress::Idle;
        Some(Move::Resume(result.map(Some)))
    }

    fn rejoin(&mut self, kind: Kind, until: Duration, now: Duration) -> Move<E> {
        let (nudged, progress) = (
            std::mem::take(&mut self.nudged),
            &mut self.blocking[kind as usize],
        );
        if let Progress::Ended(result) = std::mem::replace(progress, Progress::UnderWay) {
            *progress = Progress::Idle;
            return Move::Resume(result.map(Some));
        }
        match nudged || now >= until {
            true => late(kind),
            false => Move::Do(Place::Rejoining(kind, until), Task::Sleep(until - now)),
        }
    }
}

fn late<E>(kind: Kind) -> Move<E> {
    match kind {
        Kind::Connect => Move::Do(Place::Asking, Task::TellStep),
        Kind::Wait | Kind::Fetch => Move::Resume(Ok(Some(Reply::Late))),
    }
}
