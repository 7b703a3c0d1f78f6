//! One member's way through an attempt: what leaders and followers have in common.

use super::action::Action;
use super::attempt::Attempt;
use super::counters::TicketChange;
use super::diagnosis::Diagnosis;
use super::keys::{Keys, Slot};
use super::liveness::Liveness;
use super::pace::Pace;
use super::reporter::Reporter;
use super::store::Store;
use super::waits::Waits;
use super::wire::{self, Decision, Head, Note, Record, RosterEntry};
use super::{Epoch, Failure, FailureKind, Outcome, Request, connect, follower, leader, quick};
use crate::exchange::AddressSet;

/// Where a member is when it can wait no longer.
#[derive(Debug, Clone, Copy)]
pub(super) enum Stage {
    Gathering {
        leader_is_silent: bool,
    },
    /// With whether every live member has had the time to say where it is.
    Connecting {
        all_had_time: bool,
    },
}

pub(super) struct Member<'a> {
    pub request: &'a Request,
    pub attempt: &'a Attempt<'a>,
    pub store: Store<'a>,
    pub waits: Waits<'a>,
    pub pace: Pace<'a>,
    pub liveness: Liveness<'a>,
    pub reporter: Reporter<'a>,
    pub diagnosis: Diagnosis<'a>,
    /// The head of the epoch that this member is in.
    pub head: Option<Head>,
    /// The last thing that it said of itself on that epoch's roster.
    note: Option<Note>,
    /// What its engine has left in the store.
    pub spent_keys: Vec<String>,
}

impl<'a> Member<'a> {
    pub fn new(attempt: &'a Attempt) -> Self {
        Self {
            request: attempt.request,
            attempt,
            store: Store::new(attempt),
            waits: Waits::new(attempt),
            pace: Pace::new(attempt),
            liveness: Liveness::new(attempt),
            reporter: Reporter::new(attempt),
            diagnosis: Diagnosis::new(attempt),
            head: None,
            note: None,
            spent_keys: Vec::new(),
        }
    }

    pub async fn run(mut self) {
        let has_said_so = self.say_if_abandoning().await;
        let outcome = match self.take_part().await {
            Ok(Decision::Commit) => Ok(()),
            Ok(Decision::Fail(failure)) => Err(failure),
            Ok(Decision::Go(_) | Decision::Superseded) => Err(self.diagnosis.replaced()),
            Err(failure) => Err(self.announce(failure).await),
        };
        let (speaks, now) = (self.speaks(&outcome), self.attempt.now());
        self.attempt.io.mailbox().verdict.speaks = speaks;
        self.attempt.io.mailbox().attempt.outcome = Some((outcome.clone(), now));
        if outcome.is_err() && !has_said_so {
            self.say_if_abandoning().await;
        }
        self.waits.finish().await;
        if let Some(head) = self.head.clone() {
            self.tidy_up(&head, &outcome).await;
        }
    }

    /// The decision that ends the attempt, or a failure that no peer knows of yet.
    async fn take_part(&mut self) -> Result<Decision, Failure> {
        let (head, go) = match self.attempt.is_quick {
            true => quick::meet(self).await?,
            false if self.request.leads() => leader::lead(self).await?,
            false => follower::follow(self).await?,
        };
        let Decision::Go(mut payload) = go else {
            // After *go* a slow peer may still read the addresses, so they stay for the next epoch.
            self.withdraw(head.epoch, false).await;
            return Ok(go);
        };
        let Request { rank, origin, .. } = self.request;
        if let Some(warning) = self.diagnosis.odd_origin(&head, *rank, origin) {
            self.attempt.io.log(warning).await;
        }
        self.reporter.log_latecomer(payload.slowest.as_ref()).await;
        self.attempt.io.mailbox().verdict.slowest = payload.slowest.take();
        self.attempt.io.mailbox().verdict.resumption = payload.resumption.clone();
        payload.resumption.take_if(|resumption| resumption.builds());
        let exchange = payload.resumption.clone();
        let decision = connect::connect(self, &head, *payload).await?;
        if let (Decision::Commit, Some(resumption)) = (&decision, exchange) {
            resumption.hear(self, head.epoch).await?;
            self.withdraw(head.epoch, false).await;
        }
        Ok(decision)
    }

