//! From *go* to *commit*, which is the same for every member.

use super::Failure;
use super::keys::{Keys, Slot};
use super::machine::{Reply, Request};
use super::member::{LINGER, Member, UPPER};
use super::roll::Roll;
use super::wire::{Decision, Head, Signature};
use crate::ranks;

impl Member {
    pub(super) async fn connect(&mut self, head: &Head) -> Result<Decision, Failure> {
        self.finish_wait().await;
        match self.build(head).await? {
            Some(decision) => Ok(decision),
            None => self.await_commit(head).await,
        }
    }

    /// Has the driver connect. Returns a decision if the call ended before that did.
    async fn build(&mut self, head: &Head) -> Result<Option<Decision>, Failure> {
        self.fetch(head).await;
        let mut note = Some(Signature::Connecting(self.config.rank));
        loop {
            if self.must_stop() {
                return self.give_up(head, Slot::Commit, false).await.map(Some);
            }
            let until = self.next_pulse();
            match self.ask(Request::Connect { until }).await {
                Reply::Late => {}
                Reply::Failed(reason) => return self.report_failure(head, &reason).await.map(Some),
                _ => return Ok(None),
            }
            if let Some(decision) = self.look_around(head, &mut note).await? {
                return Ok(Some(decision));
            }
        }
    }

    /// Never blocks: every member published its addresses before it drew its ticket.
    async fn fetch(&self, head: &Head) {
        let wanted = self.config.wanted.iter();
        let keys: Vec<String> = wanted
            .map(|&(shelf, rank)| Keys::addresses(head.epoch, shelf, rank))
            .collect();
        if !keys.is_empty() {
            self.ask(Request::Fetch { keys }).await;
        }
    }

    async fn await_commit(&mut self, head: &Head) -> Result<Decision, Failure> {
        if self.add(head.epoch, Slot::Tally, 1).await % UPPER == head.size.into() {
            return self.decide(head, Slot::Commit, Decision::Proceed).await;
        }
        let commit = Keys::slot(head.epoch, Slot::Commit);
        let mut note = Some(Signature::Connected(self.config.rank));
        loop {
            if self.must_stop() {
                return self.give_up(head, Slot::Commit, false).await;
            }
            if self.wait(&commit, self.next_pulse()).await {
                return self.decision(head.epoch, Slot::Commit).await;
            }
            if let Some(decision) = self.look_around(head, &mut note).await? {
                return Ok(decision);
            }
        }
    }

    /// Shows, once, that this slow member is alive, and checks whether the call has ended.
    async fn look_around(
        &mut self,
        head: &Head,
        note: &mut Option<Signature>,
    ) -> Result<Option<Decision>, Failure> {
        if let Some(note) = note.take() {
            self.append(Keys::slot(head.epoch, Slot::Roll), &note).await;
        }
        if self.log_is_due() {
            let awaited = if self.leads() || self.roll_is_cheap() {
                let (silent, connecting) = self.roll(head).await?.unconnected();
                let behind = if silent.is_empty() {
                    connecting
                } else {
                    silent
                };
                ranks::phrase(&behind)
            } else {
                "its peers".into()
            };
            self.log_wait(&format!("{awaited} to connect")).await;
        }
        if self.head_has_moved(head.epoch).await? {
            let decision = self.decide(head, Slot::Commit, Decision::Superseded);
            return decision.await.map(Some);
        }
        self.decision_if_any(head.epoch, Slot::Commit).await
    }

    /// Connecting often fails because a peer died. Live peers sign the roll within a pulse, so
    /// waiting for two lets the error name the dead as well as the messenger.
    async fn report_failure(&mut self, head: &Head, reason: &str) -> Result<Decision, Failure> {
        let note = Signature::Connecting(self.config.rank);
        self.append(Keys::slot(head.epoch, Slot::Roll), &note).await;
        let commit = Keys::slot(head.epoch, Slot::Commit);
        let until = self.now() + head.pulse * 2;
        let mut roll = Roll::default();
        if head.size > 1 && head.pulse * 2 <= LINGER {
            if self.wait(&commit, until.min(self.config.deadline)).await {
                return self.decision(head.epoch, Slot::Commit).await;
            }
            roll = self.roll(head).await?;
        }
        let failure = self.connect_failure(reason, &roll);
        self.decide(head, Slot::Commit, Decision::Fail(failure))
            .await
    }
}
