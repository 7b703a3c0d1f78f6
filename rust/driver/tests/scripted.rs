//! The driver by itself: a scripted machine, and each thread stepped by hand.

use std::collections::VecDeque;
use std::time::Duration;

use rankgroups_core::checkin::Reply::{Connecting, Done, Failed, Late};
use rankgroups_core::checkin::{Relay, Reply, Request, Time, WrongReply};
use rankgroups_driver::{Clock, Driver, GRACE, Protocol, TICK, Task, Worker};

const SOON: Duration = Duration::from_millis(50);
const LATER: Duration = Duration::from_secs(10);
const LOST: Duration = Duration::from_secs(30);

/// Makes these requests, and keeps the replies.
#[derive(Default)]
struct Script {
    requests: VecDeque<Request>,
    replies: Vec<Reply>,
    aborted: Vec<String>,
}

impl Protocol for Script {
    fn resume(&mut self, _: Time, reply: Option<Reply>) -> Result<Option<Request>, WrongReply> {
        self.replies.extend(reply);
        Ok(self.requests.pop_front())
    }

    fn store_is_lost_at(&self) -> Duration {
        LOST
    }

    fn abort(&mut self, reason: String) {
        self.aborted.push(reason);
    }
}

#[derive(Debug, PartialEq)]
struct Error;

impl From<WrongReply> for Error {
    fn from(_: WrongReply) -> Self {
        Self
    }
}

struct Run {
    script: Script,
    driver: Driver<Error>,
    now: Duration,
}

impl Run {
    fn new(requests: &[Request], store_is_busy: bool) -> Self {
        let requests = requests.iter().cloned().collect();
        Self {
            script: Script {
                requests,
                ..Script::default()
            },
            driver: Driver::new(store_is_busy),
            now: Duration::ZERO,
        }
    }

    /// The worker that the watcher starts at this time.
    fn worker_at(&mut self, now: Duration) -> Worker {
        self.now = now;
        self.driver.look(&self.script, now).unwrap().worker.unwrap()
    }

    fn answer(&mut self, worker: &mut Worker, result: Result<Reply, Error>) -> Option<Task> {
        let time = Time {
            running: self.now,
            ..Time::default()
        };
        self.driver.step(&mut self.script, time, worker, result)
    }

    fn step(&mut self, worker: &mut Worker) -> Option<Task> {
        self.answer(worker, Ok(Done))
    }

    /// The replies of a run that has left nothing behind.
    fn replies(mut self) -> Vec<Reply> {
        assert!(self.driver.take_bells().watcher && self.driver.is_winding_down());
        assert!(self.driver.look(&self.script, self.now).is_none());
        let ending = self.driver.stop();
        assert!(ending.store_is_free && !ending.abandoned && ending.error.is_none());
        self.script.replies
    }
}

fn on(connection: usize, request: Request) -> Option<Task> {
    Some(Task::Ask(connection, request))
}

fn write() -> Request {
    Request::Delete { key: "a".into() }
}

fn wait(until: Duration) -> Request {
    let key = "a".into();
    Request::Wait { key, until }
}

fn fetch(until: Duration) -> Request {
    let keys = vec!["a".into()];
    Request::Fetch { keys, until }
}

fn connect(until: Duration) -> Request {
    let (addresses, relay) = (Vec::new(), Relay::default());
    Request::Connect {
        addresses,
        relay,
        until,
    }
}

#[test]
fn a_prompt_run_needs_one_worker_and_one_connection() {
    let asked = [write(), wait(LATER), fetch(LATER), connect(LATER)];
    let mut run = Run::new(
        &[&asked[..], &[Request::Sleep { until: SOON }]].concat(),
        false,
    );
    let worker = &mut run.worker_at(Duration::ZERO);
    for request in asked {
        assert_eq!(run.step(worker), on(0, request));
        assert!(!run.driver.take_bells().watcher);
        let look = run.driver.look(&run.script, run.now).unwrap();
        assert!(look.worker.is_none() && look.sleep == TICK);
    }
    assert_eq!(run.step(worker), Some(Task::Sleep(SOON)));
    assert_eq!(run.step(worker), None);
    assert_eq!(run.replies(), vec![Done; 5]);
}

#[test]
fn a_late_wait_leaves_the_store_usable_and_can_be_resumed() {
    for block in [wait, fetch] {
        let mut run = Run::new(
            &[block(SOON), write(), block(2 * SOON), block(LATER)],
            false,
        );
        let first = &mut run.worker_at(Duration::ZERO);
        assert_eq!(run.step(first), on(0, block(SOON)));
        assert!(run.driver.take_bells().watcher);
        let second = &mut run.worker_at(SOON);
        assert_eq!(run.step(second), Some(Task::Open));
        assert_eq!(run.step(second), on(1, write()));
        assert_eq!(run.step(second), Some(Task::Sleep(SOON)));
        run.now += SOON;
        assert_eq!(run.step(second), Some(Task::Sleep(LATER - run.now)));
        assert_eq!(run.step(first), None);
        assert!(run.driver.take_bells().worker);
        assert_eq!(run.step(second), None);
        assert_eq!(run.replies(), [Late, Done, Late, Done]);
    }
}

