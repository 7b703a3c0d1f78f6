//! The scheduler by itself: a scripted machine, and each thread stepped by hand.

use std::collections::VecDeque;
use std::time::Duration;

use rankgroups_core::Timing;
use rankgroups_core::checkin::Reply::{Connecting, Done, Failed, Late};
use rankgroups_core::checkin::{Action, Loss, Relay, Reply, Time};
use rankgroups_driver::Clock;
use rankgroups_driver::schedule::{Protocol, Scheduler, Task, Worker};

const TICK: Duration = Timing::DEFAULT.tick;
const GRACE: Duration = Timing::DEFAULT.after_interrupt;
const SOON: Duration = Duration::from_millis(50);
const LATER: Duration = Duration::from_secs(10);
const LOST: Duration = Duration::from_secs(30);

/// Makes these actions, and keeps the replies.
#[derive(Default)]
struct Script {
    actions: VecDeque<Action>,
    replies: Vec<Reply>,
    aborted: Vec<String>,
}

impl Protocol for Script {
    fn resume(&mut self, _: Time, reply: Option<Reply>) -> Option<Action> {
        self.replies.extend(reply);
        self.actions.pop_front()
    }

    fn store_is_lost_at(&self) -> Duration {
        LOST
    }

    fn abort(&mut self, reason: String) {
        self.aborted.push(reason);
    }
}

struct Run {
    script: Script,
    scheduler: Scheduler,
    now: Duration,
}

impl Run {
    fn new(actions: &[Action], store_is_busy: bool) -> Self {
        let actions = actions.iter().cloned().collect();
        let mut scheduler = Scheduler::new(&Timing::DEFAULT);
        scheduler.turn(store_is_busy);
        Self {
            script: Script {
                actions,
                ..Script::default()
            },
            scheduler,
            now: Duration::ZERO,
        }
    }

    /// The worker that the watcher starts at this time.
    fn worker_at(&mut self, now: Duration) -> Worker {
        self.now = now;
        self.scheduler
            .look(&self.script, now)
            .unwrap()
            .worker
            .unwrap()
    }

    fn answer(&mut self, worker: &mut Worker, result: Reply) -> Option<Task> {
        let time = Time {
            running: self.now,
            ..Time::default()
        };
        self.scheduler.step(&mut self.script, time, worker, result)
    }

    fn step(&mut self, worker: &mut Worker) -> Option<Task> {
        self.answer(worker, Done)
    }

    /// The replies of a run that has left nothing behind.
    fn replies(mut self) -> Vec<Reply> {
        assert!(self.scheduler.take_wakeups().watcher);
        assert!(self.scheduler.look(&self.script, self.now).is_none());
        assert!(!self.scheduler.stop() && !self.scheduler.take_stranding());
        self.script.replies
    }
}

fn on(connection: usize, action: Action) -> Option<Task> {
    Some(Task::Ask(connection, action))
}

fn write() -> Action {
    Action::Delete { key: "a".into() }
}

fn wait(until: Duration) -> Action {
    let key = "a".into();
    Action::Wait { key, until }
}

fn fetch(until: Duration) -> Action {
    let keys = vec!["a".into()];
    Action::Fetch { keys, until }
}

fn connect(until: Duration) -> Action {
    let (addresses, relay) = (Vec::new(), Relay::default());
    Action::Connect {
        epoch: 0,
        addresses,
        relay,
        until,
    }
}

