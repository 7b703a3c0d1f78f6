//! Takes one rank through its script.

use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rankgroups_core::Rank;
use rankgroups_core::checkin::{
    Action, Loss, Machine, Outcome, Port, Reply, Server, Time, store_for,
};
use rankgroups_simulation::costs::{Op, Script, ScriptedCall};
use tokio::net::TcpStream;
use tokio::task::{JoinHandle, JoinSet, spawn_local};
use tokio::time::{Instant, sleep_until, timeout, timeout_at};

use crate::links::Links;
use crate::ranks::Site;
use crate::wire::{self, Query};

/// A `TCPStore` has no read of a key that may be absent, so this marker is swapped for itself.
const ABSENT: &[u8] = b"absent";
const PROBE_TIME: Duration = Duration::from_secs(3);

pub struct Driver {
    pub site: Rc<Site>,
    pub links: Rc<Links>,
    /// The port of this rank's liveness port.
    pub liveness_port: u16,
    /// When the current call began.
    pub start: Instant,
    /// The further stores, as they came with the world's *go*.
    pub servers: Arc<[Server]>,
    /// A late wait, which still occupies the first connection.
    pub blocked: Option<JoinHandle<io::Result<()>>>,
}

impl Driver {
    pub async fn run(&mut self, script: &Script, rank: Rank) -> io::Result<Outcome> {
        self.perform(self.site.job_store, &script.replay(rank))
            .await?;
        for mut call in script.calls(rank) {
            call.prepared.liveness_port = Some(on_loopback(self.liveness_port));
            if call.name.is_none() {
                call.prepared.serves = self.site.further.get(&rank).copied().map(on_loopback);
            }
            let request = &mut call.request;
            request.store_name = format!("127.0.0.1:{}", self.site.job_store);
            request.servers = self.servers.clone();
            request.started =
                SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default() - self.start.elapsed();
            if let Err(failure) = self.call(call).await? {
                return Ok(Err(failure));
            }
            self.start = Instant::now();
        }
        Ok(Ok(()))
    }

    async fn call(&mut self, call: ScriptedCall) -> io::Result<Outcome> {
        let (mut machine, mut reply) = (Machine::new(call.request.into()), None);
        let mut port = self.site.job_store;
        loop {
            let time = Time {
                running: self.start.elapsed(),
                suspended: Duration::ZERO,
            };
            let Some(action) = machine.resume(time, reply).map_err(io::Error::other)? else {
                return Ok(machine.verdict().outcome.expect("it has run to its end"));
            };
            reply = Some(match action {
                Action::Use { further, .. } => {
                    port = self.port_of(further);
                    Reply::Done
                }
                Action::Prepare { .. } => Reply::Prepared(call.prepared.clone().into()),
                _ => {
                    let lost_at = self.limit(machine.store_is_lost_at());
                    let served = timeout_at(lost_at, self.serve(port, action, &call.inits)).await;
                    served.unwrap_or(Ok(Reply::Lost(Loss::Silent)))?
                }
            });
        }
    }

    async fn serve(
        &mut self,
        port: u16,
        action: Action,
        inits: &[(String, Vec<Op>)],
    ) -> io::Result<Reply> {
        match action {
            Action::Exists { key } => {
                let answer = self.ask(port, Query::check(&[key])).await?;
                return Ok(Reply::Found(answer == [wire::READY]));
            }
            Action::Peek { key } => {
                let query = Query::compare_set(&key, ABSENT, ABSENT);
                let value = self.ask(port, query).await?;
                return Ok(Reply::Value(Some(value).filter(|value| value != ABSENT)));
            }
            Action::SetOnce { key, value } => {
                let query = Query::compare_set(&key, &[], &value);
                return Ok(Reply::Value(Some(self.ask(port, query).await?)));
            }
            Action::Add { key, amount } => {
                let sum = self.ask(port, Query::add(&key, amount)).await?;
                return Ok(Reply::Sum(number(&sum)));
            }
            Action::Wait { key, until } => {
                return self.block(port, vec![Query::wait(&[key])], until).await;
            }
            Action::Fetch { keys, until } => {
                let queries = vec![Query::wait(&keys), Query::multi_get(&keys)];
                return self.block(port, queries, until).await;
            }
            Action::Probe { ports } => return Ok(Reply::Probed(probe(ports).await)),
            Action::Set { key, value } => drop(self.ask(port, Query::set(&key, &value)).await?),
            Action::Append { key, value } => {
                self.ask(port, Query::append(&key, &value)).await?;
            }
            Action::Delete { key } => drop(self.ask(port, Query::delete(&key)).await?),
            Action::Connect {
                addresses, relay, ..
            } => {
                drop(addresses);
                if !relay.servers.is_empty() {
                    self.servers = relay.servers.into();
                }
                for (store, key, value) in relay.writes {
                    self.links
                        .ask(self.port_of(Some(store)), Query::set(&key, &value))
                        .await?;
                }
                for (store, keys) in relay.reads {
                    for query in [Query::wait(&keys), Query::multi_get(&keys)] {
                        self.links.ask(self.port_of(Some(store)), query).await?;
                    }
                }
                for (name, ops) in inits {
                    self.perform(self.port_of(store_for(name, self.servers.len())), ops)
                        .await?;
                }
                return Ok(Reply::Connected {
                    spent_keys: Vec::new(),
                });
            }
            Action::Sleep { until } => sleep_until(self.start + until).await,
            Action::Log { .. } => {}
            other => {
                return Err(io::Error::other(format!(
                    "a simulated rank cannot {other:?}"
                )));
            }
        }
        Ok(Reply::Done)
    }

