//! Every member but the lowest: finds the live epoch, and waits in it for *go*.

use std::time::Duration;

use super::counters::{TallyChange, TicketChange};
use super::keys::{Keys, Slot};
use super::member::{Member, Stage};
use super::wire::{Awaited, Decision, Head, Note};
use super::{Epoch, Failure, Outcome};

/// What a follower has seen of its leader.
struct LeaderSeen {
    progress: Option<Awaited>,
    changed: Duration,
    /// Whether it has changed since this follower first read it.
    seen_alive: bool,
}

/// Returns the epoch that took this member in, with its *go* decision.
pub(super) async fn follow(member: &mut Member<'_>) -> Result<(Head, Decision), Failure> {
    // A member that failed beforehand comes only to say so, and does not wait long to.
    let mut notice_until = member
        .attempt
        .abort_reason()
        .map(|_| member.attempt.now() + member.pace.timing.linger);
    let mut spent = member.attempt.avoid;
    loop {
        let head = next_head(member, spent, &mut notice_until).await?;
        let go = join(member, &head).await?;
        if go != Decision::Superseded || (member.head.is_some() && member.attempt.must_stop()) {
            return Ok((head, go));
        }
        member.enter(None);
        member.waits.finish().await;
        spent = Some(head.epoch);
    }
}

/// Waits for a head other than `spent`.
async fn next_head(
    member: &mut Member<'_>,
    spent: Option<Epoch>,
    notice_until: &mut Option<Duration>,
) -> Result<Head, Failure> {
    let leader = member.request.members.lowest();
    let (mut woken, mut pause) = (false, member.pace.timing.shortest_poll);
    let mut next_report = member.pace.next_look();
    // Half of a job comes before its leader, and would look for the head in vain.
    if member.request.makes_world && spent.is_none() && notice_until.is_none() {
        member
            .waits
            .wait(&member.request.keys.opened(None), next_report)
            .await;
    }
    loop {
        let found = match member
            .store
            .peek::<Head>(member.request.keys.head())
            .await?
        {
            Some(head) if Some(head.epoch) != spent => {
                member.waits.finish().await;
                return Ok(head);
            }
            head => head.map(|head| head.epoch),
        };
        *notice_until = notice_until.map(|until| member.attempt.unless_interrupted(until));
        let limit = notice_until
            .unwrap_or(Duration::MAX)
            .min(member.attempt.deadline());
        if member.attempt.now() >= limit || (notice_until.is_none() && member.attempt.must_stop()) {
            if member.attempt.abort_reason().is_none() {
                let awaited = format!("rank {leader}");
                member.reporter.report_wait(found, leader, &awaited).await;
            }
            return Err(member.diagnosis.leaderless(found).await);
        }
        if member.attempt.now() >= next_report {
            next_report = member.pace.next_poll();
            if let Some(failure) = member.store.abandonment().await? {
                return Err(failure);
            }
            let awaited = format!("rank {leader}, which opens each attempt");
            member.reporter.report_wait(found, leader, &awaited).await;
            if let Some(failure) = member.liveness.signers_death().await {
                return Err(failure);
            }
        }
        if woken {
            // Somebody who gave up has set the key, so it no longer blocks.
            member
                .attempt
                .io
                .sleep(pause.min(limit.saturating_sub(member.attempt.now())))
                .await;
            pause = (pause * 2).min(member.pace.poll_interval());
        }
        let opened = member.request.keys.opened(found);
        woken = member.waits.wait(&opened, next_report.min(limit)).await;
    }
}

/// Draws a ticket and waits for the epoch's answer. `Superseded` means to look for another.
async fn join(member: &mut Member<'_>, head: &Head) -> Result<Decision, Failure> {
    member.sign(head).await;
    let ticket = member.store.tickets(head.epoch, TicketChange::Draw).await;
    if ticket.is_closed() || ticket.drawn() >= head.size {
        return Ok(Decision::Superseded);
    }
    if ticket.seals() > 0 {
        return await_late_verdict(member, head).await;
    }
    member.enter(Some(head));
    if ticket.drawn() + 1 == head.size {
        member.store.wake(Keys::slot(head.epoch, Slot::Full)).await;
    }
    await_go(member, head).await
}

