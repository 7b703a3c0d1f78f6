//! From *go* to *commit*, which is the same for every member.

use std::time::Duration;

use super::action::{Action, Reply};
use super::counters::TallyChange;
use super::keys::{Keys, Slot};
use super::member::{Member, Stage};
use super::roster::Roster;
use super::waits::Blocking;
use super::wire::{ConnectError, Decision, Go, Head, Note, Position};
use super::{Failure, Relay, Step, servers};
use crate::name::digest;
use crate::ranks;

/// How many of its next steps a slow member lists.
const STEPS_AHEAD: usize = 32;

/// What a member is waiting for.
enum Task {
    Fetch(Vec<String>),
    Connect,
    /// It has done its part, and has yet to say so.
    Done,
    Commit,
    /// It has failed, and waits until then for its peers to say what they know.
    Verdict(ConnectError, Duration),
}

/// If `payload` has a resumption, the members exchange what that asks for instead of connecting.
pub(super) async fn connect(
    member: &mut Member<'_>,
    head: &Head,
    mut payload: Go,
) -> Result<Decision, Failure> {
    member.waits.finish().await;
    // Peers that had *go* only just before the deadline must not be taken for silent ones.
    let reported = member.attempt.now() + member.pace.time_to_report(head);
    let own_limit = member
        .request
        .init_timeout
        .map(|length| member.attempt.now() + length);
    let timeout = member.attempt.timeout.max(own_limit.unwrap_or_default());
    member.attempt.set_deadline(reported.clamp(
        timeout,
        member.attempt.now().max(timeout) + member.pace.timing.overtime,
    ));

    let (mut carried, mut keys) = (Vec::new(), Vec::new());
    let mut relay = Relay::default();
    if payload.servers.is_empty() || member.request.carries {
        for &(set, rank) in &member.request.wanted {
            match payload.take(set, rank) {
                Some(addresses) => carried.push(addresses),
                None => keys.push(Keys::addresses(head.epoch, set, rank)),
            }
        }
    } else {
        relay = servers::relay(member.attempt, head.epoch, payload.servers.len());
    }
    relay.servers = payload.servers;
    let mut task = match keys {
        keys if keys.is_empty() => Task::Connect,
        keys => Task::Fetch(keys),
    };
    if let Some(resumption) = payload.resumption {
        resumption.tell(member, head.epoch).await;
        task = Task::Done;
    }
    let commit = Keys::slot(head.epoch, Slot::Commit);
    let mut until = member.pace.next_poll();
    loop {
        if (member.attempt.must_stop() && !matches!(task, Task::Done))
            || matches!(task, Task::Verdict(_, end) if member.attempt.now() >= end)
        {
            let all_had_time = member.attempt.now() >= reported;
            return member
                .give_up(head, Stage::Connecting { all_had_time })
                .await;
        }
        let note = match &task {
            // This blocks only if a newer attempt has swept the addresses away.
            Task::Fetch(keys) => match member
                .waits
                .block(Blocking::Fetch(keys.clone()), until)
                .await
            {
                true => {
                    task = Task::Connect;
                    continue;
                }
                false => Note::Connecting(None),
            },
            Task::Connect => match build(member, head, &mut carried, &mut relay, until).await {
                Reply::Connecting(step) => Note::Connecting(position(&member.request.steps, step)),
                Reply::Failed { step, reason } => {
                    let step = member.request.steps.get(step).map(Step::title);
                    task = report(member, head, ConnectError { reason, step }, reported).await;
                    continue;
                }
                _ => {
                    task = Task::Done;
                    continue;
                }
            },
            Task::Done if !head.commits => {
                // For the diagnosis of a peer that does not get this far.
                member.note(head, Note::Connected).await;
                return Ok(Decision::Commit);
            }
            Task::Done => {
                let tally = member.store.tally(head.epoch, TallyChange::Connected).await;
                if tally.connected() == head.size {
                    return (member.store)
                        .decide(head, Slot::Commit, Decision::Commit)
                        .await;
                }
                task = Task::Commit;
                continue;
            }
            Task::Commit => match member.waits.wait(&commit, until).await {
                true => return member.store.decision(head.epoch, Slot::Commit).await,
                false => Note::Connected,
            },
            Task::Verdict(error, end) => match member.waits.wait(&commit, until.min(*end)).await {
                true => return member.store.decision(head.epoch, Slot::Commit).await,
                false => Note::Failed(error.clone()),
            },
        };
        if let Some(decision) = look_around(member, head, note).await? {
            return Ok(decision);
        }
        until = member.pace.next_poll();
    }
}