#[test]
fn a_prompt_run_needs_one_worker_and_one_connection() {
    let asked = [write(), wait(LATER), fetch(LATER), connect(LATER)];
    let mut run = Run::new(
        &[&asked[..], &[Action::Sleep { until: SOON }]].concat(),
        false,
    );
    let worker = &mut run.worker_at(Duration::ZERO);
    for action in asked {
        assert_eq!(run.step(worker), on(0, action));
        assert!(!run.scheduler.take_wakeups().watcher);
        let look = run.scheduler.look(&run.script, run.now).unwrap();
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
        assert!(run.scheduler.take_wakeups().watcher);
        let second = &mut run.worker_at(SOON);
        assert_eq!(run.step(second), Some(Task::Reconnect));
        assert_eq!(run.step(second), on(1, write()));
        assert_eq!(run.step(second), Some(Task::Sleep(SOON)));
        run.now += SOON;
        assert_eq!(run.step(second), Some(Task::Sleep(LATER - run.now)));
        assert_eq!(run.step(first), None);
        assert!(run.scheduler.take_wakeups().worker);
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
    assert_eq!(run.answer(first, failed.clone()), None);
    assert_eq!(run.answer(second, Connecting(3)), None);
    assert_eq!(run.replies(), [Connecting(3), failed]);
}

#[test]
fn a_machine_may_finish_while_its_connect_is_stranded() {
    let mut run = Run::new(&[connect(SOON)], false);
    let first = &mut run.worker_at(Duration::ZERO);
    run.step(first);
    let second = &mut run.worker_at(SOON);
    run.step(second);
    assert_eq!(run.answer(second, Connecting(0)), None);
    assert!(run.scheduler.look(&run.script, SOON).is_none());
    assert!(!run.scheduler.stop());
}

#[test]
fn a_busy_connection_is_left_alone() {
    let mut run = Run::new(&[write(), wait(LATER)], true);
    let worker = &mut run.worker_at(Duration::ZERO);
    assert_eq!(run.step(worker), Some(Task::Reconnect));
    assert_eq!(run.step(worker), on(1, write()));
    assert_eq!(run.step(worker), on(1, wait(LATER)));
}

#[test]
fn a_silent_store_is_given_up_on_and_its_late_answer_is_not_heard() {
    let mut run = Run::new(&[write(), Action::Close], false);
    let first = &mut run.worker_at(Duration::ZERO);
    run.step(first);
    assert_eq!(
        run.scheduler.look(&run.script, LATER).unwrap().silence,
        LATER
    );
    let second = &mut run.worker_at(LOST);
    assert_eq!(run.step(second), Some(Task::Do(Action::Close)));
    assert!(run.scheduler.take_stranding());
    assert_eq!(run.step(first), None);
    assert_eq!(run.script.replies, [Reply::Lost(Loss::Silent)]);
}

#[test]
fn an_error_in_any_task_reaches_the_machine() {
    for (action, store_is_busy) in [(write(), false), (write(), true), (wait(LATER), false)] {
        let (mut run, lost) = (
            Run::new(&[action], store_is_busy),
            Reply::Lost(Loss::Raised),
        );
        let worker = &mut run.worker_at(Duration::ZERO);
        run.step(worker);
        assert_eq!(run.answer(worker, lost.clone()), None);
        assert_eq!(run.replies(), [lost]);
    }
}

#[test]
fn a_wait_in_a_lost_store_is_not_resumed_in_the_next() {
    let mut run = Run::new(&[wait(SOON), write(), wait(LATER)], false);
    let first = &mut run.worker_at(Duration::ZERO);
    run.step(first);
    let second = &mut run.worker_at(SOON);
    assert_eq!(run.step(second), Some(Task::Reconnect));
    assert_eq!(
        run.answer(second, Reply::Lost(Loss::Raised)),
        on(0, wait(LATER))
    );
    assert!(run.scheduler.take_stranding());
    assert_eq!(run.step(first), None);
}

#[test]
fn an_interruption_wakes_the_machine_wherever_it_waits_and_gives_it_a_moment() {
    let mut run = Run::new(&[wait(LATER), wait(LATER), wait(LATER)], false);
    let first = &mut run.worker_at(Duration::ZERO);
    run.step(first);
    run.scheduler
        .interrupt(&mut run.script, SOON, "once".into());
    let second = &mut run.worker_at(SOON);
    assert_eq!(run.step(second), Some(Task::Sleep(LATER - SOON)));
    run.scheduler.take_wakeups();
    run.scheduler
        .interrupt(&mut run.script, SOON, "twice".into());
    assert!(run.scheduler.take_wakeups().worker);
    assert_eq!(run.step(second), Some(Task::Sleep(LATER - SOON)));
    assert_eq!(run.script.replies, [Late, Late]);
    assert_eq!(run.script.aborted, ["once", "twice"]);
    assert!(run.scheduler.look(&run.script, GRACE).is_some());
    assert!(run.scheduler.look(&run.script, SOON + GRACE).is_none());
}

#[test]
fn a_gap_counts_as_a_suspension_only_while_the_clock_is_watched() {
    let (watched, unwatched, gap) = (
        Clock::new(&Timing::DEFAULT),
        Clock::new(&Timing::DEFAULT),
        Duration::from_millis(1600),
    );
    watched.watch(true);
    std::thread::sleep(gap);
    let (watched, unwatched) = (watched.read(), unwatched.read());
    assert!(watched.suspended >= gap - TICK && (TICK..gap).contains(&watched.running));
    assert!(unwatched.suspended.is_zero() && unwatched.running >= gap);
}
