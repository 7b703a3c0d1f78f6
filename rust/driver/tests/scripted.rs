//! The driver by itself, under a scripted machine and over a store in memory.

use std::collections::{HashSet, VecDeque};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use rankgroups_core::checkin::{Relay, Reply, Request, Time, WrongReply};
use rankgroups_driver::{Clock, Driver, Ending, Host, Protocol, lock};

const SOON: Duration = Duration::from_millis(50);
const NEVER: Duration = Duration::from_secs(30);

/// Makes these requests, and keeps the replies.
struct Script {
    requests: VecDeque<Request>,
    lost_at: Duration,
    replies: Vec<Reply>,
    aborted: Vec<String>,
}

impl Protocol for Script {
    fn resume(&mut self, _: Time, reply: Option<Reply>) -> Result<Option<Request>, WrongReply> {
        self.replies.extend(reply);
        Ok(self.requests.pop_front())
    }

    fn store_is_lost_at(&self) -> Duration {
        self.lost_at
    }

    fn abort(&mut self, reason: String) {
        self.aborted.push(reason);
    }
}

#[derive(Default)]
struct Contents {
    keys: HashSet<String>,
    opened: usize,
    /// The connections that a request is in, and that of each request so far.
    occupied: HashSet<usize>,
    used: Vec<usize>,
}

/// `Connect` waits for the key "release" and then fails. `Delete` is an error.
#[derive(Default)]
struct Store {
    contents: Mutex<Contents>,
    changed: Condvar,
}

impl Store {
    fn set(&self, key: &str) {
        lock(&self.contents).keys.insert(key.into());
        self.changed.notify_all();
    }

    fn wait_until(&self, holds: impl Fn(&Contents) -> bool) {
        let (changed, contents) = (&self.changed, lock(&self.contents));
        let (_contents, waited) =
            (changed.wait_timeout_while(contents, NEVER, |c| !holds(c))).unwrap();
        assert!(!waited.timed_out());
    }

    fn wait(&self, key: &str) {
        self.wait_until(|contents| contents.keys.contains(key));
    }
}

impl Host for Store {
    type Error = String;

    fn enter<T>(&self, work: impl FnOnce() -> T) -> T {
        work()
    }

    fn idle<T: Send>(&self, wait: impl FnOnce() -> T + Send) -> T {
        wait()
    }

    fn open(&self) -> Result<(), String> {
        lock(&self.contents).opened += 1;
        Ok(())
    }

    fn answer(&self, connection: usize, request: Request) -> Result<Reply, String> {
        let mut contents = lock(&self.contents);
        if connection > contents.opened || !contents.occupied.insert(connection) {
            return Err(format!("connection {connection} is closed or in use"));
        }
        contents.used.push(connection);
        drop(contents);
        self.changed.notify_all();
        let mut reply = Ok(Reply::Done);
        match request {
            Request::Set { key, .. } => self.set(&key),
            Request::Wait { key, .. } => self.wait(&key),
            Request::Fetch { keys, .. } => keys.iter().for_each(|key| self.wait(key)),
            Request::Connect { .. } => {
                self.wait("release");
                reply = Ok(Reply::Failed("no route".into()));
            }
            _ => reply = Err("the store has gone".into()),
        }
        lock(&self.contents).occupied.remove(&connection);
        reply
    }

    fn step(&self) -> Result<usize, String> {
        Ok(3)
    }

    fn error(&self, wrong: WrongReply) -> String {
        wrong.to_string()
    }
}

struct Run {
    script: Arc<Mutex<Script>>,
    driver: Arc<Driver<Script, Store>>,
}

impl Run {
    fn start(requests: &[Request], lost_at: Duration, store_is_busy: bool) -> Self {
        let script = Arc::new(Mutex::new(Script {
            requests: requests.iter().cloned().collect(),
            lost_at,
            replies: Vec::new(),
            aborted: Vec::new(),
        }));
        let clock = Arc::new(Clock::new(1.0));
        let driver = Driver::new(script.clone(), Store::default(), clock, store_is_busy);
        let driver = Arc::new(driver);
        driver.start().unwrap();
        Self { script, driver }
    }

    fn finish(&self) -> Ending<String> {
        while self.driver.watch().unwrap().is_some() {}
        self.driver.stop()
    }

    /// The replies of a run that leaves nothing behind.
    fn replies(&self) -> Vec<Reply> {
        let ending = self.finish();
        assert_eq!(ending.error, None);
        assert!(ending.store_is_free && !ending.abandoned);
        lock(&self.script).replies.clone()
    }

