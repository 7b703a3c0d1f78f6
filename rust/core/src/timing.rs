//! Every length of time that a call goes by.

use std::time::Duration;

macro_rules! timing {
    ($($(#[$doc:meta])* $name:ident = $milliseconds:literal,)*) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub struct Timing {
            $($(#[$doc])* pub $name: Duration,)*
        }

        impl Timing {
            pub const DEFAULT: Self = Self {
                $($name: Duration::from_millis($milliseconds),)*
            };

            pub fn by_name(&mut self, name: &str) -> Option<&mut Duration> {
                match name {
                    $(stringify!($name) => Some(&mut self.$name),)*
                    _ => None,
                }
            }
        }
    };
}

timing! {
    // Waiting for peers.
    /// Between a slow waiter's looks at the store. It grows in groups of thousands.
    poll_interval = 1_000,
    /// Between reads where there is no key to wait on.
    shortest_poll = 20,
    /// Large jobs take longer to arrive, so their first look comes later.
    first_look_per_rank = 40,
    latest_first_look = 5_000,
    /// For something that a live peer does at once.
    grace = 1_000,
    /// How long a member stays on for the sake of its peers.
    linger = 3_000,
    /// How far a member may put off its deadline to tell slow peers from silent ones.
    overtime = 2_000,
    /// Members that fail for one cause report it within this time of each other.
    together = 500,
    /// How long a member that failed beforehand tries to tell its peers.
    notice = 3_000,
    /// For a liveness port to answer.
    probe = 100,

    // The log.
    first_log = 5_000,
    longest_log_gap = 60_000,
    /// For the program's handlers to take a line.
    log_handler = 100,

    // Opening a store.
    shortest_retry = 2,
    longest_retry = 250,
    /// A name may come to stand for another address, as when a pod is replaced.
    look_up_again = 2_000,
    /// For one of a name's addresses to answer.
    probe_store = 3_000,
    /// For one try at a connection.
    connect_store = 10_000,

    // Losing a store.
    /// How long it may be silent past the deadline, and once the outcome is known. Both are longer
    /// than the protocol then waits for any peer.
    silence = 2_000,
    silence_at_the_end = 4_500,
    /// The most that one slow answer adds to the estimate of its distance.
    longest_lag = 5_000,
    /// A quick check-in that outwaits this on a further store moves to the job's own.
    further_store = 20_000,
    /// The store's own timeouts are this much longer than the call's, whose error names a rank.
    store_margin = 60_000,
    /// Between looks at a store that must not be blocked in.
    longest_store_poll = 100,

    // The driver.
    /// The clock is read at least this often.
    tick = 500,
    /// So a gap this long in its readings is a suspension.
    suspension = 1_500,
    /// Between looks for signals, after the first tick.
    signal_poll = 100,
    /// How long an interrupted call has to tell its peers.
    after_interrupt = 600,
    /// For something that was begun just before the deadline.
    past_deadline = 1_000,

    // Watching.
    heartbeat = 500,
    /// The least silence that counts as a death.
    shortest_watch = 2_000,

    // Aborting.
    /// For an abort to end NCCL's communicators.
    abort = 30_000,

    // Leaving.
    /// How long rank 0 keeps its store up for peers that may still read addresses.
    keep_store = 3_000,
    /// How long a failed `with` block's sockets stay open.
    traceback = 2_000,
    /// For gloo's workers to free their tensors at exit.
    settling = 500,
}

impl Default for Timing {
    fn default() -> Self {
        Self::DEFAULT
    }
}