/// The addresses and the relay go with the first such action.
async fn build(
    member: &mut Member<'_>,
    head: &Head,
    addresses: &mut Vec<Vec<u8>>,
    relay: &mut Relay,
    until: Duration,
) -> Reply {
    member.attempt.io.mailbox().verdict.began_to_connect = true;
    let connect = Action::Connect {
        epoch: head.epoch,
        addresses: std::mem::take(addresses),
        relay: std::mem::take(relay),
        until,
    };
    let mut reply = member.attempt.ask(connect).await;
    if let Reply::Connected { spent_keys } = &mut reply {
        member.spent_keys = std::mem::take(spent_keys);
    }
    reply
}

/// Shows that this slow member is alive, and checks whether the call has ended.
async fn look_around(
    member: &mut Member<'_>,
    head: &Head,
    note: Note,
) -> Result<Option<Decision>, Failure> {
    member.note(head, note).await;
    member.reporter.write_status(Some(head.epoch), None).await;
    if let Some(decision) = member
        .store
        .decision_if_any(head.epoch, Slot::Commit)
        .await?
    {
        return Ok(Some(decision));
    }
    if member.store.head_has_moved(head.epoch).await? {
        let decision = member
            .store
            .decide(head, Slot::Commit, Decision::Superseded);
        return decision.await.map(Some);
    }
    // Without a commit the leader may have finished and left.
    let watches_all = member.request.leads() || (!head.commits && member.attempt.watches_leader());
    let reads_roster =
        watches_all || (member.reporter.log_is_due() && member.attempt.roster_is_cheap());
    let roster = match reads_roster {
        true => member.store.roster(head).await?,
        false => Roster::default(),
    };
    let (silent, mut connecting) = roster.unconnected();
    connecting.retain(|&rank| rank != member.request.rank);
    let awaited = match (silent, connecting) {
        (silent, _) if !silent.is_empty() => ranks::phrase(&silent),
        (_, connecting) if !connecting.is_empty() => ranks::phrase(&connecting),
        _ => "its peers".into(),
    };
    member
        .reporter
        .log_wait(&format!("{awaited} to connect"))
        .await;

    let death = if watches_all {
        let behind = roster
            .identities()
            .filter(|&(rank, _)| !roster.has_connected(rank));
        let dead = member
            .liveness
            .find_dead(head.poll_interval, Vec::from_iter(behind).into_iter())
            .await;
        (!dead.is_empty()).then(|| member.diagnosis.death(&roster, &dead))
    } else {
        member.liveness.leaders_death(head).await?
    };
    match death {
        Some(failure) => member.fail(head, Slot::Commit, failure).await.map(Some),
        None => Ok(None),
    }
}

/// Puts this member's failure on the roster. The verdict waits until the live members have
/// `reported`, so that it can name the silent ones. A lost peer is the effect of something else,
/// so it then waits for as long as it takes to find a dead member.
async fn report(
    member: &mut Member<'_>,
    head: &Head,
    error: ConnectError,
    reported: Duration,
) -> Task {
    member.attempt.io.mailbox().attempt.own_error = Some(error.reason.clone());
    member.note(head, Note::Failed(error.clone())).await;
    let now = member.attempt.now();
    let end = if head.size == 1 {
        now
    } else if error.is_lost_peer() {
        now + member.pace.time_to_die(head.poll_interval) + member.pace.time_to_report(head)
    } else {
        reported.clamp(
            now + member.pace.timing.together,
            now + member.pace.timing.linger,
        )
    };
    Task::Verdict(error, end)
}

fn position(steps: &[Step], index: usize) -> Option<Position> {
    let (current, ahead) = steps.get(index..)?.split_first()?;
    Some(Position {
        step: digest(&current.name),
        title: current.title(),
        ahead: ahead
            .iter()
            .take(STEPS_AHEAD)
            .map(|step| digest(&step.name))
            .collect(),
    })
}
