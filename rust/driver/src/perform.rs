//! What each action comes to, on torch's stores and on the engine. Any of it may block for ever.

use std::net::TcpListener;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use rankgroups_core::checkin::{
    self, Action, Epoch, Loss, Port, Prepared, Refusal, Relay, Reply, Request, Server, store_for,
};
use rankgroups_core::exchange::AddressSet;

use crate::dial::{Dialler, NotOpened};
use crate::session::{Claim, Connection};
use crate::{
    Answer, Endpoint, Fault, Progress, Query, Rendezvous, Session, Setup, Store, StoreKind, lock,
    net, summary, sys,
};

/// A store has no read of a key that may be absent, so this marker is swapped for itself.
const ABSENT: &[u8] = b"absent";
/// For waits that a deadline of ours ends, however long this process is paused in them.
const ENDLESS: Duration = Duration::from_secs(20 * 86_400);

/// A connection as one call holds it. A worker that is blocked in it keeps its claim alive.
#[derive(Clone)]
pub struct OpenStore {
    pub store: Arc<dyn Store>,
    kind: StoreKind,
    in_use: Arc<Mutex<()>>,
    /// The index of the further store that it leads to.
    pub further: Option<usize>,
    pub claim: Option<Arc<Claim>>,
}

impl OpenStore {
    fn ask(&self, query: Query) -> Result<Answer, Fault> {
        let _alone = (self.kind == StoreKind::Custom).then(|| lock(&self.in_use));
        self.store.ask(query)
    }
}

/// An action's reply, or something that the call is to hold on to.
pub enum Performed {
    Reply(Reply),
    /// The first connection to the store that the call now uses.
    Turned(OpenStore),
    Reconnected(OpenStore),
    Prepared(Prepared, Option<TcpListener>),
    Fetched(Vec<Vec<u8>>),
    /// With the reply that stands for it.
    Fault(Fault, Reply),
}

pub struct Performer {
    request: Arc<Request>,
    session: Arc<Session>,
    setup: Setup,
    dialler: Dialler,
    pub progress: Arc<Progress>,
    /// The further store that the call last turned to, whether or not that opened.
    turned_to: Mutex<Option<usize>>,
    pub has_ended: AtomicBool,
}

impl Performer {
    pub fn new(request: Arc<Request>, session: Arc<Session>, setup: Setup) -> Self {
        Self {
            dialler: Dialler::new(request.clone(), setup.opener.clone()),
            request,
            session,
            setup,
            progress: Arc::default(),
            turned_to: Mutex::default(),
            has_ended: AtomicBool::new(false),
        }
    }

    /// An action that needs no connection.
    pub fn perform(&self, action: Action, now: Duration) -> Performed {
        Performed::Reply(match action {
            Action::Use { further, until } => {
                return self.turn_to(further, until.saturating_sub(now));
            }
            Action::Prepare { builds } => return self.prepare(builds),
            Action::Close => self.close(),
            Action::Rebind { address } => {
                Reply::Found(lock(&self.session.location).rebind(address))
            }
            Action::Probe { ports } => {
                Reply::Probed(net::listening(&ports, self.request.timing.probe))
            }
            Action::Log { message } => self.log(message),
            other => unreachable!("{other:?} needs a connection"),
        })
    }

    /// `fetched` are the addresses that an earlier action has read.
    pub fn ask(&self, open: &OpenStore, action: Action, fetched: Vec<Vec<u8>>) -> Performed {
        match action {
            Action::Connect {
                epoch,
                mut addresses,
                relay,
                ..
            } => {
                addresses.extend(fetched);
                self.connect(open, epoch, addresses, relay)
            }
            _ => self.ask_store(open, action).unwrap_or_else(lost),
        }
    }

    pub fn reconnect(&self, open: &OpenStore) -> Performed {
        let store = match open.kind {
            StoreKind::Tcp => open.store.reconnect(),
            _ => Ok(open.store.clone()),
        };
        store.map_or_else(lost, |store| {
            Performed::Reconnected(OpenStore {
                store,
                claim: None,
                in_use: open.in_use.clone(),
                ..*open
            })
        })
    }

