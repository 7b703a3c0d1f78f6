//! The check-in that a later call of a world tries first.
//!
//! No earlier job can have met under the world's keys, so the call's name gives the epoch and there
//! is no head to wait for. Members sign and draw tickets, and the last reads the roll and decides
//! *go*. Whatever is slow or amiss is left to the full check-in, which can say why.

use std::time::Duration;

use super::counters::TicketChange;
use super::keys::{Keys, Slot};
use super::member::Member;
use super::roll::Roll;
use super::wire::{Decision, Head, Note, Parcel, Record};
use super::{Failure, FailureKind, Identity, Origin, Quick};

/// A call that outwaits this moves to the job's own store, which a large job has to spare.
const PATIENCE_ON_A_FURTHER_STORE: Duration = Duration::from_secs(20);

/// Those that signed a quick check-in and had not left it. One that then never comes to the full
/// check-in may have died, which its beacon shows.
#[derive(Debug, Clone, Default)]
pub struct Signers(pub(super) Roll);

impl Member {
    /// Returns the epoch's head with *go*, or else fails with [`FailureKind::NotQuick`].
    pub(super) async fn meet_quickly(&mut self, quick: Quick) -> Result<(Head, Decision), Failure> {
        let mut head = Head {
            epoch: self.config.keys.quick_epoch(),
            previous: None,
            size: self.config.members.size(),
            digest: self.config.terms.digest(),
            leader: Identity::default(),
            origin: Origin::default(),
            pulse: self.pulse(),
            leaves_last: quick.commits,
            commits: quick.commits,
        };
        let mut until = self.next_look();
        if quick.on_further_store {
            until = PATIENCE_ON_A_FURTHER_STORE.min(self.config.timeout / 4);
            // So that a silent server is soon given up on.
            self.set_deadline(until);
        }
        let Ok(Decision::Go(mut parcel)) = self.quick_go(&head, until).await else {
            self.note(&head, Note::AwaitingGo).await;
            if self.leads() || self.watches_leader() || self.roll_is_cheap() {
                let roll = self.roll(&head).await.unwrap_or_default();
                self.io.mailbox().signers = Signers(roll.without_notes());
            }
            self.withdraw(head.epoch, false).await;
            return Err(Failure::new(FailureKind::NotQuick, String::new()));
        };
        if let Some(lead) = parcel.lead.take() {
            (head.leader, head.pulse, head.commits) = lead;
            head.leaves_last = head.commits;
        }
        self.enter(Some(&head));
        Ok((head, Decision::Go(parcel)))
    }

    async fn quick_go(&mut self, head: &Head, until: Duration) -> Result<Decision, Failure> {
        if self.abort_reason().is_some() {
            self.decide(head, Slot::Go, Decision::Superseded).await?;
            return Ok(Decision::Superseded);
        }
        self.sign(head).await;
        let drawn = self.tickets(head.epoch, TicketChange::Draw).await.drawn();
        let ours = if drawn > head.size {
            return Ok(Decision::Superseded);
        } else if drawn == head.size {
            let roll = self.roll(head).await.unwrap_or_default();
            self.quick_parcel(head, roll)
                .map_or(Decision::Superseded, |parcel| Decision::Go(parcel.into()))
        } else if self.wait(&Keys::slot(head.epoch, Slot::Go), until).await {
            return self.decision(head.epoch, Slot::Go).await;
        } else {
            Decision::Superseded
        };
        self.decide(head, Slot::Go, ours).await
    }

    /// `None` unless the roll holds each member once, and nothing to warn of.
    fn quick_parcel(&self, head: &Head, roll: Roll) -> Option<Parcel> {
        let Self { config, .. } = self;
        let agrees = |record: &Record| {
            let theirs = record.origin.as_ref().unwrap_or(&head.origin);
            record.failure.is_none() && theirs.agrees_with(&config.origin)
        };
        let is_plain = roll.is_complete(&config.members)
            && roll.dissenters(head.digest).is_empty()
            && roll.mixed_families().is_none()
            && !roll.strands_loopback()
            && roll.records.iter().all(agrees);
        let leader = roll.record(config.members.lowest()).filter(|_| is_plain)?;
        Some(Parcel {
            lead: Some((leader.identity.clone(), head.pulse, head.commits)),
            slowest: roll.slowest(),
            addresses: roll.into_addresses(),
            servers: Vec::new(),
        })
    }
}