async fn await_go(member: &mut Member<'_>, head: &Head) -> Result<Decision, Failure> {
    let go = Keys::slot(head.epoch, Slot::Go);
    let mut leader_seen = LeaderSeen {
        progress: None,
        changed: member.attempt.now(),
        seen_alive: false,
    };
    loop {
        // A leader shows no progress before its own first look.
        let first_look = match leader_seen.progress {
            None => member.pace.first_look(),
            Some(_) => Duration::ZERO,
        };
        let leader_is_silent = member.attempt.now()
            > leader_seen.changed + member.pace.longest_silence(head.poll_interval) + first_look;
        if member.attempt.must_stop() {
            return member
                .give_up(head, Stage::Gathering { leader_is_silent })
                .await;
        }
        if member.waits.wait(&go, member.pace.next_look()).await {
            return member.store.decision(head.epoch, Slot::Go).await;
        }
        if member.store.head_has_moved(head.epoch).await? {
            return member
                .store
                .decide(head, Slot::Go, Decision::Superseded)
                .await;
        }
        member.note(head, Note::AwaitingGo).await;
        let progress = member
            .store
            .peek(Keys::slot(head.epoch, Slot::Progress))
            .await?;
        if progress != leader_seen.progress {
            leader_seen = LeaderSeen {
                seen_alive: leader_seen.progress.is_some(),
                progress,
                changed: member.attempt.now(),
            };
        }
        let leader = member.request.members.lowest();
        let (first, awaited) = match &leader_seen.progress {
            // Otherwise it is from before this member came.
            Some(seen) if !leader_is_silent && seen.first_awaited != member.request.rank => {
                (seen.first_awaited, seen.awaited.clone())
            }
            _ => (leader, format!("a word from rank {leader}, which leads")),
        };
        member
            .reporter
            .report_wait(Some(head.epoch), first, &awaited)
            .await;
        // A world's leader may be started again, and one never seen alive may be an earlier job's.
        let is_last_leader = !member.request.makes_world
            && (leader_seen.seen_alive || member.request.keys.is_one_worlds());
        if is_last_leader {
            if let Some(failure) = member.liveness.leaders_death(head).await? {
                return member.fail(head, Slot::Go, failure).await;
            }
        }
    }
}

/// The epoch failed before this member came. If its leader is alive it says so again soon.
async fn await_late_verdict(member: &mut Member<'_>, head: &Head) -> Result<Decision, Failure> {
    let commit = Keys::slot(head.epoch, Slot::Commit);
    let mut until = (member.attempt.now()
        + member.pace.timing.linger
        + member.pace.timing.linger.max(member.pace.grace()))
    .min(member.attempt.deadline());
    // One that came only to tell of its own failure must not tell the leader's next attempt.
    let came_failed = member.attempt.abort_reason().is_some();
    while member.attempt.now() < until && (came_failed || !member.attempt.must_stop()) {
        until = member.attempt.unless_interrupted(until);
        if member
            .waits
            .wait(&commit, member.pace.next_poll().min(until))
            .await
        {
            if let failure @ Decision::Fail(_) =
                member.store.decision(head.epoch, Slot::Commit).await?
            {
                member.enter(Some(head));
                return Ok(failure);
            }
            break;
        }
    }
    Ok(Decision::Superseded)
}

pub(super) async fn leave(member: &Member<'_>, head: &Head, outcome: &Outcome) {
    if outcome.is_err() || head.leaves_last {
        let left = member
            .store
            .tally(head.epoch, TallyChange::Left)
            .await
            .left();
        if outcome.is_ok() && left + 1 == head.size {
            member.store.wake(Keys::slot(head.epoch, Slot::Gone)).await;
        }
    }
}