    /// On a thread of its own: the program's handlers may block, and peers wait for this rank.
    pub fn log(&self, message: String) -> Reply {
        let (log, (logged, wait)) = (self.setup.log.clone(), mpsc::channel::<()>());
        let _ = sys::spawn(move || {
            log(message);
            drop(logged);
        });
        let _ = wait.recv_timeout(self.request.timing.log_handler);
        Reply::Done
    }

    pub fn store_name(&self) -> String {
        self.name_of(*lock(&self.turned_to))
    }

    fn name_of(&self, further: Option<usize>) -> String {
        let server = further.map(|index| self.request.servers[index].to_string());
        server.unwrap_or_else(|| self.request.store_name.clone())
    }

    fn turn_to(&self, further: Option<usize>, left: Duration) -> Performed {
        *lock(&self.turned_to) = further;
        let opened = match further {
            Some(index) => self.reach_further(index, left),
            None => self.jobs_store(left),
        };
        let connection = match opened {
            Ok(connection) => connection,
            Err(NotOpened::Refused(refusal)) => return Performed::Reply(Reply::Refused(refusal)),
            Err(NotOpened::Raised(fault)) => {
                return Performed::Fault(fault, Reply::Lost(Loss::Raised));
            }
        };
        // The store's own timeout must not end a wait before the call's deadline does.
        let Request {
            startup_timeout,
            init_timeout,
            timing,
            ..
        } = &*self.request;
        let timeout = *startup_timeout + init_timeout.unwrap_or_default() + timing.store_margin;
        Performed::Turned(OpenStore {
            store: connection.store.clone(),
            kind: connection.kind,
            in_use: connection.in_use.clone(),
            further,
            claim: connection.claim(timeout).map(Arc::new),
        })
    }

    fn jobs_store(&self, left: Duration) -> Result<Arc<Connection>, NotOpened> {
        let session = &*self.session;
        if let Some(open) = lock(&session.stores).jobs.clone() {
            return Ok(open);
        }
        let endpoint = session
            .endpoint
            .as_ref()
            .expect("a store that was given stays open");
        let opened = (self.dialler).open(
            endpoint,
            session.world_size,
            session.prefix.as_deref(),
            left,
        )?;
        let set_timeout = Query::SetTimeout(session.timeout);
        opened.store.ask(set_timeout).map_err(NotOpened::Raised)?;
        if let Some(address) = opened.address {
            lock(&session.location).reached_at(address);
        }
        let kind = match endpoint {
            Endpoint::Tcp(_) => StoreKind::Tcp,
            Endpoint::File(_) => StoreKind::Local,
        };
        let connection = Connection::new(opened.store, kind);
        let mut stores = lock(&session.stores);
        (stores.jobs, stores.host_problem) = (Some(connection.clone()), opened.host_problem);
        Ok(connection)
    }

    fn reach_further(&self, index: usize, left: Duration) -> Result<Arc<Connection>, NotOpened> {
        let server = &self.request.servers[index];
        if !lock(&self.session.stores).further.contains_key(&index) {
            // torch would try a closed port again and again.
            let limit = left + self.request.timing.tick;
            let probed = net::probe(&server.port.address, server.port.port, limit);
            probed.map_err(|error| Refusal::Unreachable(net::describe(&error)))?;
        }
        let connection = self.further_store(index, server);
        Ok(connection.map_err(|fault| Refusal::Unreachable(fault.first_line()))?)
    }

    fn further_store(&self, index: usize, server: &Server) -> Result<Arc<Connection>, Fault> {
        if let Some(open) = lock(&self.session.stores).further.get(&index) {
            return Ok(open.clone());
        }
        let store = self.dialler.connect_further(&server.port)?;
        store.ask(Query::SetTimeout(ENDLESS))?;
        let connection = Connection::new(store, StoreKind::Tcp);
        let mut stores = lock(&self.session.stores);
        Ok(stores.further.entry(index).or_insert(connection).clone())
    }

