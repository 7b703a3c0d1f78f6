//! The course of a call: which attempt follows which, on which store.

use std::sync::Arc;
use std::time::Duration;

use super::action::{Action, HostProblem, Loss, Prepared, Reply};
use super::attempt::Attempt;
use super::diagnosis::unavailable;
use super::machine::{AttemptState, Io};
use super::member::Member;
use super::quick::Signers;
use super::{
    Epoch, Failure, FailureKind, Identity, Outcome, Relay, Request, Route, StoreHost, open,
    store_for,
};

/// Sets the epochs of a member's attempts far apart.
const EPOCH_STEP: Epoch = 0x9e37_79b9_7f4a_7c15;

struct Attempts<'a> {
    request: &'a Request,
    io: &'a Io,
    timeout: Duration,
    /// These four describe the next attempt.
    is_quick: bool,
    signers: Signers,
    nonce: Epoch,
    avoid: Option<Epoch>,
    has_rebound: bool,
    /// What the call ends in, whatever comes of telling the peers.
    own_failure: Option<Failure>,
}

pub(super) async fn run(request: Arc<Request>, io: Io) {
    io.mailbox().verdict.speaks = true;
    io.mailbox().verdict.lost_servers = request.lost_servers.clone();
    let mut call = Attempts {
        request: &request,
        io: &io,
        timeout: request.startup_timeout,
        is_quick: request.keys.is_one_worlds() && request.failed_epoch.is_none(),
        signers: Signers::default(),
        nonce: request.nonce,
        avoid: request.failed_epoch.or(request.last_epoch),
        has_rebound: false,
        own_failure: None,
    };
    if let Some(reason) = &request.failure {
        call.give_notice(Failure::new(FailureKind::Local, reason.clone()));
    }
    let outcome = match request.is_local {
        true => call.build_locally().await,
        false => call.check_in().await,
    };
    let verdict = &mut io.mailbox().verdict;
    verdict.speaks |= call.own_failure.is_some();
    verdict.outcome = Some(call.own_failure.map_or(outcome, Err));
}

