//! Turns the protocol, written as ordinary `async` code, into a machine that is stepped by hand.

use std::future::{Future, poll_fn};
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use super::member::Member;
use super::request::{Kind, Reply, Request, WrongReply};
use super::{Config, Epoch, Outcome, Rank, Server, Signers, Slowest};

/// How long the store may be silent past the deadline, and once the outcome is known. Both are
/// longer than the protocol then waits for any peer.
const SILENCE: Duration = Duration::from_secs(2);
const SILENCE_AT_THE_END: Duration = Duration::from_millis(4500);
/// A distant store is given so many of its round trips on top.
const TRIPS_OF_SILENCE: u32 = 8;
const LONGEST_LAG: Duration = Duration::from_secs(5);

/// The time since the call began, in two parts.
#[derive(Debug, Clone, Copy, Default)]
pub struct Time {
    /// Deadlines go by this alone, so that a process that resumes first finds out what its peers
    /// have decided, and blames nobody for the time that it lost.
    pub running: Duration,
    pub suspended: Duration,
}

/// What the driver and the protocol share.
#[derive(Default)]
pub(super) struct Mailbox {
    request: Option<Request>,
    reply: Option<Reply>,
    pub time: Time,
    pub deadline: Duration,
    /// How long the store has lately taken to answer.
    pub lag: Duration,
    pub abort: Option<String>,
    /// Why this member could not connect.
    pub own_error: Option<String>,
    pub epoch: Option<Epoch>,
    pub outcome: Option<Outcome>,
    pub servers: Vec<Server>,
    pub slowest: Option<Slowest>,
    pub speaks: bool,
    pub signers: Signers,
}

#[derive(Clone, Default)]
pub(super) struct Io(Arc<Mutex<Mailbox>>);

impl Io {
    pub fn mailbox(&self) -> MutexGuard<'_, Mailbox> {
        self.0
            .lock()
            .expect("nothing panics while it holds the mailbox")
    }

    pub async fn ask(&self, request: Request) -> Reply {
        self.mailbox().request = Some(request);
        poll_fn(|_| {
            self.mailbox()
                .reply
                .take()
                .map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}

pub struct Machine {
    io: Io,
    protocol: Option<Pin<Box<dyn Future<Output = ()> + Send>>>,
    rank: Rank,
    asked: Option<Kind>,
    last_answer: Duration,
    decided: Option<Duration>,
}

impl Machine {
    pub fn new(config: Config) -> Self {
        let (io, rank) = (Io::default(), config.rank);
        io.mailbox().deadline = config.timeout;
        let protocol = Box::pin(Member::new(config, io.clone()).run());
        Self {
            io,
            protocol: Some(protocol),
            rank,
            asked: None,
            last_answer: Duration::ZERO,
            decided: None,
        }
    }

    /// Takes the reply to the last request (`None` at first) and returns the next, if any.
    pub fn resume(
        &mut self,
        time: Time,
        reply: Option<Reply>,
    ) -> Result<Option<Request>, WrongReply> {
        let asked = self.asked;
        match (asked, &reply) {
            (None, None) => {}
            (Some(kind), Some(reply)) if kind.takes(reply) => {
                self.time_the_store(kind, reply, time)
            }
            _ => return Err(WrongReply { asked, reply }),
        }
        {
            let mut mailbox = self.io.mailbox();
            (mailbox.time, mailbox.reply) = (time, reply);
        }
        let mut context = Context::from_waker(Waker::noop());
        self.protocol
            .take_if(|protocol| protocol.as_mut().poll(&mut context).is_ready());
        let mut mailbox = self.io.mailbox();
        if mailbox.outcome.is_some() {
            self.decided.get_or_insert(time.running);
        }
        self.asked = mailbox.request.as_ref().map(Request::kind);
        Ok(mailbox.request.take())
    }

    fn time_the_store(&mut self, asked: Kind, reply: &Reply, time: Time) {
        if asked.is_round_trip() {
            let mut mailbox = self.io.mailbox();
            let took = time.running.saturating_sub(mailbox.time.running);
            mailbox.lag = took.max(mailbox.lag * 3 / 4).min(LONGEST_LAG);
        }
        if asked.is_round_trip() || (asked == Kind::Block && *reply == Reply::Done) {
            self.last_answer = time.running;
        }
    }

    /// When the driver should take the store for lost, unless it has answered again by then.
    pub fn store_is_lost_at(&self) -> Duration {
        let mailbox = self.io.mailbox();
        let (since, silence) = match self.decided {
            Some(decided) => (decided, SILENCE_AT_THE_END),
            None => (mailbox.deadline, SILENCE),
        };
        since.max(self.last_answer) + silence + mailbox.lag * TRIPS_OF_SILENCE
    }

    /// This member cannot go on. The machine tells its peers why, unless they have committed.
    pub fn abort(&mut self, reason: String) {
        self.io.mailbox().abort.get_or_insert(reason);
    }

    /// The epoch that this member has joined.
    pub fn epoch(&self) -> Option<Epoch> {
        self.io.mailbox().epoch
    }

    /// The further stores that came with *go*.
    pub fn servers(&self) -> Vec<Server> {
        self.io.mailbox().servers.clone()
    }

    /// What a quick check-in that has not succeeded passes on to the full one.
    pub fn signers(&self) -> Signers {
        self.io.mailbox().signers.clone()
    }

    pub fn slowest(&self) -> Option<Slowest> {
        self.io.mailbox().slowest.clone()
    }

    /// Whether this member is one of the few that should print the failure in full.
    pub fn speaks(&self) -> bool {
        self.io.mailbox().speaks
    }

    /// Known before the last requests, which only tidy up: it stands even if they fail.
    pub fn outcome(&self) -> Option<Outcome> {
        let mailbox = self.io.mailbox();
        let mut outcome = mailbox.outcome.clone()?;
        if let (Err(failure), Some(own)) = (&mut outcome, &mailbox.own_error) {
            if !failure.message.contains(own) {
                let rank = self.rank;
                failure.message += &format!("\n  This process, rank {rank}, itself got: {own}");
            }
        }
        if let (Err(failure), false) = (&mut outcome, mailbox.time.suspended.is_zero()) {
            failure.message += &format!(
                "\n  This process, rank {}, was itself suspended for {:.0} s during the call: it \
                 was stopped, or starved of the CPU or of Python's lock.",
                self.rank,
                mailbox.time.suspended.as_secs_f64()
            );
        }
        Some(outcome)
    }
}