    fn connections(&self) -> Vec<usize> {
        lock(&self.driver.host().contents).used.clone()
    }
}

fn set(key: &str) -> Request {
    let (key, value) = (key.into(), Vec::new());
    Request::Set { key, value }
}

fn wait(key: &str, until: Duration) -> Request {
    let key = key.into();
    Request::Wait { key, until }
}

fn fetch(key: &str, until: Duration) -> Request {
    let keys = vec![key.into()];
    Request::Fetch { keys, until }
}

fn connect(until: Duration) -> Request {
    Request::Connect {
        addresses: Vec::new(),
        relay: Relay::default(),
        until,
    }
}

#[test]
fn a_prompt_run_needs_one_connection() {
    let nap = Request::Sleep { until: SOON };
    let run = Run::start(
        &[set("a"), wait("a", NEVER), nap, fetch("a", NEVER)],
        NEVER,
        false,
    );
    assert_eq!(run.replies(), vec![Reply::Done; 4]);
    assert_eq!(run.connections(), [0, 0, 0]);
}

#[test]
fn a_late_wait_leaves_the_store_usable_and_can_be_resumed() {
    use Reply::{Done, Late};
    for block in [wait, fetch] {
        let (late, later) = (block("a", SOON), block("a", 2 * SOON));
        let requests = [late, set("b"), later, set("a"), block("a", NEVER)];
        let run = Run::start(&requests, NEVER, false);
        assert_eq!(run.replies(), [Late, Done, Late, Done, Done]);
        let mut connections = run.connections();
        connections.sort();
        assert_eq!(connections, [0, 1, 1]);
    }
}

#[test]
fn a_slow_connect_tells_its_step_and_a_failed_one_its_error() {
    let run = Run::start(
        &[connect(SOON), set("release"), connect(NEVER)],
        NEVER,
        false,
    );
    let failed = Reply::Failed("no route".into());
    assert_eq!(run.replies(), [Reply::Connecting(3), Reply::Done, failed]);
}

#[test]
fn a_machine_may_finish_while_its_connect_is_stranded() {
    let run = Run::start(&[connect(SOON)], NEVER, false);
    let ending = run.finish();
    assert!(!ending.abandoned && !ending.store_is_free);
    run.driver.host().set("release");
}

#[test]
fn a_busy_connection_is_left_alone() {
    let run = Run::start(&[set("a"), wait("a", NEVER)], NEVER, true);
    run.replies();
    assert_eq!(run.connections(), [1, 1]);
}

#[test]
fn a_silent_store_is_given_up_on_and_the_machine_is_not_resumed() {
    let run = Run::start(&[wait("a", NEVER), set("b")], SOON, false);
    run.driver.host().wait_until(|store| !store.used.is_empty());
    let ending = run.finish();
    assert!(ending.abandoned && !ending.store_is_free);
    run.driver.host().set("a");
    while Arc::strong_count(&run.driver) > 1 {
        std::thread::sleep(SOON);
    }
    assert_eq!(lock(&run.script).replies, []);
}

#[test]
fn an_error_stops_the_machine() {
    let run = Run::start(
        &[Request::Delete { key: "a".into() }, set("b")],
        NEVER,
        false,
    );
    assert_eq!(run.finish().error.as_deref(), Some("the store has gone"));
    assert_eq!(run.connections(), [0]);
}

#[test]
fn an_interruption_wakes_the_machine_wherever_it_waits() {
    use Reply::{Done, Late};
    let (first, again) = (
        vec![wait("a", NEVER)],
        vec![wait("a", SOON), set("b"), wait("a", NEVER)],
    );
    for (mut requests, mut expected) in [(first, vec![Late]), (again, vec![Late, Done, Late])] {
        let answered = requests.len().div_ceil(2);
        requests.extend([set("a"), wait("a", NEVER)]);
        expected.extend([Done, Done]);
        let run = Run::start(&requests, NEVER, false);
        while run.connections().len() < answered {
            run.driver.watch().unwrap();
        }
        run.driver.interrupt("Ctrl-C".into());
        assert_eq!(run.replies(), expected);
        assert_eq!(lock(&run.script).aborted, ["Ctrl-C"]);
    }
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
    assert!(watched.suspended >= gap && watched.running < gap);
    assert!(unwatched.suspended.is_zero() && unwatched.running >= gap);
}