impl Attempts<'_> {
    async fn check_in(&mut self) -> Outcome {
        loop {
            let further = self.open_further_store().await;
            if further.is_none() {
                open::jobs_store(self.request, self.io, self.timeout).await?;
            }
            let prepared = self.prepare().await?;
            let (route, host_problem) = (prepared.route.clone(), prepared.host_problem.clone());
            let attempt = self.next_attempt(prepared, further);
            let loss = self.io.unless_lost(Member::new(&attempt).run()).await.err();

            let AttemptState {
                epoch,
                outcome,
                own_error,
                signers,
                ..
            } = std::mem::take(&mut self.io.mailbox().attempt);
            (self.is_quick, self.signers, self.avoid) = (false, signers, epoch.or(self.avoid));
            if epoch.is_some() {
                self.io.mailbox().verdict.epoch = epoch;
            }
            match (outcome, loss) {
                (Some((Ok(()), _)), _) => return Ok(()),
                (Some((Err(failure), _)), _) => {
                    let mended = self.mend(failure, route).await;
                    mended.map_err(|failure| self.complete(failure, host_problem, own_error))?;
                }
                (None, loss) => {
                    let loss = loss.expect("an attempt that runs to its end has an outcome");
                    self.recover(loss, further, epoch.is_some()).await?;
                }
            }
            self.io.mailbox().verdict.speaks = true;
        }
    }

    /// The further store that a quick check-in is to use, if there is one and it answers soon.
    async fn open_further_store(&mut self) -> Option<usize> {
        let Request { keys, servers, .. } = self.request;
        let index = store_for(keys.call_name(), servers.len()).filter(|_| self.is_quick)?;
        let (now, timing) = (self.io.now(), &self.request.timing);
        let until = now
            + timing
                .connect_store
                .min(self.timeout.saturating_sub(now) / 4);
        self.io.mailbox().deadline = until;
        let further = Some(index);
        if self.io.ask(Action::Use { further, until }).await == Reply::Done {
            return further;
        }
        self.give_up_on(index).await;
        None
    }

    /// For now: the next call that needs this further store tries it afresh.
    async fn give_up_on(&mut self, index: usize) {
        self.io.ask(Action::Close).await;
        // The time that it has cost is no member's fault.
        self.io.restart_clock();
        self.io.mailbox().deadline = self.timeout;
        if !self.io.mailbox().verdict.lost_servers.contains(&index) {
            self.io.mailbox().verdict.lost_servers.push(index);
            let warning = unavailable::moved_from(self.request, index);
            self.io.log(warning).await;
        }
    }

    async fn prepare(&mut self) -> Result<Prepared, Failure> {
        self.io.mailbox().deadline = self.timeout;
        loop {
            let builds = self.io.mailbox().abort.is_none();
            let reason = match self.io.ask(Action::Prepare { builds }).await {
                Reply::Prepared(prepared) => return Ok(*prepared),
                Reply::Failed { reason, .. } => reason,
                _ => "it did not finish by the deadline".into(),
            };
            let failure = unavailable::gloo(self.request, &reason);
            if !builds || self.request.is_local {
                return Err(failure);
            }
            self.give_notice(failure);
        }
    }

    /// From here on the call only tells the peers of this failure, if they can be reached soon.
    fn give_notice(&mut self, failure: Failure) {
        let left = self.timeout.saturating_sub(self.io.now());
        self.timeout = left.min(self.request.timing.notice);
        self.io.restart_clock();
        let mut mailbox = self.io.mailbox();
        mailbox.deadline = self.timeout;
        mailbox.abort.get_or_insert(failure.message.clone());
        self.own_failure = Some(failure);
    }

    fn next_attempt<'a>(&mut self, prepared: Prepared, further: Option<usize>) -> Attempt<'a>
    where
        Self: 'a,
    {
        let (request, nonce) = (self.request, self.nonce);
        if !self.is_quick {
            self.nonce = nonce.wrapping_add(EPOCH_STEP);
        }
        Attempt {
            request,
            io: self.io,
            is_quick: self.is_quick,
            is_on_further_store: further.is_some(),
            signers: std::mem::take(&mut self.signers),
            identity: Identity {
                host: request.host.clone(),
                pid: request.pid,
                address: prepared.address,
                route: prepared.route,
                liveness_port: prepared.liveness_port,
                neighbours: request.neighbours.clone(),
                listed_as: request.host_list.as_ref().map(|list| list.own.clone()),
                is_on_loopback: prepared.is_on_loopback,
            },
            addresses: prepared.addresses,
            serves: prepared.serves,
            store_name: match further {
                Some(index) => request.servers[index].to_string(),
                None => request.store_name.clone(),
            },
            nonce,
            avoid: self.avoid,
            started: request.started + self.io.mailbox().origin,
            timeout: self.timeout,
        }
    }

    /// Succeeds if another attempt is to follow this failure.
    async fn mend(&mut self, failure: Failure, route: Route) -> Outcome {
        let kind = match &failure.kind {
            FailureKind::NotQuick => return Ok(()),
            FailureKind::Rebind(_) if self.has_rebound => FailureKind::Mismatch,
            FailureKind::Rebind(address) => {
                self.has_rebound = true;
                let address = address.clone();
                let has_moved = self.io.ask(Action::Rebind { address }).await == Reply::Found(true);
                if has_moved || route != Route::Loopback {
                    return Ok(());
                }
                FailureKind::PeerFailed
            }
            _ => return Err(failure),
        };
        Err(Failure { kind, ..failure })
    }

    /// Succeeds if another attempt is to follow the loss of a store.
    async fn recover(&mut self, loss: Loss, further: Option<usize>, has_joined: bool) -> Outcome {
        let request = self.request;
        if let Some(index) = further.filter(|_| loss != Loss::Raised) {
            self.give_up_on(index).await;
            return match has_joined {
                true => Err(unavailable::further_store(request, index)),
                false => Ok(()),
            };
        }
        // A server that goes before this rank has joined may have been that of rank 0's last world.
        let reopens = request.store_host == StoreHost::Rank0
            && request.makes_world
            && request.rank != 0
            && matches!(loss, Loss::Failed(_));
        if has_joined || !reopens || self.io.now() >= self.timeout {
            let suspended = self.io.mailbox().time.suspended;
            return Err(unavailable::lost(request, loss, self.timeout, suspended));
        }
        self.io.ask(Action::Close).await;
        Ok(())
    }

    /// Adds what only this member knows to the failure that the members have agreed on.
    fn complete(
        &self,
        mut failure: Failure,
        host_problem: Option<HostProblem>,
        own_error: Option<String>,
    ) -> Failure {
        let (mailbox, rank, mut lines) = (self.io.mailbox(), self.request.rank, Vec::new());
        if let Some(own) = own_error.filter(|own| !failure.message.contains(own)) {
            lines.push(format!("This process, rank {rank}, itself got: {own}"));
        }
        if !mailbox.time.suspended.is_zero() {
            lines.push(format!(
                "This process, rank {rank}, was itself suspended for {:.0} s during the call: it \
                 was stopped, or starved of the CPU.",
                mailbox.time.suspended.as_secs_f64()
            ));
        }
        if let FailureKind::Timeout(_) = failure.kind {
            let lost = &mailbox.verdict.lost_servers;
            lines.extend(unavailable::hints(self.request, host_problem, lost));
        }
        (failure.message).extend(lines.iter().map(|line| format!("\n  {line}")));
        failure
    }

    /// Nobody is waited for, so there is no deadline once the store is open.
    async fn build_locally(&mut self) -> Outcome {
        let Self { request, io, .. } = *self;
        open::jobs_store(request, io, self.timeout).await?;
        self.prepare().await?;
        let shared = request.keys.world().filter(|_| request.members.size() > 1);
        let epoch = shared.unwrap_or(request.nonce);
        while io.mailbox().abort.is_none() {
            let until = io.now() + request.timing.longest_log_gap;
            io.mailbox().deadline = until;
            let connect = Action::Connect {
                epoch,
                addresses: Vec::new(),
                relay: Relay::default(),
                until,
            };
            match io.ask(connect).await {
                Reply::Connecting(_) => {}
                Reply::Connected { .. } => {
                    io.mailbox().verdict.epoch = Some(epoch);
                    return Ok(());
                }
                _ => break,
            }
        }
        Err(Failure::new(FailureKind::Raised, String::new()))
    }
}