#[test]
fn a_slow_connect_tells_its_step_and_a_failed_one_its_error() {
    let (mut run, failed) = (
        Run::new(&[connect(SOON), connect(LATER)], false),
        Failed {
            step: 0,
            reason: "no route".into(),
        },
    );
    let first = &mut run.worker_at(Duration::ZERO);
    run.step(first);
    let second = &mut run.worker_at(SOON);
    assert_eq!(run.step(second), Some(Task::TellStep));
    assert_eq!(run.answer(first, Ok(failed.clone())), None);
    assert_eq!(run.answer(second, Ok(Connecting(3))), None);
    assert_eq!(run.replies(), [Connecting(3), failed]);
}

#[test]
fn a_machine_may_finish_while_its_connect_is_stranded() {
    let mut run = Run::new(&[connect(SOON)], false);
    let first = &mut run.worker_at(Duration::ZERO);
    run.step(first);
    let second = &mut run.worker_at(SOON);
    run.step(second);
    assert_eq!(run.answer(second, Ok(Connecting(0))), None);
    assert!(!run.driver.is_winding_down());
    let ending = run.driver.stop();
    assert!(!ending.abandoned && !ending.store_is_free);
}

#[test]
fn a_busy_connection_is_left_alone() {
    let mut run = Run::new(&[write(), wait(LATER)], true);
    let worker = &mut run.worker_at(Duration::ZERO);
    assert_eq!(run.step(worker), Some(Task::Open));
    assert_eq!(run.step(worker), on(1, write()));
    assert_eq!(run.step(worker), on(1, wait(LATER)));
}

#[test]
fn a_silent_store_is_given_up_on_and_the_machine_is_not_resumed() {
    let mut run = Run::new(&[write(), write()], false);
    let worker = &mut run.worker_at(Duration::ZERO);
    run.step(worker);
    assert_eq!(run.driver.look(&run.script, LATER).unwrap().silence, LATER);
    assert!(run.driver.look(&run.script, LOST).is_none());
    let ending = run.driver.stop();
    assert!(ending.abandoned && !ending.store_is_free);
    assert_eq!((run.step(worker), run.script.replies), (None, vec![]));
}

#[test]
fn an_error_in_any_task_stops_the_machine() {
    for (request, store_is_busy) in [(write(), false), (write(), true), (wait(LATER), false)] {
        let mut run = Run::new(&[request, write()], store_is_busy);
        let worker = &mut run.worker_at(Duration::ZERO);
        run.step(worker);
        assert_eq!(run.answer(worker, Err(Error)), None);
        assert_eq!(
            (run.driver.stop().error, run.script.replies),
            (Some(Error), vec![])
        );
    }
}

#[test]
fn an_interruption_wakes_the_machine_wherever_it_waits_and_gives_it_a_moment() {
    let mut run = Run::new(&[wait(LATER), wait(LATER), wait(LATER)], false);
    let first = &mut run.worker_at(Duration::ZERO);
    run.step(first);
    run.driver.interrupt(&mut run.script, SOON, "once".into());
    let second = &mut run.worker_at(SOON);
    assert_eq!(run.step(second), Some(Task::Sleep(LATER - SOON)));
    run.driver.take_bells();
    run.driver.interrupt(&mut run.script, SOON, "twice".into());
    assert!(run.driver.take_bells().worker);
    assert_eq!(run.step(second), Some(Task::Sleep(LATER - SOON)));
    assert_eq!(run.script.replies, [Late, Late]);
    assert_eq!(run.script.aborted, ["once", "twice"]);
    assert!(run.driver.look(&run.script, GRACE).is_some());
    assert!(run.driver.look(&run.script, SOON + GRACE).is_none());
}

#[test]
fn a_gap_counts_as_a_suspension_only_while_the_clock_is_watched() {
    let (watched, unwatched, gap) = (
        Clock::new(1.0),
        Clock::new(1.0),
        Duration::from_millis(1600),
    );
    watched.watch(true);
    std::thread::sleep(gap);
    let (watched, unwatched) = (watched.read(), unwatched.read());
    assert!(watched.suspended >= gap - TICK && (TICK..gap).contains(&watched.running));
    assert!(unwatched.suspended.is_zero() && unwatched.running >= gap);
}
