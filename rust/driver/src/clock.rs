//! How long one call has run, and the time that it spends in each phase.

use std::sync::Mutex;
use std::time::{Duration, Instant, SystemTime};

use rankgroups_core::checkin::Time;

use rankgroups_core::Timing;

use crate::lock;

/// Counts the time for which this process has run since the start of a call.
pub struct Clock {
    tick: Duration,
    suspension: Duration,
    readings: Mutex<Readings>,
}

struct Readings {
    started: SystemTime,
    start: Instant,
    last_read: Instant,
    last_lap: Instant,
    suspended: Duration,
    watched: bool,
    phases: Vec<(String, Duration)>,
}

impl Clock {
    pub fn new(timing: &Timing) -> Self {
        let now = Instant::now();
        let readings = Mutex::new(Readings {
            started: SystemTime::now(),
            start: now,
            last_read: now,
            last_lap: now,
            suspended: Duration::ZERO,
            watched: false,
            phases: Vec::new(),
        });
        Self {
            tick: timing.tick,
            suspension: timing.suspension,
            readings,
        }
    }

    /// The time so far is not counted.
    pub fn restart(&self) {
        let mut own = lock(&self.readings);
        (own.started, own.start) = (SystemTime::now(), Instant::now());
    }

    /// By the wall clock.
    pub fn started(&self) -> Duration {
        let started = lock(&self.readings).started;
        (started.duration_since(SystemTime::UNIX_EPOCH)).unwrap_or_default()
    }

    pub fn read(&self) -> Time {
        let mut own = lock(&self.readings);
        let now = Instant::now();
        let gap = now - std::mem::replace(&mut own.last_read, now);
        if own.watched && gap > self.suspension {
            // The tick counts, or gaps that follow each other would put the deadline off for ever.
            own.suspended += gap - self.tick;
        }
        let running = (now - own.start).saturating_sub(own.suspended);
        Time {
            running,
            suspended: own.suspended,
        }
    }

    pub fn now(&self) -> Duration {
        self.read().running
    }

    /// While it is watched, it must be read at every tick.
    pub fn watch(&self, watched: bool) {
        self.read();
        lock(&self.readings).watched = watched;
    }

    /// Charges the time since the last lap to `phase`.
    pub fn lap(&self, phase: &str) {
        let mut own = lock(&self.readings);
        let now = Instant::now();
        let took = now - std::mem::replace(&mut own.last_lap, now);
        match own.phases.iter_mut().find(|(name, _)| name == phase) {
            Some((_, total)) => *total += took,
            None => own.phases.push((phase.into(), took)),
        }
    }

    /// In the order first charged.
    pub fn phases(&self) -> Vec<(String, Duration)> {
        lock(&self.readings).phases.clone()
    }
}