    /// An aborted member will not come back to a call that has only one try, so it leaves word for
    /// the peers that have yet to come.
    async fn say_if_abandoning(&self) -> bool {
        let is_final = self.request.is_only_try() && !self.attempt.is_quick;
        let Some(reason) = self.attempt.abort_reason().filter(|_| is_final) else {
            return false;
        };
        let failure = self.diagnosis.local_failure(&reason);
        self.store
            .set(self.request.keys.abandoned(), &failure)
            .await;
        true
    }

    async fn tidy_up(&mut self, head: &Head, outcome: &Outcome) {
        if outcome.is_ok() && head.commits {
            if !self.request.makes_world {
                self.withdraw(head.epoch, true).await;
            }
            for key in std::mem::take(&mut self.spent_keys) {
                self.store.delete(key).await;
            }
        }
        if outcome.is_ok() {
            self.reporter.withdraw_status().await;
        }
        self.sweep_previous(head, outcome.is_ok()).await;
        match self.request.leads() {
            true => leader::see_off(self, head, outcome).await,
            false => follower::leave(self, head, outcome).await,
        }
    }

    /// Whether this member is to print a failure in full. The leader does, and any member with an
    /// error of its own. Where the leader may not be there to, so do the few that watch it.
    fn speaks(&self, outcome: &Outcome) -> bool {
        let Err(failure) = outcome else {
            return false;
        };
        let leader = self.request.members.lowest();
        let leader_is_in_doubt = match failure.kind {
            FailureKind::Mismatch => false,
            FailureKind::Timeout(_) => failure.missing_ranks().contains(&leader),
            _ => self.liveness.has_suspected,
        };
        let has_failed = self.attempt.io.mailbox().attempt.own_error.is_some();
        self.request.leads()
            || has_failed
            || self.attempt.was_suspended()
            || (leader_is_in_doubt && self.attempt.watches_leader())
    }

    /// Ends a stage that this member can wait in no longer, and returns the decision that holds.
    pub async fn give_up(&mut self, head: &Head, stage: Stage) -> Result<Decision, Failure> {
        let slot = match stage {
            Stage::Gathering { .. } => Slot::Go,
            Stage::Connecting { .. } => Slot::Commit,
        };
        let tickets = self.store.tickets(head.epoch, TicketChange::Seal).await;
        if let Some(reason) = self.attempt.abort_reason() {
            return self
                .conclude(head, slot, self.diagnosis.local_failure(&reason))
                .await;
        }
        // The first to seal reads the roster, on behalf of all. If the last member has only just
        // come, the leader is about to decide.
        let all_came = slot == Slot::Go && tickets.drawn() + 1 >= head.size;
        if all_came && self.request.leads() {
            return leader::judge(self, head).await;
        }
        let key = Keys::slot(head.epoch, slot);
        if (tickets.seals() > 1 || all_came)
            && self
                .waits
                .wait(&key, self.attempt.now() + self.pace.grace())
                .await
        {
            return self.store.decision(head.epoch, slot).await;
        }
        let failure = match stage {
            Stage::Gathering { leader_is_silent } => {
                self.diagnosis
                    .absence(head, tickets, leader_is_silent)
                    .await?
            }
            Stage::Connecting { all_had_time } => self.diagnosis.stall(head, all_had_time).await?,
        };
        self.conclude(head, slot, failure).await
    }

    /// Ends a stage with a failure, unless it has been decided. Returns the decision that holds.
    pub async fn fail(
        &self,
        head: &Head,
        slot: Slot,
        failure: Failure,
    ) -> Result<Decision, Failure> {
        self.store.tickets(head.epoch, TicketChange::Seal).await;
        self.conclude(head, slot, failure).await
    }

    async fn conclude(
        &self,
        head: &Head,
        slot: Slot,
        failure: Failure,
    ) -> Result<Decision, Failure> {
        let decision = self.store.decide(head, slot, Decision::Fail(failure)).await;
        self.store.wake(Keys::slot(head.epoch, Slot::Full)).await;
        decision
    }

