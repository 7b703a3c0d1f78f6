//! Members watch each other and confirm their steps, as a state machine with no socket or clock.
//!
//! Each member dials the members at each power-of-two distance after it, so news gets round the
//! loss of any member or host. A confirmation is a dissemination barrier over the same links: in
//! round k a member tells the one 2^k after it, and hears from the one 2^k before it.
//!
//! The first failure ends the watch. Whoever learns of it passes it on and closes its links.

use std::fmt;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Rank, Timing};

/// The most characters of a member's own report that are passed on.
const LONGEST_REPORT: usize = 400;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    pub rank: Rank,
    pub host: String,
    pub pid: u32,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cause {
    Died,
    Silent(Duration),
    /// It had closed its links when a confirmation needed it.
    Left,
    /// It had not begun a confirmation by another member's deadline.
    Absent,
    /// What it did, as a phrase that follows its name.
    Reported(String),
    /// A confirmation of this member's has not ended, and nobody has said why.
    Unknown,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    pub process: Process,
    pub cause: Cause,
}

impl fmt::Display for Failure {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Process { rank, host, pid } = &self.process;
        write!(out, "rank {rank} on {host} (pid {pid}) ")?;
        match &self.cause {
            Cause::Died => write!(out, "has died"),
            Cause::Silent(time) => write!(out, "has been silent for {} s", time.as_secs_f64()),
            Cause::Left => write!(out, "has stopped its watch or destroyed its groups"),
            Cause::Absent => write!(out, "has not called confirm in time"),
            Cause::Reported(text) => write!(out, "{text}"),
            Cause::Unknown => write!(out, "gave up waiting in confirm, and no cause is known"),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Message {
    Heartbeat,
    /// One round of a confirmation.
    Step,
    /// The confirmation with this number has passed a member's deadline.
    Overdue(u64),
    Goodbye,
    Failure(Failure),
}

/// Appends a value with its length.
pub fn encode(value: &impl Serialize, bytes: &mut Vec<u8>) {
    let body = postcard::to_allocvec(value).expect("these types can be serialised");
    bytes.extend((body.len() as u16).to_le_bytes());
    bytes.extend(body);
}

/// Removes the first value once it is whole. The inner `None` stands for one that is damaged.
pub fn decode<T: DeserializeOwned>(bytes: &mut Vec<u8>) -> Option<Option<T>> {
    let end = 2 + usize::from(u16::from_le_bytes(*bytes.first_chunk()?));
    let value = postcard::from_bytes(bytes.get(2..end)?).ok();
    bytes.drain(..end);
    Some(value)
}

/// The members that the one at `index` dials. It is dialled by as many.
pub fn dialled(index: usize, size: usize) -> Vec<usize> {
    let distances = (0..).map(|round| 1 << round).take_while(|&far| far < size);
    distances.map(|far| (index + far) % size).collect()
}

#[derive(Default)]
struct Link {
    /// `None` until it has dialled this member.
    peer: Option<Process>,
    heard: Duration,
    steps: u64,
    has_left: bool,
}

/// One member's part. Its links are those that it has dialled, by round, and then those that it has
/// accepted.
pub struct Watcher {
    own: Process,
    timing: Timing,
    links: Vec<Link>,
    /// How long a peer may be silent. Without it a silent peer only fails a confirmation.
    pub timeout: Option<Duration>,
    last_tick: Duration,
    next_heartbeat: Duration,
    /// How many confirmations this member has begun, has done its own part of, and has finished.
    begun: u64,
    ready: u64,
    confirmed: u64,
    /// How many rounds of the present one it has sent.
    sent: usize,
    /// The latest that is overdue, and when this member heard so.
    overdue: (u64, Duration),
    /// A failure that may only be the effect of another, and when to announce it all the same.
    suspected: Option<(Failure, Duration)>,
    failure: Option<Failure>,
    is_over: bool,
    /// What the driver is to send, by link.
    pub outbox: Vec<(usize, Message)>,
}

impl Watcher {
    pub fn new(own: Process, dialled: Vec<Process>, timing: Timing) -> Self {
        let accepted = vec![None; dialled.len()];
        let peers = dialled.into_iter().map(Some).chain(accepted);
        Self {
            own,
            timing,
            links: Vec::from_iter(peers.map(|peer| Link {
                peer,
                ..Link::default()
            })),
            timeout: None,
            last_tick: Duration::ZERO,
            next_heartbeat: Duration::ZERO,
            begun: 0,
            ready: 0,
            confirmed: 0,
            sent: 0,
            overdue: (0, Duration::ZERO),
            suspected: None,
            failure: None,
            is_over: false,
            outbox: Vec::new(),
        }
    }

    pub fn rounds(&self) -> usize {
        self.links.len() / 2
    }

    pub fn failure(&self) -> Option<&Failure> {
        self.failure.as_ref()
    }

    /// Whether the links are to be closed, once the outbox is empty.
    pub fn is_over(&self) -> bool {
        self.is_over
    }

    /// Whether it is over, or soon will be.
    pub fn is_ending(&self) -> bool {
        self.is_over || self.suspected.is_some()
    }

    pub fn is_confirmed(&self) -> bool {
        self.confirmed == self.begun
    }

    pub fn accept(&mut self, link: usize, peer: Process, now: Duration) {
        (self.links[link].peer, self.links[link].heard) = (Some(peer), now);
    }

    pub fn receive(&mut self, link: usize, message: Message, now: Duration) {
        self.links[link].heard = now;
        match message {
            Message::Heartbeat => {}
            Message::Step => self.links[link].steps += 1,
            Message::Overdue(number) => self.hear_overdue(number, now),
            Message::Goodbye => self.links[link].has_left = true,
            Message::Failure(failure) => self.fail(failure),
        }
        self.advance();
    }

    /// The link's connection has ended.
    pub fn lose(&mut self, link: usize) {
        if !self.links[link].has_left {
            self.blame(link, Cause::Died);
        }
    }

    /// Returns when it is to be called next. The driver first passes on all that has arrived.
    pub fn tick(&mut self, now: Duration) -> Duration {
        // Peers cannot be blamed for the time in which this process did not run.
        let gap = now - std::mem::replace(&mut self.last_tick, now);
        if gap > self.timing.suspension {
            (self.links.iter_mut()).for_each(|link| link.heard = now.min(link.heard + gap));
            self.overdue.1 = now.min(self.overdue.1 + gap);
        }
        if now >= self.next_heartbeat {
            self.next_heartbeat = now + self.timing.heartbeat;
            self.send(0..self.rounds(), &Message::Heartbeat);
        }
        let is_overdue = self.overdue.0 > self.confirmed;
        let limits = self.timeout.into_iter();
        let limit = limits
            .chain(is_overdue.then_some(self.timing.shortest_watch))
            .min();
        for link in self.rounds()..self.links.len() {
            let Link {
                heard, has_left, ..
            } = self.links[link];
            if let Some(limit) = limit.filter(|&limit| !has_left && now > heard + limit) {
                self.blame(link, Cause::Silent(limit));
            }
        }
        if let Some((failure, _)) = self.suspected.take_if(|(_, due)| now >= *due) {
            self.fail(failure);
        }
        if is_overdue && now > self.overdue.1 + 2 * self.timing.shortest_watch {
            self.fail(self.own_failure(Cause::Unknown));
        }
        let due = self.suspected.as_ref().map(|(_, due)| *due);
        due.unwrap_or(Duration::MAX).min(self.next_heartbeat)
    }

    /// Says what has gone wrong here, or with the peer of a link that could not be dialled. A death
    /// has such effects, so that gets a moment to be found first.
    pub fn report(&mut self, link: Option<usize>, text: &str, now: Duration) {
        let peer = link.and_then(|link| self.links[link].peer.clone());
        let failure = Failure {
            process: peer.unwrap_or_else(|| self.own.clone()),
            cause: Cause::Reported(text.chars().take(LONGEST_REPORT).collect()),
        };
        self.suspected
            .get_or_insert((failure, now + self.timing.together));
    }

    /// Closes the links, unless there is a report yet to announce.
    pub fn leave(&mut self) {
        if !self.is_ending() {
            self.send(0..self.links.len(), &Message::Goodbye);
            self.is_over = true;
        }
    }

    pub fn begin(&mut self) {
        self.begun += 1;
    }

    /// This member's own operations have ended well.
    pub fn be_ready(&mut self) {
        self.ready = self.begun;
        self.advance();
    }

    /// The present confirmation has passed its deadline. Whoever holds it up then says so.
    pub fn give_up(&mut self, now: Duration) {
        self.hear_overdue(self.begun, now);
    }

    fn hear_overdue(&mut self, number: u64, now: Duration) {
        if number <= self.overdue.0 {
            return;
        }
        self.overdue = (number, now);
        self.send(0..self.links.len(), &Message::Overdue(number));
        if self.begun < number {
            self.fail(self.own_failure(Cause::Absent));
        } else if self.ready < number {
            // Its GPU may be waiting for a member that is silent.
            self.report(
                None,
                "is in confirm, but its GPU's work has not finished",
                now + self.timing.shortest_watch,
            );
        }
    }

    fn advance(&mut self) {
        while self.confirmed < self.ready && !self.is_ending() {
            if let Some(round) = self.sent.checked_sub(1) {
                let link = self.rounds() + round;
                if self.links[link].steps <= self.confirmed {
                    if self.links[link].has_left {
                        self.blame(link, Cause::Left);
                    }
                    return;
                }
            }
            if self.sent == self.rounds() {
                (self.confirmed, self.sent) = (self.confirmed + 1, 0);
            } else {
                self.send(self.sent..self.sent + 1, &Message::Step);
                self.sent += 1;
            }
        }
    }

    fn own_failure(&self, cause: Cause) -> Failure {
        let process = self.own.clone();
        Failure { process, cause }
    }

    fn blame(&mut self, link: usize, cause: Cause) {
        if let Some(process) = self.links[link].peer.clone() {
            self.fail(Failure { process, cause });
        }
    }

    fn fail(&mut self, failure: Failure) {
        if !self.is_over {
            self.send(0..self.links.len(), &Message::Failure(failure.clone()));
            (self.failure, self.is_over) = (Some(failure), true);
        }
    }

    fn send(&mut self, links: std::ops::Range<usize>, message: &Message) {
        let open = links.filter(|&link| !self.is_over && !self.links[link].has_left);
        self.outbox.extend(open.map(|link| (link, message.clone())));
    }
}
