//! Takes one rank through its script.

use std::io;
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use rankgroups_core::Rank;
use rankgroups_core::checkin::{Beacon, Machine, Outcome, Reply, Request, Time, store_for};
use rankgroups_core::costs::{Call, Op, Script};
use tokio::net::TcpStream;
use tokio::task::{JoinHandle, JoinSet, spawn_local};
use tokio::time::{Instant, sleep_until, timeout, timeout_at};

use crate::crowd::Site;
use crate::links::Links;
use crate::wire::{self, Query};

/// A `TCPStore` has no read of a key that may be absent, so this marker is swapped for itself.
const ABSENT: &[u8] = b"absent";
const PROBE_TIME: Duration = Duration::from_secs(3);

pub struct Driver {
    pub site: Rc<Site>,
    pub links: Rc<Links>,
    /// The port of this rank's beacon.
    pub beacon: u16,
    /// When the current call began.
    pub start: Instant,
    /// The ports of the further stores, as they came with the world's *go*.
    pub further: Vec<u16>,
    /// A late wait, which still occupies the first connection.
    pub blocked: Option<JoinHandle<io::Result<()>>>,
}

impl Driver {
    pub async fn run(&mut self, script: &Script, rank: Rank) -> io::Result<Outcome> {
        self.perform(self.site.job_store, &script.replay(rank))
            .await?;
        for mut call in script.calls(rank) {
            let config = &mut call.config;
            config.identity.beacon = Some(on_loopback(self.beacon));
            config.store = format!("127.0.0.1:{}", self.site.job_store);
            config.started =
                SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default() - self.start.elapsed();
            if call.name.is_none() {
                config.serves = self.site.further.get(&rank).copied().map(on_loopback);
            }
            if let Err(failure) = self.call(call).await? {
                return Ok(Err(failure));
            }
            self.start = Instant::now();
        }
        Ok(Ok(()))
    }

    async fn call(&mut self, call: Call) -> io::Result<Outcome> {
        let name = call.name.as_deref();
        let port = name.map_or(self.site.job_store, |name| self.port_for(name));
        let (mut machine, mut reply) = (Machine::new(call.config), None);
        loop {
            let time = Time {
                running: self.start.elapsed(),
                suspended: Duration::ZERO,
            };
            let request = machine.resume(time, reply).map_err(io::Error::other)?;
            let Some(request) = request else { break };
            if name.is_none() && matches!(request, Request::Connect { .. }) {
                self.further = Vec::from_iter(machine.servers().iter().map(|s| s.port.port));
            }
            let lost_at = self.limit(machine.store_is_lost_at());
            match timeout_at(lost_at, self.serve(port, request, &call.inits)).await {
                Ok(served) => reply = Some(served?),
                Err(_) => break,
            }
        }
        let lost = || io::Error::new(io::ErrorKind::TimedOut, "it took the store for lost");
        machine.outcome().ok_or_else(lost)
    }

    async fn serve(
        &mut self,
        port: u16,
        request: Request,
        inits: &[(String, Vec<Op>)],
    ) -> io::Result<Reply> {
        match request {
            Request::Exists { key } => {
                let answer = self.ask(port, Query::check(&[key])).await?;
                return Ok(Reply::Found(answer == [wire::READY]));
            }
            Request::Peek { key } => {
                let query = Query::compare_set(&key, ABSENT, ABSENT);
                let value = self.ask(port, query).await?;
                return Ok(Reply::Value(Some(value).filter(|value| value != ABSENT)));
            }
            Request::SetOnce { key, value } => {
                let query = Query::compare_set(&key, &[], &value);
                return Ok(Reply::Value(Some(self.ask(port, query).await?)));
            }
            Request::Add { key, amount } => {
                let sum = self.ask(port, Query::add(&key, amount)).await?;
                return Ok(Reply::Sum(number(&sum)));
            }
            Request::Wait { key, until } => {
                return self.block(port, vec![Query::wait(&[key])], until).await;
            }
            Request::Fetch { keys, until } => {
                let queries = vec![Query::wait(&keys), Query::multi_get(&keys)];
                return self.block(port, queries, until).await;
            }
            Request::Probe { beacons } => return Ok(Reply::Probed(probe(beacons).await)),
            Request::Set { key, value } => drop(self.ask(port, Query::set(&key, &value)).await?),
            Request::Append { key, value } => {
                self.ask(port, Query::append(&key, &value)).await?;
            }
            Request::Delete { key } => drop(self.ask(port, Query::delete(&key)).await?),
            Request::Connect {
                addresses, relay, ..
            } => {
                drop(addresses);
                for (store, key, value) in relay.writes {
                    self.links
                        .ask(self.further[store], Query::set(&key, &value))
                        .await?;
                }
                for (store, keys) in relay.reads {
                    for query in [Query::wait(&keys), Query::multi_get(&keys)] {
                        self.links.ask(self.further[store], query).await?;
                    }
                }
                for (name, ops) in inits {
                    self.perform(self.port_for(name), ops).await?;
                }
            }
            Request::Sleep { until } => sleep_until(self.start + until).await,
            Request::Log { .. } => {}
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

    fn port_for(&self, name: &str) -> u16 {
        store_for(name, self.further.len()).map_or(self.site.job_store, |i| self.further[i])
    }
}

fn on_loopback(port: u16) -> Beacon {
    let address = "127.0.0.1".into();
    Beacon { address, port }
}

fn number(answer: &[u8]) -> i64 {
    i64::from_ne_bytes(std::array::from_fn(|i| answer[i]))
}

async fn probe(beacons: Vec<Beacon>) -> Vec<Option<bool>> {
    let mut probes = JoinSet::new();
    for (index, Beacon { address, port }) in beacons.into_iter().enumerate() {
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
