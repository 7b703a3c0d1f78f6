//! How long a member waits for what, and how often it looks around.

use std::time::Duration;

use super::attempt::Attempt;
use super::wire::Head;
use crate::Timing;

/// In larger groups slow waiters poll so much less often that together they poll as this many do.
const MOST_POLLERS: u32 = 4096;
/// About how many round trips a member makes between two signs of life, or for a diagnosis.
const TRIPS_PER_LOOK: u32 = 6;

#[derive(Clone, Copy)]
pub(super) struct Pace<'a> {
    attempt: &'a Attempt<'a>,
    pub timing: &'a Timing,
}

impl<'a> Pace<'a> {
    pub fn new(attempt: &'a Attempt) -> Self {
        let timing = &attempt.request.timing;
        Self { attempt, timing }
    }

    fn size(&self) -> u32 {
        self.attempt.request.members.size()
    }

    /// What the store's distance adds to anything that a peer does at once.
    fn slack(&self) -> Duration {
        self.attempt.io.mailbox().lag * TRIPS_PER_LOOK
    }

    /// How long to wait for something that a live peer does at once.
    pub fn grace(&self) -> Duration {
        self.timing.grace + self.slack()
    }

    /// The time between a slow waiter's looks at the store. Within an epoch it is no longer than
    /// the leader's, which all members know.
    pub fn poll_interval(&self) -> Duration {
        let leaders = self.attempt.io.mailbox().attempt.leaders_poll_interval;
        let usual = self.timing.poll_interval * self.size().max(MOST_POLLERS) / MOST_POLLERS;
        let own = usual.min(self.attempt.timeout / 8);
        (own.min(leaders.unwrap_or(own))).max(self.timing.shortest_poll)
    }

    pub fn next_poll(&self) -> Duration {
        (self.attempt.now() + self.poll_interval()).min(self.attempt.deadline())
    }

    /// When a wait for *go* should next look around. A failure wakes the wait anyway.
    pub fn next_look(&self) -> Duration {
        self.next_poll().max(self.first_look())
    }

    pub fn first_look(&self) -> Duration {
        self.longest_first_look().min(self.attempt.timeout / 4)
    }

    fn longest_first_look(&self) -> Duration {
        (self.timing.first_look_per_rank * self.size()).min(self.timing.latest_first_look)
    }

    /// How long after *go* every live member has said where it is.
    pub fn time_to_report(&self, head: &Head) -> Duration {
        head.poll_interval * 2 + self.slack()
    }

    /// For how long members may take to connect.
    pub fn time_to_connect(&self) -> Duration {
        (self.attempt.request.init_timeout).unwrap_or(self.attempt.timeout)
    }

    /// A member that has shown a sign of life shows the next within this time.
    pub fn longest_silence(&self, poll_interval: Duration) -> Duration {
        poll_interval * 3 + self.slack()
    }

    /// Never short, however often the leader polls: a busy host can hold a process up.
    pub fn time_to_die(&self, poll_interval: Duration) -> Duration {
        self.longest_silence(poll_interval).max(self.grace() * 2) + self.longest_first_look()
    }
}
