//! The check-in that a later call of a world tries first.
//!
//! No earlier job can have met under the world's keys, so the call's name gives the epoch and there
//! is no head to wait for. Members sign and draw tickets, and the last reads the roster and decides
//! *go*. Whatever is slow or amiss is left to the full check-in, which can say why.

use std::time::Duration;

use super::counters::TicketChange;
use super::keys::{Keys, Slot};
use super::member::Member;
use super::roster::Roster;
use super::terms::out_of_step;
use super::wire::{Decision, Go, Head, Note};
use super::{Failure, FailureKind, Identity, Origin, Resumption};

/// Those that signed a quick check-in and had not left it. One that then never comes to the full
/// check-in may have died, which its liveness port shows.
#[derive(Debug, Clone, Default)]
pub(super) struct Signers(pub Roster);

/// Returns the epoch's head with *go*, or else fails with [`FailureKind::NotQuick`].
pub(super) async fn meet(member: &mut Member<'_>) -> Result<(Head, Decision), Failure> {
    let mut head = Head {
        epoch: member.request.keys.quick_epoch(),
        previous: None,
        size: member.request.members.size(),
        digest: member.request.terms.digest(),
        leader: Identity::default(),
        origin: Origin::default(),
        poll_interval: member.pace.poll_interval(),
        leaves_last: member.request.all_or_nothing,
        commits: member.request.all_or_nothing,
    };
    let mut until = member.pace.next_look();
    if member.attempt.is_on_further_store {
        until = member
            .pace
            .timing
            .further_store
            .min(member.attempt.timeout / 4);
        // So that a silent server is soon given up on.
        member.attempt.set_deadline(until);
    }
    let Ok(Decision::Go(mut payload)) = quick_go(member, &head, until).await else {
        member.note(&head, Note::AwaitingGo).await;
        if member.request.leads()
            || member.attempt.watches_leader()
            || member.attempt.roster_is_cheap()
        {
            let roster = member.store.roster(&head).await.unwrap_or_default();
            member.attempt.io.mailbox().attempt.signers = Signers(roster.without_notes());
        }
        member.withdraw(head.epoch, false).await;
        return Err(Failure::new(FailureKind::NotQuick, String::new()));
    };
    if let Some(lead) = payload.lead.take() {
        (head.leader, head.poll_interval, head.commits) = lead;
        head.leaves_last = head.commits;
    }
    member.enter(Some(&head));
    Ok((head, Decision::Go(payload)))
}

async fn quick_go(
    member: &mut Member<'_>,
    head: &Head,
    until: Duration,
) -> Result<Decision, Failure> {
    if member.attempt.abort_reason().is_some() {
        member
            .store
            .decide(head, Slot::Go, Decision::Superseded)
            .await?;
        return Ok(Decision::Superseded);
    }
    member.sign(head).await;
    let drawn = member
        .store
        .tickets(head.epoch, TicketChange::Draw)
        .await
        .drawn();
    let ours = if drawn > head.size {
        return Ok(Decision::Superseded);
    } else if drawn == head.size {
        let roster = member.store.roster(head).await.unwrap_or_default();
        quick_payload(member, head, roster)
            .map_or(Decision::Superseded, |payload| Decision::Go(payload.into()))
    } else if member
        .waits
        .wait(&Keys::slot(head.epoch, Slot::Go), until)
        .await
    {
        return member.store.decision(head.epoch, Slot::Go).await;
    } else {
        Decision::Superseded
    };
    member.store.decide(head, Slot::Go, ours).await
}

/// `None` unless the roster holds each member once, and nothing to warn of.
fn quick_payload(member: &Member<'_>, head: &Head, roster: Roster) -> Option<Go> {
    let request = member.request;
    let origins = roster.origins(head);
    let is_plain = roster.is_complete(&request.members)
        && roster.dissenters(head.digest).is_empty()
        && roster.mixed_families().is_none()
        && !roster.strands_loopback()
        && roster.records.iter().all(|record| record.failure.is_none())
        && origins.iter().all(|own| own.agrees_with(&request.origin))
        && out_of_step(&origins).is_empty();
    let leader = roster
        .record(request.members.lowest())
        .filter(|_| is_plain)?;
    Some(Go {
        lead: Some((leader.identity.clone(), head.poll_interval, head.commits)),
        slowest: roster.slowest(),
        resumption: Resumption::of(&roster),
        addresses: roster.into_addresses(),
        servers: Vec::new(),
    })
}
