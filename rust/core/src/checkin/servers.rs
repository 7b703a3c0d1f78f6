//! Further stores. In a large job some ranks each serve one, and later calls are spread over them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::keys::Keys;
use super::member::Member;
use super::request::Request;
use super::roll::Roll;
use super::{Beacon, Epoch, Identity};
use crate::Rank;
use crate::name::digest;

pub const RANKS_PER_STORE: u32 = 256;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Server {
    pub rank: Rank,
    pub host: String,
    pub port: Beacon,
}

/// How a large world's addresses reach their readers: each rank writes its own to the further store
/// of its block, and reads its peers' from theirs. Stores go by their index.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Relay {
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

impl Member {
    pub(super) fn relay(&self, epoch: Epoch, stores: usize) -> Relay {
        let config = &self.config;
        let store = |rank: Rank| rank as usize * stores / config.members.size() as usize;
        let mut reads: BTreeMap<usize, Vec<String>> = BTreeMap::new();
        for &(shelf, peer) in &config.wanted {
            let keys = reads.entry(store(peer)).or_default();
            keys.push(Keys::addresses(epoch, shelf, peer));
        }
        let writes = config.addresses.iter().map(|(shelf, value)| {
            let key = Keys::addresses(epoch, *shelf, config.rank);
            (store(config.rank), key, value.clone())
        });
        Relay {
            writes: writes.collect(),
            reads: reads.into_iter().collect(),
        }
    }

    /// The servers on the roll that the leader can reach. Where it can reach none on another host
    /// a firewall is likely, so those on its own host do not count either.
    pub(super) async fn reachable_servers(&self, roll: &Roll) -> Vec<Server> {
        let is_remote = |identity: &Identity| identity.host != self.config.identity.host;
        let spans_hosts = roll.identities().any(|(_, identity)| is_remote(identity));
        let offers = roll.records.iter().filter_map(|record| {
            let port = record.serves.clone()?;
            let server = Server {
                rank: record.rank,
                host: record.identity.host.clone(),
                port,
            };
            (!spans_hosts || !server.port.is_loopback()).then_some(server)
        });
        let mut servers = Vec::from_iter(offers);
        if servers.is_empty() {
            return servers;
        }
        let beacons = servers.iter().map(|server| server.port.clone()).collect();
        let answers = self.ask(Request::Probe { beacons }).await.probed();
        let mut answers = answers.into_iter();
        servers.retain(|_| answers.next().flatten() == Some(true));
        if spans_hosts && servers.iter().all(|s| s.host == self.config.identity.host) {
            servers.clear();
        }
        servers
    }
}
