//! One try at opening a store, as its server or as a client.

use std::io::{self, ErrorKind};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rankgroups_core::checkin::{Failure, FailureKind, HostProblem, Port, Refusal, Request};

use crate::{Fault, Opener, Opening, Store, lock, net, sys};

/// Descriptors that a further store leaves to its own program, beyond one for every rank.
const SPARE_DESCRIPTORS: u64 = 1024;

#[derive(Debug, Clone)]
pub struct TcpEndpoint {
    pub host: String,
    pub port: u16,
    /// Whether torchrun's agent serves there, so that every rank is a client.
    pub agent: bool,
    /// Whether the agent serves on that port, though perhaps of another host.
    pub has_agents_port: bool,
    pub use_libuv: bool,
    /// Whether to behave as torch's rendezvous does: rank 0 listens everywhere, and clients are
    /// counted, in case rank 0 is torch's and waits for them.
    pub like_torch: bool,
}

#[derive(Debug, Clone)]
pub enum Endpoint {
    Tcp(TcpEndpoint),
    File(PathBuf),
}

pub struct Opened {
    pub store: Arc<dyn Store>,
    /// The numeric address at which it was reached.
    pub address: Option<String>,
    pub host_problem: Option<HostProblem>,
}

pub enum NotOpened {
    Refused(Refusal),
    Raised(Fault),
}

impl From<Refusal> for NotOpened {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

type LookUp = Result<Vec<String>, Refusal>;

pub struct Dialler {
    request: Arc<Request>,
    opener: Arc<dyn Opener>,
    /// The latest look-up of the store's host, and when to make the next.
    looked_up: Mutex<Option<(LookUp, Instant)>>,
}

impl Dialler {
    pub fn new(request: Arc<Request>, opener: Arc<dyn Opener>) -> Self {
        Self {
            request,
            opener,
            looked_up: Mutex::default(),
        }
    }

    pub fn open(
        &self,
        endpoint: &Endpoint,
        world_size: u32,
        prefix: Option<&str>,
        left: Duration,
    ) -> Result<Opened, NotOpened> {
        let endpoint = match endpoint {
            Endpoint::Tcp(endpoint) => endpoint,
            Endpoint::File(path) => return self.open_file(path, world_size, prefix),
        };
        if self.request.rank == 0 && !endpoint.agent {
            if let Some(served) = self.serve(endpoint, prefix, left)? {
                return Ok(served);
            }
        }
        self.connect(endpoint, prefix, left)
    }

    fn open_file(
        &self,
        path: &Path,
        world_size: u32,
        prefix: Option<&str>,
    ) -> Result<Opened, NotOpened> {
        if !Path::new(".").join(path).parent().is_some_and(Path::is_dir) {
            return Err(Refusal::NoFolder.into());
        }
        let store = self.opener.open(Opening::File { path, world_size }, prefix);
        Ok(Opened {
            store: store.map_err(NotOpened::Raised)?,
            address: None,
            host_problem: None,
        })
    }

    /// `None` if torchrun's agent turns out to serve there, under another name.
    fn serve(
        &self,
        endpoint: &TcpEndpoint,
        prefix: Option<&str>,
        left: Duration,
    ) -> Result<Option<Opened>, NotOpened> {
        let TcpEndpoint {
            host,
            port,
            use_libuv,
            ..
        } = endpoint;
        // A name may not have been published yet, and any address may only forward to this host.
        let first = net::resolve(host).ok().map(|mut all| all.swap_remove(0));
        let is_elsewhere = first.as_deref().is_some_and(|at| !net::is_local(at));
        let own = first.filter(|address| net::is_local(address));
        let is_spelt_out = !endpoint.like_torch && (net::is_numeric(host) || host == "localhost");
        let narrow = own.clone().filter(|_| is_spelt_out);
        if narrow.as_deref() != Some("127.0.0.1") {
            self.end_reverse_look_ups();
        }
        let address = own.unwrap_or_else(|| "127.0.0.1".into());
        let open = |listener: Option<TcpListener>| {
            let opening = Opening::Tcp {
                address: &address,
                port: listener.as_ref().map_or(*port, port_of),
                serves: true,
                listener: listener.map(Into::into),
                is_counted: false,
                use_libuv: *use_libuv,
                timeout: left + self.request.timing.past_deadline,
            };
            self.opener.open(opening, prefix)
        };
        let store = match net::listen(narrow.as_deref(), *port) {
            Ok(listener) => open(Some(listener)).map_err(NotOpened::Raised)?,
            Err(error) if error.kind() != ErrorKind::AddrInUse => {
                return Err(self.cannot_serve(&error));
            }
            Err(_) if endpoint.has_agents_port => return Ok(None),
            // The server of an earlier world lives as long as any handle on it, and is shared.
            Err(error) => open(None).map_err(|_| self.cannot_serve(&error))?,
        };
        let host_problem = match narrow.is_some_and(|own| net::is_loopback(&own)) {
            true => Some(HostProblem::Loopback(host.clone())),
            false => is_elsewhere.then(|| HostProblem::Elsewhere(host.clone())),
        };
        Ok(Some(Opened {
            store,
            address: Some(address),
            host_problem,
        }))
    }

