//! Addresses that outlive their call, because peers connect to an on-demand group at any time.
//!
//! A world's own go with its epoch. Those of later calls lie under epochs that no later job would
//! know, so each rank lists them in a *ledger*.

use serde::{Deserialize, Serialize};

use super::keys::Keys;
use super::member::Member;
use super::wire::Head;
use super::{Config, Epoch};
use crate::exchange::Shelf;

/// The epochs in which this process has left an address since its world was made.
#[derive(Debug, Clone, Default)]
pub struct Leases {
    /// A random number that tells this world's ledger from an earlier one's.
    pub holder: u64,
    pub live: Vec<Epoch>,
    /// Those whose groups have been destroyed.
    pub expired: Vec<Epoch>,
}

#[derive(Serialize, Deserialize)]
struct Ledger {
    holder: u64,
    epochs: Vec<Epoch>,
}

impl Config {
    /// A further store ends with its job, so what is left there needs no ledger.
    pub fn takes_lease(&self) -> bool {
        let is_further = self.quick.is_some_and(|quick| quick.on_further_store);
        !self.recurring && !is_further && self.shelved().iter().any(|a| a.0 == Shelf::Later)
    }
}

impl Member {
    /// Deletes the addresses that nobody can need any more, and lists those that stay.
    pub(super) async fn settle_leases(&self, committed: Option<&Head>) {
        let (config, key) = (&self.config, Keys::ledger(self.config.rank));
        let Leases {
            holder,
            live: mut epochs,
            mut expired,
        } = config.leases.clone();
        let taken = committed.filter(|_| config.takes_lease());
        // A job on a fresh store has nothing to inherit, and spends no round trip on finding out.
        let follows_a_job = config.recurring && committed.is_some_and(|h| h.previous.is_some());
        if follows_a_job || (taken.is_some() && epochs.is_empty() && expired.is_empty()) {
            // A damaged ledger costs a few keys, which is no reason to fail a call.
            let found: Option<Ledger> = self.peek(key.clone()).await.unwrap_or_default();
            let inherited = found.filter(|ledger| ledger.holder != holder);
            expired.extend(inherited.into_iter().flat_map(|ledger| ledger.epochs));
        }
        for &epoch in &expired {
            self.delete(Keys::addresses(epoch, Shelf::Later, config.rank))
                .await;
        }
        if taken.is_none() && expired.is_empty() {
            return;
        }
        epochs.extend(taken.map(|head| head.epoch));
        match epochs.is_empty() {
            true => self.delete(key).await,
            false => self.set(key, &Ledger { holder, epochs }).await,
        }
    }
}
