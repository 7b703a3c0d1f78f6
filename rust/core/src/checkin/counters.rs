//! An epoch's two counters. Each packs several counts into one integer, so that a single `add`
//! changes one of them and reads them all.

/// Above any count of ranks.
const FIELD: i64 = 1 << 26;

/// Arrivals of followers, and whether the epoch still takes any.
#[derive(Debug, Clone, Copy)]
pub(super) struct Tickets(pub i64);

#[derive(Debug, Clone, Copy)]
#[repr(i64)]
pub(super) enum TicketChange {
    None = 0,
    Draw = 1,
    /// A member is about to write a failure.
    Seal = FIELD,
    /// The leader has stopped passing its failure on to latecomers.
    Close = FIELD * FIELD,
}

impl Tickets {
    pub fn drawn(self) -> u32 {
        self.0.rem_euclid(FIELD) as u32
    }

    pub fn seals(self) -> u32 {
        (self.0 / FIELD).rem_euclid(FIELD) as u32
    }

    pub fn is_closed(self) -> bool {
        !(0..TicketChange::Close as i64).contains(&self.0)
    }
}

/// Members that have connected, and followers that have read the outcome and left.
#[derive(Debug, Clone, Copy)]
pub(super) struct Tally(pub i64);

#[derive(Debug, Clone, Copy)]
#[repr(i64)]
pub(super) enum TallyChange {
    None = 0,
    Connected = 1,
    Left = FIELD,
}

impl Tally {
    pub fn connected(self) -> u32 {
        self.0.rem_euclid(FIELD) as u32
    }

    pub fn left(self) -> u32 {
        (self.0 / FIELD).rem_euclid(FIELD) as u32
    }
}
