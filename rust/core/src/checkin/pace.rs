//! How long a member waits for what, and how often it looks around.

use std::time::Duration;

use super::member::Member;
use super::wire::Head;

/// How long a member stays on for the sake of its peers.
pub(super) const LINGER: Duration = Duration::from_secs(3);
/// The pause between reads where there is no key to wait on.
pub(super) const NAP: Duration = Duration::from_millis(20);
pub(super) const FIRST_LOG: Duration = Duration::from_secs(5);
/// How far a member may put off its deadline to tell slow peers from silent ones.
pub(super) const OVERTIME: Duration = Duration::from_secs(2);
/// Members that fail for one cause report it within this time of each other.
pub(super) const TOGETHER: Duration = Duration::from_millis(500);

const GRACE: Duration = Duration::from_secs(1);
/// Slow waiters poll once a second, or so much less often that together they poll this often.
const POLLS_PER_SECOND: u32 = 4096;
const PATIENCE_PER_RANK: Duration = Duration::from_millis(40);
/// About how many round trips a member makes between two signs of life, or for a diagnosis.
const TRIPS_PER_LOOK: u32 = 6;

impl Member {
    /// What the store's distance adds to anything that a peer does at once.
    fn slack(&self) -> Duration {
        self.lag() * TRIPS_PER_LOOK
    }

    /// How long to wait for something that a live peer does at once.
    pub(super) fn grace(&self) -> Duration {
        GRACE + self.slack()
    }

    /// The pulse of a member whose deadline is far off.
    fn longest_pulse(&self) -> Duration {
        let second = Duration::from_secs(1);
        (second * self.config.members.size() / POLLS_PER_SECOND).max(second)
    }

    /// The time between a slow waiter's looks at the store. Within an epoch it is no longer than
    /// the leader's, which all members know.
    pub(super) fn pulse(&self) -> Duration {
        let leaders = self.head.as_ref().map_or(Duration::MAX, |head| head.pulse);
        let own = self.longest_pulse().min(self.config.timeout / 8);
        own.min(leaders).max(NAP)
    }

    pub(super) fn next_pulse(&self) -> Duration {
        (self.now() + self.pulse()).min(self.deadline())
    }

    /// When a wait for *go* should next look around. Large jobs often take seconds to arrive, and
    /// a failure wakes the wait anyway, so their first look comes later.
    pub(super) fn next_look(&self) -> Duration {
        let first = self.longest_first_look().min(self.config.timeout / 4);
        self.next_pulse().max(first)
    }

    pub(super) fn longest_first_look(&self) -> Duration {
        (PATIENCE_PER_RANK * self.config.members.size()).min(FIRST_LOG)
    }

    /// How long after *go* every live member has said where it is.
    pub(super) fn time_to_report(&self, head: &Head) -> Duration {
        head.pulse * 2 + self.slack()
    }

    /// For how long members may take to connect.
    pub(super) fn time_to_connect(&self) -> Duration {
        self.config.init_timeout.unwrap_or(self.config.timeout)
    }

    /// A member that has shown a sign of life shows the next within this time.
    pub(super) fn longest_silence(&self, pulse: Duration) -> Duration {
        pulse * 3 + self.slack()
    }

    pub(super) fn must_stop(&self) -> bool {
        self.abort_reason().is_some() || self.now() >= self.deadline()
    }
}
