//! Turns the protocol, written as ordinary `async` code, into a machine that is stepped by hand.

use std::future::{Future, poll_fn};
use std::pin::{Pin, pin};
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use super::action::{Action, Kind, Loss, Reply, WrongReply};
use super::quick::Signers;
use super::{Epoch, Outcome, Request, Verdict, call};

/// A distant store is given so many of its round trips on top of its silence.
const TRIPS_OF_SILENCE: u32 = 8;

/// The time since the call began, in two parts.
#[derive(Debug, Clone, Copy, Default)]
pub struct Time {
    /// Deadlines go by this alone, so that a process that resumes first finds out what its peers
    /// have decided, and blames nobody for the time that it lost.
    pub running: Duration,
    pub suspended: Duration,
}

/// What the attempt under way has come to. It stands even if the store is then lost.
#[derive(Default)]
pub(super) struct AttemptState {
    pub epoch: Option<Epoch>,
    pub leaders_poll_interval: Option<Duration>,
    /// With when it was known.
    pub outcome: Option<(Outcome, Duration)>,
    /// Why this member could not connect.
    pub own_error: Option<String>,
    pub signers: Signers,
}

/// What the machine and the protocol share.
#[derive(Default)]
pub(super) struct Mailbox {
    action: Option<Action>,
    reply: Option<Reply>,
    /// The driver's time at which the protocol's began. Only the latter is used in here.
    pub origin: Duration,
    pub time: Time,
    pub deadline: Duration,
    last_answer: Duration,
    /// How long the store has lately taken to answer.
    pub lag: Duration,
    pub abort: Option<String>,
    /// Whether the driver has aborted the call, and will soon stop running it.
    pub is_interrupted: bool,
    pub attempt: AttemptState,
    pub verdict: Verdict,
}

#[derive(Clone, Default)]
pub(super) struct Io(Arc<Mutex<Mailbox>>);

impl Io {
    pub fn mailbox(&self) -> MutexGuard<'_, Mailbox> {
        self.0
            .lock()
            .expect("nothing panics while it holds the mailbox")
    }

    pub fn now(&self) -> Duration {
        self.mailbox().time.running
    }

    /// The time so far is no longer counted.
    pub fn restart_clock(&self) {
        let mailbox = &mut *self.mailbox();
        mailbox.origin += std::mem::take(&mut mailbox.time.running);
        (mailbox.last_answer, mailbox.lag) = Default::default();
    }

    pub async fn ask(&self, action: Action) -> Reply {
        self.mailbox().action = Some(action);
        poll_fn(|_| {
            let reply = self.mailbox().reply.take();
            reply.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    pub async fn sleep(&self, length: Duration) {
        let until = self.now() + length;
        self.ask(Action::Sleep { until }).await;
    }

    pub async fn log(&self, message: String) {
        self.ask(Action::Log { message }).await;
    }

    /// Drops `work` if any of its actions is answered with [`Reply::Lost`].
    pub async fn unless_lost(&self, work: impl Future<Output = ()>) -> Result<(), Loss> {
        let mut work = pin!(work);
        poll_fn(|context| {
            let is_loss = |reply: &mut Reply| matches!(reply, Reply::Lost(_));
            let loss = self.mailbox().reply.take_if(is_loss);
            match loss {
                Some(Reply::Lost(loss)) => Poll::Ready(Err(loss)),
                _ => work.as_mut().poll(context).map(Ok),
            }
        })
        .await
    }
}

/// One member's whole call, with every retry and fallback.
pub struct Machine {
    request: Arc<Request>,
    io: Io,
    protocol: Option<Pin<Box<dyn Future<Output = ()> + Send>>>,
    asked: Option<Kind>,
}

impl Machine {
    pub fn new(request: Arc<Request>) -> Self {
        let io = Io::default();
        io.mailbox().deadline = request.startup_timeout;
        Self {
            protocol: Some(Box::pin(call::run(request.clone(), io.clone()))),
            request,
            io,
            asked: None,
        }
    }

    /// Takes the reply to the last action (`None` at first) and returns the next, if any.
    pub fn resume(
        &mut self,
        mut time: Time,
        reply: Option<Reply>,
    ) -> Result<Option<Action>, WrongReply> {
        time.running = time.running.saturating_sub(self.io.mailbox().origin);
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
        let mut action = mailbox.action.take();
        self.asked = action.as_ref().map(Action::kind);
        if let Some(until) = action.as_mut().and_then(Action::until) {
            *until += mailbox.origin;
        }
        Ok(action)
    }

    fn time_the_store(&mut self, asked: Kind, reply: &Reply, time: Time) {
        let mut mailbox = self.io.mailbox();
        let is_lost = matches!(reply, Reply::Lost(_));
        if asked.is_round_trip() && !is_lost {
            let took = time.running.saturating_sub(mailbox.time.running);
            mailbox.lag = (took.max(mailbox.lag * 3 / 4)).min(self.request.timing.longest_lag);
        }
        let has_returned = matches!((asked, reply), (Kind::Block, Reply::Done) | (Kind::Use, _));
        if asked.is_round_trip() || has_returned || is_lost {
            mailbox.last_answer = time.running;
        }
    }

    /// When the driver should reply [`Loss::Silent`], unless the store has answered again by then.
    pub fn store_is_lost_at(&self) -> Duration {
        let (mailbox, timing) = (self.io.mailbox(), &self.request.timing);
        let (since, silence) = match mailbox.attempt.outcome {
            Some((_, decided)) => (decided, timing.silence_at_the_end),
            None => (mailbox.deadline, timing.silence),
        };
        mailbox.origin + since.max(mailbox.last_answer) + silence + mailbox.lag * TRIPS_OF_SILENCE
    }

    /// This member cannot go on. The machine tells its peers why, unless they have committed.
    pub fn abort(&mut self, reason: String) {
        let mut mailbox = self.io.mailbox();
        mailbox.abort.get_or_insert(reason);
        mailbox.is_interrupted = true;
    }

    /// A commit is known before the last actions, which only tidy up, and stands without them.
    pub fn verdict(&self) -> Verdict {
        let mailbox = self.io.mailbox();
        let mut verdict = mailbox.verdict.clone();
        verdict.epoch = mailbox.attempt.epoch.or(verdict.epoch);
        if let Some((Ok(()), _)) = mailbox.attempt.outcome {
            verdict.outcome = Some(Ok(()));
        }
        verdict
    }
}