    fn cannot_serve(&self, error: &io::Error) -> NotOpened {
        let (store, cause) = (&self.request.store_name, net::describe(error));
        let message = format!(
            "rank 0 cannot serve the store at {store}: {cause}.\n  Give it a free port that it is \
             allowed to listen on."
        );
        Refusal::Final(Failure::new(FailureKind::CannotServe, message)).into()
    }

    /// Probes first: torch sleeps for about a second after each refused connection.
    fn connect(
        &self,
        endpoint: &TcpEndpoint,
        prefix: Option<&str>,
        left: Duration,
    ) -> Result<Opened, NotOpened> {
        let (timing, port) = (&self.request.timing, endpoint.port);
        let addresses = self.addresses_of(&endpoint.host)?;
        let limit = left.max(timing.probe).min(timing.probe_store);
        let address = match &addresses[..] {
            // The agent was there before its workers.
            [only] if endpoint.agent => only,
            _ => net::first_listening(&addresses, |address| net::probe(address, port, limit))
                .map_err(|error| Refusal::Unreachable(net::describe(&error)))?,
        };
        let opening = Opening::Tcp {
            address,
            port,
            serves: false,
            listener: None,
            is_counted: endpoint.like_torch && !endpoint.agent,
            use_libuv: endpoint.use_libuv,
            timeout: left.max(timing.tick).min(timing.connect_store),
        };
        let store = self
            .opener
            .open(opening, prefix)
            .map_err(|fault| self.refusal(fault))?;
        Ok(Opened {
            store,
            address: Some(address.clone()),
            host_problem: None,
        })
    }

    fn addresses_of(&self, host: &str) -> LookUp {
        let known = lock(&self.looked_up).clone();
        if let Some((found, _)) = known.filter(|(_, next)| Instant::now() < *next) {
            return found;
        }
        let found = net::resolve(host).map_err(|error| Refusal::Unresolved(net::describe(&error)));
        let again = self.request.timing.look_up_again / if found.is_ok() { 1 } else { 4 };
        *lock(&self.looked_up) = Some((found.clone(), Instant::now() + again));
        found
    }

    fn refusal(&self, fault: Fault) -> NotOpened {
        if !fault.class.starts_with("Dist") {
            return NotOpened::Raised(fault);
        }
        if !fault.is_tls_refusal() {
            return Refusal::Unreachable(fault.first_line()).into();
        }
        let Request {
            rank, store_name, ..
        } = &*self.request;
        let message = format!(
            "rank {rank} cannot use the store at {store_name}: {}\n  Give it and the store's server \
             the same TORCH_TCPSTORE_TLS_* settings.",
            fault.first_line()
        );
        Refusal::Final(Failure::new(FailureKind::Local, message)).into()
    }

    /// Serves a further store at `address`, if this process can.
    pub fn serve_further(
        &self,
        address: String,
        world_size: u32,
    ) -> Option<(Arc<dyn Store>, Port)> {
        // Every rank may connect to one server, and one whose descriptors run out drops connections.
        let ranks = u64::from(world_size);
        if !sys::allow_descriptors(ranks + SPARE_DESCRIPTORS, 2 * ranks + SPARE_DESCRIPTORS) {
            return None;
        }
        self.end_reverse_look_ups();
        self.serve_at(address)
    }

    pub fn connect_further(&self, port: &Port) -> Result<Arc<dyn Store>, Fault> {
        self.open_own(port, None)
    }

    /// torch's server looks up each client's name until one look-up fails, on a thread whose
    /// resolver we cannot turn off. Connecting to a throwaway store makes one fail first.
    fn end_reverse_look_ups(&self) {
        if self.opener.avoids_look_ups() {
            self.serve_at("127.0.0.1".into());
        }
    }

    fn serve_at(&self, address: String) -> Option<(Arc<dyn Store>, Port)> {
        let listener = net::listen(Some(&address), 0).ok()?;
        let port = Port {
            address,
            port: port_of(&listener),
        };
        Some((self.open_own(&port, Some(listener)).ok()?, port))
    }

    fn open_own(
        &self,
        port: &Port,
        listener: Option<TcpListener>,
    ) -> Result<Arc<dyn Store>, Fault> {
        let opening = Opening::Tcp {
            address: &port.address,
            port: port.port,
            serves: listener.is_some(),
            listener: listener.map(Into::into),
            is_counted: false,
            use_libuv: true,
            timeout: self.request.timing.connect_store,
        };
        self.opener.open(opening, None)
    }
}

fn port_of(listener: &TcpListener) -> u16 {
    listener.local_addr().map_or(0, |address| address.port())
}
