//! What a member says about a slow or failed call: to its peers, to status clients and in its log.

use std::time::Duration;

use super::attempt::Attempt;
use super::keys::Keys;
use super::store::Store;
use super::wire::{Status, Waiter};
use super::{Epoch, Request, Slowest};
use crate::{Rank, ranks};

pub(super) struct Reporter<'a> {
    request: &'a Request,
    attempt: &'a Attempt<'a>,
    store: Store<'a>,
    next_log: Duration,
    /// For the first line that it logs.
    status_command: Option<&'a String>,
    /// The epoch, if any, in which it has last listed itself as a waiter.
    listed: Option<Option<Epoch>>,
}

impl<'a> Reporter<'a> {
    pub fn new(attempt: &'a Attempt) -> Self {
        Self {
            request: attempt.request,
            attempt,
            store: Store::new(attempt),
            next_log: attempt.request.timing.first_log.min(attempt.timeout / 2),
            status_command: attempt.request.status_command.as_ref(),
            listed: None,
        }
    }

    /// Tells peers, and now and then the user, whom this member is waiting for.
    pub async fn report_wait(&mut self, epoch: Option<Epoch>, first: Rank, awaited: &str) {
        self.write_status(epoch, Some(first)).await;
        self.log_wait(awaited).await;
    }

    pub async fn write_status(&mut self, epoch: Option<Epoch>, awaits: Option<Rank>) {
        let time = self.attempt.io.mailbox().time;
        let status = Status {
            place: (self.request.keys.head(), epoch),
            subject: self.request.subject.clone(),
            host: self.attempt.identity.host.clone(),
            pid: self.attempt.identity.pid,
            awaits,
            written: self.attempt.started + time.running + time.suspended,
        };
        self.store
            .set(Keys::status(self.request.rank), &status)
            .await;
        self.list_as_waiter().await;
    }

    pub async fn withdraw_status(&self) {
        if self.listed.is_some() {
            self.store.delete(Keys::status(self.request.rank)).await;
        }
    }

    /// An attempt has a roster, so a few of its members are enough to lead a status client there.
    async fn list_as_waiter(&mut self) {
        let epoch = self.attempt.io.mailbox().attempt.epoch;
        let is_spokesman = self.request.leads() || self.attempt.watches_leader();
        if self.listed.replace(epoch) == Some(epoch) || (epoch.is_some() && !is_spokesman) {
            return;
        }
        let request = &self.request;
        let members = || ranks::runs(&ranks::sorted(&Vec::from_iter(request.members.iter())));
        let waiter = Waiter {
            head_key: request.keys.head(),
            epoch,
            subject: request.subject.clone(),
            rank: request.rank,
            identity: self.attempt.identity.clone(),
            leader: request.members.lowest(),
            size: request.members.size(),
            members: is_spokesman.then(members),
            listed_hosts: is_spokesman.then(|| request.listed_hosts().to_vec()),
            started: self.attempt.started,
            deadline: self.attempt.started + self.attempt.timeout,
        };
        self.store.append(Keys::waiters(), &waiter).await;
    }

    pub fn log_is_due(&self) -> bool {
        self.attempt.now() >= self.next_log
    }

    pub async fn log_wait(&mut self, awaited: &str) {
        if self.log_is_due() {
            let now = self.attempt.now();
            self.next_log = now + now.min(self.request.timing.longest_log_gap);
            let Request { rank, subject, .. } = &self.request;
            let seconds = now.as_secs_f64();
            let mut message =
                format!("rank {rank} has waited {seconds:.0} s in {subject} for {awaited}");
            if let Some(command) = self.status_command.take() {
                message += &format!(". To see all ranks, run{command}");
            }
            self.attempt.io.log(message).await;
        }
    }

    pub async fn log_latecomer(&self, slowest: Option<&Slowest>) {
        let Some(Slowest { rank, host, behind }) = slowest else {
            return;
        };
        let Request {
            members, subject, ..
        } = &self.request;
        let teller = members.iter().find(|member| member != rank);
        // Hosts' clocks may differ, so this member must have waited by its own too.
        if teller == Some(self.request.rank)
            && self.attempt.now().min(*behind) >= self.request.timing.first_log
        {
            let seconds = behind.as_secs_f64();
            let message = format!(
                "rank {rank} on {host} was the last to reach {subject}, {seconds:.0} s after half \
                 of the others"
            );
            self.attempt.io.log(message).await;
        }
    }
}