    fn close(&self) -> Reply {
        let closed = match (*lock(&self.turned_to), &mut *lock(&self.session.stores)) {
            (Some(index), stores) => stores.further.remove(&index),
            (None, stores) => stores.jobs.take(),
        };
        drop(closed);
        Reply::Done
    }

    fn prepare(&self, builds: bool) -> Performed {
        let Setup {
            engine,
            interface,
            ranks_per_store,
            ..
        } = &self.setup;
        let engine = engine.as_ref().filter(|_| builds);
        let mut location = lock(&self.session.location);
        let address = match self.setup.chooses_address && builds {
            true => location.gloo_address(),
            false => String::new(),
        };
        let route = location.route(&address);
        let own =
            (!self.request.is_local).then(|| location.listening_address(interface.as_deref()));
        let own = own.filter(|own| !own.is_empty());
        drop(location);

        let addresses = match engine.map(|engine| engine.prepare(&address)).transpose() {
            Ok(addresses) => addresses.unwrap_or_default(),
            Err(fault) => {
                let reason = fault.message.clone();
                return Performed::Fault(fault, Reply::Failed { step: 0, reason });
            }
        };
        // The torch engine does not say whether it builds on gloo.
        let has_gloo = addresses.iter().any(|set| !set.is_empty())
            || (engine.is_some() && !self.request.steps.iter().any(|step| step.exchanges_ids));
        let is_on_loopback = has_gloo
            && lock(&self.session.location).is_gloo_on_loopback(&address, interface.as_deref());
        let addresses = [AddressSet::Now, AddressSet::Later]
            .into_iter()
            .zip(addresses);
        let world_size = self.session.world_size;
        let is_due = builds && checkin::serves(self.request.rank, world_size, *ranks_per_store);
        let serves = (own.clone().filter(|_| is_due)).and_then(|own| self.serve_further(own));
        let (listener, liveness_port) = own.and_then(net::open_liveness_port).unzip();
        let prepared = Prepared {
            address,
            route,
            is_on_loopback,
            liveness_port,
            addresses: Vec::from_iter(addresses.filter(|(_, value)| !value.is_empty())),
            serves,
            host_problem: lock(&self.session.stores).host_problem.clone(),
        };
        Performed::Prepared(prepared, listener)
    }

    /// A resume keeps the server, which groups that have stayed connected may still need.
    fn serve_further(&self, address: String) -> Option<Port> {
        let running = lock(&self.session.stores).served.clone();
        let running = running.filter(|(_, port)| port.address == address);
        let size = self.session.world_size;
        let served = running.or_else(|| self.dialler.serve_further(address, size))?;
        let earlier = lock(&self.session.stores).served.replace(served.clone());
        drop(earlier);
        Some(served.1)
    }

    fn ask_store(&self, open: &OpenStore, action: Action) -> Result<Performed, Fault> {
        let ask = |query| open.ask(query);
        let done = |query| ask(query).map(|_| Reply::Done);
        let reply = match &action {
            Action::Exists { key } => {
                Reply::Found(ask(Query::Check(std::slice::from_ref(key)))?.number != 0)
            }
            Action::Peek { key } => {
                let held = ask(Query::CompareSet(key, ABSENT, ABSENT))?.values.pop();
                Reply::Value(held.filter(|held| held != ABSENT))
            }
            Action::SetOnce { key, value } => {
                Reply::Value(ask(Query::CompareSet(key, &[], value))?.values.pop())
            }
            Action::Add { key, amount } => Reply::Sum(ask(Query::Add(key, *amount))?.number),
            Action::Set { key, value } => done(Query::Set(key, value))?,
            Action::Append { key, value } => done(Query::Append(key, value))?,
            Action::Delete { key } => done(Query::Delete(key))?,
            Action::Wait { key, .. } if open.kind == StoreKind::Custom => {
                self.poll(open, std::slice::from_ref(key))?;
                Reply::Done
            }
            Action::Wait { key, .. } => done(Query::Wait(std::slice::from_ref(key), ENDLESS))?,
            Action::Fetch { keys, .. } => {
                if open.kind == StoreKind::Custom && !self.poll(open, keys)? {
                    return Ok(Performed::Reply(Reply::Done));
                }
                return Ok(Performed::Fetched(ask(Query::MultiGet(keys))?.values));
            }
            other => unreachable!("{other:?} is not for a store"),
        };
        Ok(Performed::Reply(reply))
    }

