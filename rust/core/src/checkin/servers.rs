//! Further stores. In a large job some ranks each serve one, and later calls are spread over them.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::action::Action;
use super::attempt::Attempt;
use super::keys::Keys;
use super::roster::Roster;
use super::{Epoch, Identity, Port};
use crate::Rank;
use crate::name::digest;

pub const RANKS_PER_STORE: u32 = 256;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Server {
    pub rank: Rank,
    pub host: String,
    pub port: Port,
}

impl fmt::Display for Server {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { rank, host, port } = self;
        write!(f, "{port} (served by rank {rank} on {host})")
    }
}

/// How a large world's addresses reach their readers: each rank writes its own to the further store
/// of its block, and reads its peers' from theirs. Stores go by their index.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Relay {
    /// The further stores that came with *go*, whether or not addresses pass through them.
    pub servers: Vec<Server>,
    pub writes: Vec<(usize, String, Vec<u8>)>,
    pub reads: Vec<(usize, Vec<String>)>,
}

/// Whether `rank` serves a further store. With `ranks_per_store` at 0 none does.
pub fn serves(rank: Rank, world_size: u32, ranks_per_store: u32) -> bool {
    (1..world_size).contains(&ranks_per_store) && (rank + 1) % ranks_per_store == 0
}

/// Which of `count` further stores holds the keys of a call or of a communicator.
pub fn store_for(name: &str, count: usize) -> Option<usize> {
    digest(name).checked_rem(count as u64).map(|i| i as usize)
}

pub(super) fn relay(attempt: &Attempt, epoch: Epoch, stores: usize) -> Relay {
    let request = attempt.request;
    let store = |rank: Rank| rank as usize * stores / request.members.size() as usize;
    let mut reads: BTreeMap<usize, Vec<String>> = BTreeMap::new();
    for &(set, peer) in &request.wanted {
        let keys = reads.entry(store(peer)).or_default();
        keys.push(Keys::addresses(epoch, set, peer));
    }
    let writes = attempt.addresses.iter().map(|(set, value)| {
        let key = Keys::addresses(epoch, *set, request.rank);
        (store(request.rank), key, value.clone())
    });
    Relay {
        servers: Vec::new(),
        writes: writes.collect(),
        reads: reads.into_iter().collect(),
    }
}

/// The servers on the roster that the leader can reach. Where it can reach none on another host
/// a firewall is likely, so those on its own host do not count either.
pub(super) async fn reachable_servers(attempt: &Attempt<'_>, roster: &Roster) -> Vec<Server> {
    let is_remote = |identity: &Identity| identity.host != attempt.identity.host;
    let spans_hosts = roster.identities().any(|(_, identity)| is_remote(identity));
    let offers = roster.records.iter().filter_map(|record| {
        let port = record.serves.clone()?;
        let server = Server {
            rank: record.rank,
            host: record.identity.host.clone(),
            port,
        };
        (!spans_hosts || !server.port.is_loopback()).then_some(server)
    });
    let mut servers = Vec::from_iter(offers);
    if servers.is_empty() || attempt.request.refuses_servers {
        return Vec::new();
    }
    let ports = servers.iter().map(|server| server.port.clone()).collect();
    let answers = attempt.ask(Action::Probe { ports }).await.probed();
    let mut answers = answers.into_iter();
    servers.retain(|_| answers.next().flatten() == Some(true));
    if spans_hosts && servers.iter().all(|s| s.host == attempt.identity.host) {
        servers.clear();
    }
    servers
}