    async fn perform(&self, port: u16, ops: &[Op]) -> io::Result<()> {
        for op in ops {
            let query = match op {
                Op::Set { key, bytes } => Query::set(key, &vec![0; *bytes]),
                Op::Add { key } => Query::add(key, 1),
                Op::Wait { key } => Query::wait(std::slice::from_ref(key)),
                Op::CompareSet { key, .. } => Query::compare_set(key, &[0], &[0]),
                Op::WaitForAll(keys) => Query::wait(&keys.keys()),
                Op::Get { key } => Query::get(key),
                Op::MultiGet(keys) => Query::multi_get(&keys.keys()),
            };
            self.links.ask(port, query).await?;
        }
        Ok(())
    }

    async fn ask(&self, port: u16, query: Query) -> io::Result<Vec<u8>> {
        if self.blocked.as_ref().is_none_or(JoinHandle::is_finished) {
            return self.links.ask(port, query).await;
        }
        // The connection may be shared, so the answer must be read even if this rank gives up.
        let links = self.links.clone();
        spawn_local(async move { links.ask_aside(port, query).await }).await?
    }

    /// Sends the queries, unless they are those of a late wait, and waits for their answers.
    async fn block(
        &mut self,
        port: u16,
        queries: Vec<Query>,
        until: Duration,
    ) -> io::Result<Reply> {
        let (links, limit) = (self.links.clone(), self.limit(until));
        let work = async move {
            for query in queries {
                links.ask(port, query).await?;
            }
            Ok(())
        };
        let mut task = self.blocked.take().unwrap_or_else(|| spawn_local(work));
        let Ok(ended) = timeout_at(limit, &mut task).await else {
            self.blocked = Some(task);
            return Ok(Reply::Late);
        };
        ended?.map(|()| Reply::Done)
    }

    fn limit(&self, until: Duration) -> Instant {
        const YEAR: Duration = Duration::from_secs(365 * 86_400);
        self.start + if self.site.patient { YEAR } else { until }
    }

    fn port_of(&self, further: Option<usize>) -> u16 {
        further.map_or(self.site.job_store, |index| self.servers[index].port.port)
    }
}

fn on_loopback(port: u16) -> Port {
    let address = "127.0.0.1".into();
    Port { address, port }
}

fn number(answer: &[u8]) -> i64 {
    i64::from_ne_bytes(std::array::from_fn(|i| answer[i]))
}

async fn probe(ports: Vec<Port>) -> Vec<Option<bool>> {
    let mut probes = JoinSet::new();
    for (index, Port { address, port }) in ports.into_iter().enumerate() {
        probes.spawn_local(async move {
            let answer = timeout(PROBE_TIME, TcpStream::connect((address, port))).await;
            let listening = match answer {
                Ok(Ok(_)) => Some(true),
                Ok(Err(error)) if error.kind() == io::ErrorKind::ConnectionRefused => Some(false),
                _ => None,
            };
            (index, listening)
        });
    }
    let mut answers = probes.join_all().await;
    answers.sort_unstable();
    Vec::from_iter(answers.into_iter().map(|(_, listening)| listening))
}
