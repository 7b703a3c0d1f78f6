//! What a member says about a slow or failed call: to its peers, to onlookers and in its log.

use std::time::Duration;

use super::keys::Keys;
use super::member::Member;
use super::pace::FIRST_LOG;
use super::request::Request;
use super::wire::{Status, Waiter};
use super::{Config, Epoch, FailureKind, Outcome, Slowest};
use crate::{Rank, ranks};

const LONGEST_GAP_IN_THE_LOG: Duration = Duration::from_secs(60);

impl Member {
    /// Tells peers, and now and then the user, whom this member is waiting for.
    pub async fn report_wait(&mut self, epoch: Option<Epoch>, first: Rank, awaited: &str) {
        self.write_status(epoch, Some(first)).await;
        self.log_wait(awaited).await;
    }

    pub async fn write_status(&mut self, epoch: Option<Epoch>, awaits: Option<Rank>) {
        let time = self.io.mailbox().time;
        let status = Status {
            place: (self.config.keys.head(), epoch),
            subject: self.config.subject.clone(),
            host: self.config.identity.host.clone(),
            awaits,
            written: self.config.started + time.running + time.suspended,
        };
        self.was_slow = true;
        self.set(Keys::status(self.config.rank), &status).await;
        self.list_as_waiter().await;
    }

    /// An attempt has a roll, so a few of its members are enough to lead an onlooker there.
    async fn list_as_waiter(&mut self) {
        let epoch = self.head.as_ref().map(|head| head.epoch);
        let is_spokesman = self.leads() || self.watches_leader();
        if self.listed.replace(epoch) == Some(epoch) || (epoch.is_some() && !is_spokesman) {
            return;
        }
        let config = &self.config;
        let members = || ranks::runs(&ranks::sorted(&Vec::from_iter(config.members.iter())));
        let waiter = Waiter {
            head_key: config.keys.head(),
            epoch,
            subject: config.subject.clone(),
            rank: config.rank,
            identity: config.identity.clone(),
            leader: config.members.lowest(),
            size: config.members.size(),
            members: is_spokesman.then(members),
            started: config.started,
            deadline: config.started + config.timeout,
        };
        self.append(Keys::waiters(), &waiter).await;
    }

    pub fn log_is_due(&self) -> bool {
        self.now() >= self.next_log
    }

    pub async fn log_wait(&mut self, awaited: &str) {
        if self.log_is_due() {
            let now = self.now();
            self.next_log = now + now.min(LONGEST_GAP_IN_THE_LOG);
            let Config { rank, subject, .. } = &self.config;
            let seconds = now.as_secs_f64();
            let message =
                format!("rank {rank} has waited {seconds:.0} s in {subject} for {awaited}");
            self.log(message).await;
        }
    }

    pub async fn log_latecomer(&self, slowest: Option<&Slowest>) {
        let Some(Slowest { rank, host, behind }) = slowest else {
            return;
        };
        let Config {
            members, subject, ..
        } = &self.config;
        let teller = members.iter().find(|member| member != rank);
        // Hosts' clocks may differ, so this member must have waited by its own too.
        if teller == Some(self.config.rank) && self.now().min(*behind) >= FIRST_LOG {
            let seconds = behind.as_secs_f64();
            let message = format!(
                "rank {rank} on {host} was the last to reach {subject}, {seconds:.0} s after half \
                 of the others"
            );
            self.log(message).await;
        }
    }

    /// Whether this member is to print a failure in full. The leader does, and any member with an
    /// error of its own. Where the leader may not be there to, so do the few that watch it.
    pub fn speaks(&self, outcome: &Outcome) -> bool {
        let Err(failure) = outcome else {
            return false;
        };
        let leader = self.config.members.lowest();
        let leader_is_in_doubt = match failure.kind {
            FailureKind::Mismatch => false,
            FailureKind::Timeout(_) => failure.missing_ranks().contains(&leader),
            _ => self.watch.has_suspected,
        };
        let has_failed = self.io.mailbox().own_error.is_some();
        self.leads()
            || has_failed
            || self.was_suspended()
            || (leader_is_in_doubt && self.watches_leader())
    }

    pub async fn log(&self, message: String) {
        self.ask(Request::Log { message }).await;
    }
}