    /// Whether the keys came before the call ended.
    fn poll(&self, open: &OpenStore, keys: &[String]) -> Result<bool, Fault> {
        let longest = self.request.timing.longest_store_poll;
        let mut pause = longest / 100;
        while !self.has_ended.load(Ordering::Relaxed) {
            if open.ask(Query::Check(keys))?.number != 0 {
                return Ok(true);
            }
            std::thread::sleep(pause);
            pause = (pause * 6 / 5).min(longest);
        }
        Ok(false)
    }

    fn connect(
        &self,
        open: &OpenStore,
        epoch: Epoch,
        addresses: Vec<Vec<u8>>,
        relay: Relay,
    ) -> Performed {
        self.setup.clock.lap("check-in");
        match self.build(open, epoch, addresses, relay) {
            Ok(spent_keys) => {
                self.setup.clock.lap("connect");
                Performed::Reply(Reply::Connected { spent_keys })
            }
            Err(fault) => {
                let step = self.progress.step.load(Ordering::Relaxed);
                let reason = summary(&fault.class, &fault.message);
                Performed::Fault(fault, Reply::Failed { step, reason })
            }
        }
    }

    fn build(
        &self,
        open: &OpenStore,
        epoch: Epoch,
        mut addresses: Vec<Vec<u8>>,
        relay: Relay,
    ) -> Result<Vec<String>, Fault> {
        let Some(engine) = &self.setup.engine else {
            return Ok(Vec::new());
        };
        // Servers come only with the world's *go*, and only then is each known to be alive.
        let servers = &relay.servers;
        if !servers.is_empty() {
            lock(&self.session.stores).servers = servers[..].into();
        }
        let further = |index: usize| {
            let connection = self.further_store(index, &servers[index]);
            connection.map_err(|fault| self.unreachable(&servers[index], fault))
        };
        if !relay.writes.is_empty() {
            let keys = relay.writes.iter().map(|(i, key, _)| (*i, key.clone()));
            let spent = std::mem::replace(&mut lock(&self.session.stores).relayed, keys.collect());
            for (index, key) in spent.iter().filter(|(index, _)| *index < servers.len()) {
                further(*index)?.store.ask(Query::Delete(key))?;
            }
        }
        for (index, key, value) in &relay.writes {
            further(*index)?.store.ask(Query::Set(key, value))?;
        }
        for (index, keys) in &relay.reads {
            addresses.extend(further(*index)?.store.ask(Query::MultiGet(keys))?.values);
        }
        let ids = self.request.steps.iter().map(|step| {
            match store_for(&step.name, servers.len()).filter(|_| step.exchanges_ids) {
                Some(index) => Ok(further(index)?.store.clone()),
                None => Ok(open.store.clone()),
            }
        });
        let ids = ids.collect::<Result<Vec<_>, Fault>>()?;
        let jobs = open.further.and_then(|_| self.session.store());
        engine.connect(Rendezvous {
            epoch,
            store: &*open.store,
            store_name: &self.name_of(open.further),
            home: jobs.as_ref().map_or(&*open.store, |(store, _)| &**store),
            ids: Vec::from_iter(ids.iter().map(|store| &**store)),
            addresses: &addresses,
            progress: &self.progress,
        })
    }

    fn unreachable(&self, server: &Server, fault: Fault) -> Fault {
        let message = format!(
            "rank {} cannot reach the further store at {server}. If that rank is running, open its \
             host's ports or set RANKGROUPS_RANKS_PER_STORE=0.",
            self.request.rank
        );
        Fault { message, ..fault }
    }
}

fn lost(fault: Fault) -> Performed {
    let loss = match fault.is_foreign {
        true => Loss::Raised,
        false => Loss::Failed(fault.first_line()),
    };
    Performed::Fault(fault, Reply::Lost(loss))
}
