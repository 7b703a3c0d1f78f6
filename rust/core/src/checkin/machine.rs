//! Turns the protocol, written as ordinary `async` code, into a machine that is stepped by hand.

use std::future::{Future, poll_fn};
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use super::member::Member;
use super::{Config, Epoch, Outcome};

/// What the driver must do next.
///
/// `Wait` and `Connect` may be answered with [`Reply::Late`] once `until` has passed or the
/// machine was aborted. The operation is then still under way, and the same request resumes
/// waiting for it. In between the machine makes only requests that do not block, and it sees to
/// it that a late `Wait` has returned before it waits for anything else.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Request {
    /// Whether a key exists: [`Reply::Number`], 0 or 1.
    Exists {
        key: String,
    },
    /// Read a key that may be absent: [`Reply::Value`]. A `TCPStore` then wakes whoever waits for
    /// that key even though it is absent, so a key that is waited for needs `Exists` first.
    Peek {
        key: String,
    },
    /// Read the peers' addresses, which are known to exist. The driver keeps them for `Connect`.
    Fetch {
        keys: Vec<String>,
    },
    Set {
        key: String,
        value: Vec<u8>,
    },
    Append {
        key: String,
        value: Vec<u8>,
    },
    /// Write a key unless it exists, and return what it then holds: [`Reply::Value`].
    SetOnce {
        key: String,
        value: Vec<u8>,
    },
    /// Add to a counter and return the sum: [`Reply::Number`].
    Add {
        key: String,
        amount: i64,
    },
    Delete {
        key: String,
    },
    /// Block until a key exists.
    Wait {
        key: String,
        until: Duration,
    },
    /// Build the communicators. The reply may be [`Reply::Failed`].
    Connect {
        until: Duration,
    },
    Sleep {
        until: Duration,
    },
    Log {
        message: String,
    },
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Reply {
    Done,
    Late,
    Failed(String),
    Number(i64),
    Value(Option<Vec<u8>>),
}

/// What the driver and the protocol share.
#[derive(Default)]
pub(super) struct Mailbox {
    request: Option<Request>,
    reply: Option<Reply>,
    pub now: Duration,
    pub abort: Option<String>,
    pub epoch: Option<Epoch>,
    pub outcome: Option<Outcome>,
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
}

impl Machine {
    pub fn new(config: Config) -> Self {
        let io = Io::default();
        let protocol = Box::pin(Member::new(config, io.clone()).run());
        Self {
            io,
            protocol: Some(protocol),
        }
    }

    /// Takes the reply to the last request (`None` at first) and returns the next, if any.
    pub fn resume(&mut self, now: Duration, reply: Option<Reply>) -> Option<Request> {
        {
            let mut mailbox = self.io.mailbox();
            mailbox.now = now;
            mailbox.reply = reply;
        }
        let mut context = Context::from_waker(Waker::noop());
        if self
            .protocol
            .as_mut()?
            .as_mut()
            .poll(&mut context)
            .is_ready()
        {
            self.protocol = None;
        }
        self.io.mailbox().request.take()
    }

    /// This member cannot go on. The machine tells its peers why, unless they have committed.
    pub fn abort(&mut self, reason: String) {
        self.io.mailbox().abort.get_or_insert(reason);
    }

    /// The epoch that this member has joined.
    pub fn epoch(&self) -> Option<Epoch> {
        self.io.mailbox().epoch
    }

    /// Known before the last requests, which only tidy up: it stands even if they fail.
    pub fn outcome(&self) -> Option<Outcome> {
        self.io.mailbox().outcome.clone()
    }
}
