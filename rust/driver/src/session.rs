//! A world's connections to its stores, which outlast each call.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rankgroups_core::checkin::{Epoch, HostProblem, Port, Server, StoreHost};

use crate::{Endpoint, Location, Query, Store, lock};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StoreKind {
    /// A blocked call holds its connection's lock, so others need another connection.
    Tcp,
    /// A file, or memory. A blocked call holds up no other.
    Local,
    /// The program's own class. It may pass every call to one `TCPStore`, so none may block.
    /// It may not be made for threads, so no two calls may overlap.
    Custom,
}

pub(crate) struct Connection {
    pub store: Arc<dyn Store>,
    pub kind: StoreKind,
    /// Held for each request to a custom store.
    pub in_use: Arc<Mutex<()>>,
    is_claimed: AtomicBool,
}

impl Connection {
    pub fn new(store: Arc<dyn Store>, kind: StoreKind) -> Arc<Self> {
        let is_claimed = AtomicBool::new(false);
        Arc::new(Self {
            store,
            kind,
            in_use: Arc::default(),
            is_claimed,
        })
    }

    /// Takes it for one call, whose reads may then block for so long. It fails if another call, or
    /// a thread that a failed one left behind, may be blocked in it.
    pub fn claim(self: &Arc<Self>, timeout: Duration) -> Option<Claim> {
        if self.is_claimed.swap(true, Ordering::Acquire) {
            return None;
        }
        let usual = self.store.ask(Query::Timeout).ok();
        let usual = usual.map(|answer| Duration::from_millis(answer.number as u64));
        let shorter = usual.filter(|&usual| usual < timeout);
        if shorter.is_some() {
            drop(self.store.ask(Query::SetTimeout(timeout)));
        }
        Some(Claim(self.clone(), shorter))
    }
}

/// With the timeout to give the store back.
pub struct Claim(Arc<Connection>, Option<Duration>);

impl Drop for Claim {
    fn drop(&mut self) {
        if let Some(usual) = self.1 {
            drop(self.0.store.ask(Query::SetTimeout(usual)));
        }
        self.0.is_claimed.store(false, Ordering::Release);
    }
}

#[derive(Default)]
pub(crate) struct Stores {
    pub jobs: Option<Arc<Connection>>,
    pub host_problem: Option<HostProblem>,
    /// All ranks have the same list, from the call that made the world.
    pub servers: Arc<[Server]>,
    /// By their index in that list.
    pub further: HashMap<usize, Arc<Connection>>,
    pub lost_servers: Vec<usize>,
    /// The further store that this process serves.
    pub served: Option<(Arc<dyn Store>, Port)>,
    /// The keys that the world's latest epoch has put on further stores, with their indices.
    pub relayed: Vec<(usize, String)>,
}

pub struct Session {
    pub(crate) world_size: u32,
    /// The job's store, for messages.
    pub(crate) store_name: String,
    /// Where to open it, unless it was given.
    pub(crate) endpoint: Option<Endpoint>,
    /// What a store that is opened here gets: a prefix for every key, and a timeout.
    pub(crate) prefix: Option<String>,
    pub(crate) timeout: Duration,
    pub location: Mutex<Location>,
    /// That of the call that has last made the world, if rankgroups has made it.
    pub epoch: Mutex<Option<Epoch>>,
    /// A store may need Python's lock to go, so none is dropped while this one is held.
    pub(crate) stores: Mutex<Stores>,
}

impl Session {
    pub fn new(
        world_size: u32,
        store_name: String,
        endpoint: Option<Endpoint>,
        prefix: Option<String>,
        timeout: Duration,
        location: Location,
    ) -> Self {
        Self {
            world_size,
            store_name,
            endpoint,
            prefix,
            timeout,
            location: location.into(),
            epoch: Mutex::default(),
            stores: Mutex::default(),
        }
    }

    /// The job's store, if it is open.
    pub fn store(&self) -> Option<(Arc<dyn Store>, StoreKind)> {
        let jobs = lock(&self.stores).jobs.clone()?;
        Some((jobs.store.clone(), jobs.kind))
    }

    pub fn set_store(&self, store: Arc<dyn Store>, kind: StoreKind) {
        let earlier = lock(&self.stores)
            .jobs
            .replace(Connection::new(store, kind));
        drop(earlier);
    }

    pub fn servers(&self) -> Arc<[Server]> {
        lock(&self.stores).servers.clone()
    }

    /// Until a call that makes the world brings new ones.
    pub fn forget_further_stores(&self) {
        let mut stores = lock(&self.stores);
        (stores.servers, stores.lost_servers) = Default::default();
        let connections = std::mem::take(&mut stores.further);
        drop(stores);
        drop(connections);
    }

    /// The next call opens the job's store afresh. Only for one that can be opened here.
    pub fn forget_jobs_store(&self) {
        let connection = lock(&self.stores).jobs.take();
        drop(connection);
    }

    pub fn close(&self) {
        let stores = std::mem::take(&mut *lock(&self.stores));
        drop(stores);
    }

    pub(crate) fn store_host(&self) -> StoreHost {
        match &self.endpoint {
            Some(Endpoint::Tcp(endpoint)) if endpoint.agent => StoreHost::Agent,
            Some(Endpoint::Tcp(_)) => StoreHost::Rank0,
            _ => StoreHost::Unknown,
        }
    }
}
