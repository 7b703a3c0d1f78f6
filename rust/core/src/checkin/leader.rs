//! The lowest member: opens an epoch, decides *go*, and leaves last.

use super::action::Action;
use super::counters::{TallyChange, TicketChange};
use super::hosts::Hosts;
use super::keys::{Keys, Slot};
use super::member::{Member, Stage};
use super::roster::Roster;
use super::wire::{Awaited, Decision, Go, Head};
use super::{Failure, FailureKind, Outcome, Resumption, servers};

/// Opens an epoch, and returns it with its *go* decision.
pub(super) async fn lead(member: &mut Member<'_>) -> Result<(Head, Decision), Failure> {
    let head = open(member).await?;
    let go = gather(member, &head).await?;
    Ok((head, go))
}

async fn open(member: &mut Member<'_>) -> Result<Head, Failure> {
    let keys = member.request.keys.clone();
    let old: Option<Head> = member.store.peek(keys.head()).await?;
    let head = Head {
        epoch: member.attempt.nonce,
        previous: old.map(|old| old.epoch),
        size: member.request.members.size(),
        digest: member.request.terms.digest(),
        leader: member.attempt.identity.clone(),
        origin: member.request.origin.clone(),
        poll_interval: member.pace.poll_interval(),
        leaves_last: member.request.hosts_store() || !member.request.makes_world,
        commits: true,
    };
    if member.request.makes_world {
        let (key, value) = (Keys::waiters(), Vec::new());
        member.attempt.ask(Action::Set { key, value }).await;
    }
    member.sign(&head).await;
    member.store.set(keys.head(), &head).await;
    member.enter(Some(&head));
    if let Some(previous) = head.previous {
        for slot in [Slot::Go, Slot::Commit, Slot::Full] {
            member.store.wake(Keys::slot(previous, slot)).await;
        }
    }
    member.store.wake(keys.opened(head.previous)).await;
    Ok(head)
}

async fn gather(member: &mut Member<'_>, head: &Head) -> Result<Decision, Failure> {
    let full = Keys::slot(head.epoch, Slot::Full);
    loop {
        if member.attempt.must_stop() {
            return member
                .give_up(
                    head,
                    Stage::Gathering {
                        leader_is_silent: false,
                    },
                )
                .await;
        }
        if head.size == 1 || member.waits.wait(&full, member.pace.next_look()).await {
            break;
        }
        if member.store.head_has_moved(head.epoch).await? {
            return member
                .store
                .decide(head, Slot::Go, Decision::Superseded)
                .await;
        }
        if let Some(failure) = member.store.abandonment().await? {
            return member.fail(head, Slot::Go, failure).await;
        }
        let mut roster = member.store.roster(head).await?;
        publish_progress(member, head, &roster).await;
        // While this leader was suspended, those that signed earlier may just have given up.
        if !member.attempt.was_suspended() {
            roster.fill_from(&member.attempt.signers.0);
        }
        let dead = member
            .liveness
            .find_dead(head.poll_interval, roster.identities())
            .await;
        if !dead.is_empty() {
            return member
                .fail(head, Slot::Go, member.diagnosis.death(&roster, &dead))
                .await;
        }
    }
    judge(member, head).await
}

/// Decides *go*, once every ticket is drawn.
pub(super) async fn judge(member: &Member<'_>, head: &Head) -> Result<Decision, Failure> {
    let roster = match member.store.roster(head).await {
        Ok(roster) => roster,
        Err(damage) => return member.fail(head, Slot::Go, damage).await,
    };
    if let Some(failure) = member.diagnosis.objection(head, &roster).await {
        return member.fail(head, Slot::Go, failure).await;
    }
    if member.request.makes_world {
        let mut hosts = Hosts::default();
        hosts.learn(roster.identities());
        member.store.publish_hosts(head.epoch, &hosts).await;
    }
    let payload = Go {
        lead: None,
        servers: servers::reachable_servers(member.attempt, &roster).await,
        slowest: roster.slowest(),
        resumption: Resumption::of(&roster),
        addresses: roster.into_addresses(),
    };
    member
        .store
        .decide(head, Slot::Go, Decision::Go(payload.into()))
        .await
}

/// Only the leader reads the roster while waiting; its members read this summary.
async fn publish_progress(member: &mut Member<'_>, head: &Head, roster: &Roster) {
    let mut awaited = roster.absent(&member.request.members);
    if awaited.is_empty() {
        awaited = roster.never_heard_from(&[member.request.rank]);
    }
    let progress = Awaited {
        at: member.attempt.now(),
        awaited: member.diagnosis.awaited(roster, &awaited).await,
        first_awaited: awaited.first().copied().unwrap_or(member.request.rank),
    };
    member
        .store
        .set(Keys::slot(head.epoch, Slot::Progress), &progress)
        .await;
    member
        .reporter
        .report_wait(Some(head.epoch), progress.first_awaited, &progress.awaited)
        .await;
}

/// Stays, for a bounded time, until the members have read the outcome.
pub(super) async fn see_off(member: &mut Member<'_>, head: &Head, outcome: &Outcome) {
    match outcome {
        Ok(()) if head.leaves_last => close_committed(member, head).await,
        Ok(()) => {}
        Err(failure) => close_failed(member, head, failure).await,
    }
}

async fn close_committed(member: &mut Member<'_>, head: &Head) {
    let gone = Keys::slot(head.epoch, Slot::Gone);
    let all_gone = head.size == 1
        || member
            .waits
            .wait(
                &gone,
                member.attempt.now() + member.pace.timing.linger.max(member.pace.grace()),
            )
            .await;
    member.waits.finish().await;
    if all_gone && !member.request.makes_world {
        let keys = &member.request.keys;
        let mut stale = Vec::new();
        if !member.attempt.is_quick {
            stale.extend([keys.head(), keys.opened(None)]);
            stale.extend(Keys::sweep(head.epoch).flatten());
        }
        if keys.is_one_worlds() {
            stale.extend(keys.quick(member.attempt.is_quick));
        }
        for key in stale {
            member.store.delete(key).await;
        }
    }
}

/// A latecomer cannot tell this failure from an earlier job's. It waits on *commit* instead,
/// and believes a failure that a live leader writes there after it came.
async fn close_failed(member: &mut Member<'_>, head: &Head, failure: &Failure) {
    if failure.kind == FailureKind::PeerFailed {
        let until =
            (member.attempt.now() + member.pace.timing.linger).min(member.attempt.deadline());
        while member.attempt.now() < until
            && member
                .store
                .tickets(head.epoch, TicketChange::None)
                .await
                .drawn()
                + 1
                < head.size
        {
            member
                .attempt
                .io
                .sleep(member.pace.timing.shortest_poll)
                .await;
        }
    }
    let drawn = member
        .store
        .tickets(head.epoch, TicketChange::Close)
        .await
        .drawn();
    let arrived = drawn.min(head.size - 1);
    let decision = match failure.kind {
        FailureKind::Replaced => Decision::Superseded,
        _ => Decision::Fail(failure.clone()),
    };
    member
        .store
        .append(Keys::slot(head.epoch, Slot::Commit), &decision)
        .await;
    let until = member.attempt.now() + member.pace.grace();
    while member.request.hosts_store()
        && member.attempt.now() < until
        && member
            .store
            .tally(head.epoch, TallyChange::None)
            .await
            .left()
            < arrived
    {
        member
            .attempt
            .io
            .sleep(member.pace.timing.shortest_poll)
            .await;
    }
}