    async fn announce(&self, failure: Failure) -> Failure {
        if let Some(Head { epoch, .. }) = self.head {
            let decision = Decision::Fail(failure.clone());
            let arrived = self.store.tickets(epoch, TicketChange::Seal).await.drawn();
            self.store
                .append(Keys::slot(epoch, Slot::Go), &decision)
                .await;
            self.store.wake(Keys::slot(epoch, Slot::Full)).await;
            if arrived + 1 >= self.request.members.size() {
                self.store
                    .append(Keys::slot(epoch, Slot::Commit), &decision)
                    .await;
            }
        }
        failure
    }

    /// Publishes this member's record, then its addresses.
    ///
    /// A duplicate rank cannot displace the addresses: if it signs before the leader reads the
    /// roster there is no *go*, and if it signs later its addresses land behind the real ones.
    pub async fn sign(&mut self, head: &Head) {
        let rank = self.request.rank;
        let digest = self.request.terms.digest();
        if digest != head.digest {
            let key = Keys::slot(head.epoch, Slot::Dissent);
            let value = wire::encode(&(rank, self.request.terms.excerpt()));
            self.attempt.ask(Action::SetOnce { key, value }).await;
        }
        let record = RosterEntry::Arrived(Box::new(Record {
            rank,
            identity: self.attempt.identity.clone(),
            started: self.attempt.started,
            deadline: self.attempt.started + self.attempt.timeout,
            digest,
            origin: Some(self.request.origin.clone()).filter(|own| *own != head.origin),
            failure: self.attempt.abort_reason(),
            addresses: Vec::from_iter(
                (self.attempt.carried().iter()).map(|(set, value)| (*set, value.clone().into())),
            ),
            serves: self.attempt.serves.clone(),
            survivor: (self.request.holdings.as_ref()).map(|own| own.on_roster(rank)),
        }));
        self.store
            .append(Keys::slot(head.epoch, Slot::Roster), &record)
            .await;
        for (set, value) in self.attempt.keyed() {
            let (key, value) = (Keys::addresses(head.epoch, *set, rank), value.clone());
            self.attempt.ask(Action::Append { key, value }).await;
        }
    }

    pub fn enter(&mut self, head: Option<&Head>) {
        let progress = &mut self.attempt.io.mailbox().attempt;
        progress.epoch = head.map(|head| head.epoch);
        progress.leaders_poll_interval = head.map(|head| head.poll_interval);
        (self.head, self.note) = (head.cloned(), None);
        self.liveness = Liveness::new(self.attempt);
    }

    /// Says on the roster where this member is, unless it has already.
    pub async fn note(&mut self, head: &Head, note: Note) {
        if self.note.replace(note.clone()).as_ref() != Some(&note) {
            let signature = RosterEntry::Note(self.request.rank, note);
            self.store
                .append(Keys::slot(head.epoch, Slot::Roster), &signature)
                .await;
        }
    }

    /// Deletes the addresses that this member has put under keys of their own.
    pub async fn withdraw(&self, epoch: Epoch, keep_later: bool) {
        for (set, _) in self.attempt.keyed() {
            if !(keep_later && *set == AddressSet::Later) {
                self.store
                    .delete(Keys::addresses(epoch, *set, self.request.rank))
                    .await;
            }
        }
    }

    /// Deletes what the replaced epoch left. After a commit the members share the work.
    async fn sweep_previous(&self, head: &Head, committed: bool) {
        let Some(previous) = head.previous else {
            return;
        };
        let Request {
            members,
            rank,
            keys,
            ..
        } = self.request;
        // Groups of the last epoch may have stayed connected, and their peers may yet read these.
        let later = (self.request.last_epoch != Some(previous)).then_some(AddressSet::Later);
        for set in [AddressSet::Now].into_iter().chain(later) {
            self.store
                .delete(Keys::addresses(previous, set, *rank))
                .await;
        }
        let opened = [vec![keys.opened(Some(previous))]];
        for (index, batch) in (0..).zip(Keys::sweep(previous).chain(opened)) {
            let sweeper = match committed {
                true => members.at(index % members.size()),
                false => members.lowest(),
            };
            for key in batch.into_iter().filter(|_| sweeper == *rank) {
                self.store.delete(key).await;
            }
        }
    }
}
