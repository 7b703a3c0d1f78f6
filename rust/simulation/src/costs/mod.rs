//! What a start-up costs each rank, for us and for stock torch, without starting any.

mod hang;
mod ids;
mod job;
mod script;

use std::collections::BTreeSet;
use std::time::Duration;

use crate::{Simulation, Traffic};
use job::Communicator;
use rankgroups_core::Rank;
use rankgroups_core::checkin::{Port, Relay, store_for};
use rankgroups_core::exchange::{AddressSet, Exchange, PREFETCH_LIMIT, neighbours};
use script::{KEY_BYTES, address_bytes};

pub use hang::members_only_hang;
pub use ids::{Nccl, Op, RANKS_PER_ID};
pub use job::Job;
pub use script::{Script, ScriptedCall, Setup};

pub const MAX_SIMULATED: u32 = 131_072;

const STOCK_WORKERS_PER_GLOO_GROUP: u64 = 2;
const HANDSHAKE: Traffic = Traffic {
    requests: 2,
    round_trips: 1,
    bytes: 16,
};

/// Sockets and threads are gloo's, once every group has been through a barrier.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Costs {
    pub store_requests: u64,
    pub store_round_trips: u64,
    /// Those that do not go to a further store.
    pub job_store_round_trips: u64,
    pub store_bytes: u64,
    pub sockets: u64,
    pub threads: u64,
    pub nccl_inits: u64,
    pub nccl_splits: u64,
}

impl Costs {
    pub fn fields(&self) -> [(&'static str, u64); 8] {
        [
            ("store_requests", self.store_requests),
            ("store_round_trips", self.store_round_trips),
            ("job_store_round_trips", self.job_store_round_trips),
            ("store_bytes", self.store_bytes),
            ("sockets", self.sockets),
            ("threads", self.threads),
            ("nccl_inits", self.nccl_inits),
            ("nccl_splits", self.nccl_splits),
        ]
    }

    fn add(&mut self, traffic: Traffic, further_store: Option<usize>) {
        self.store_requests += traffic.requests;
        self.store_round_trips += traffic.round_trips;
        self.store_bytes += traffic.bytes;
        if further_store.is_none() {
            self.job_store_round_trips += traffic.round_trips;
        }
    }
}

impl Script {
    /// Every rank's costs. Ours come from running the real check-in; torch's are a model.
    pub fn simulate(&self) -> Vec<Costs> {
        let ranks = 0..self.job.size();
        if !self.is_ours() {
            let splits = self.splits();
            return Vec::from_iter(ranks.map(|rank| self.stock(rank, splits)));
        }
        let servers = self.servers();
        let mut all = Vec::from_iter(ranks.map(|rank| self.resources(rank)));
        for first in &self.job.communicators {
            if self.builds(first) && self.starts_a_call(first) {
                self.check_in(first, &servers, &mut all);
            }
        }
        all
    }

    /// One rank's sockets, threads and NCCL inits under the native engine.
    pub fn resources(&self, rank: Rank) -> Costs {
        let groups = self.held_by(rank).filter(|c| c.gloo);
        let groups = Vec::from_iter(groups.map(|c| c.members.clone()));
        let exchange = Exchange::new(rank, &groups, self.mode, PREFETCH_LIMIT);
        // The shared device's listener and I/O thread.
        let shared = u64::from(!groups.is_empty());
        let mut costs = Costs {
            sockets: shared,
            threads: shared,
            nccl_inits: self.inits(rank),
            ..Costs::default()
        };
        for (members, &set) in groups.iter().zip(&exchange.sets) {
            // One worker, and an I/O thread of its own if it connects on demand.
            let on_demand = set == AddressSet::Later;
            costs.threads += 1 + u64::from(on_demand);
            costs.sockets += match on_demand {
                true => 1 + BTreeSet::from_iter(neighbours(members, rank)).len() as u64,
                false => u64::from(members.size()) - 1,
            };
        }
        costs
    }

    fn is_a_later_call(&self, communicator: &Communicator) -> bool {
        communicator.number > 0 && self.starts_a_call(communicator)
    }

    fn inits(&self, rank: Rank) -> u64 {
        self.held_by(rank).filter(|c| self.initialises(c)).count() as u64
    }

    /// Every rank takes part in each.
    fn splits(&self) -> u64 {
        let on_device = self.job.communicators.iter().filter(|c| c.nccl);
        match (self.setup, on_device.count() as u64) {
            (Setup::Stock, count @ 1..) => count - 1,
            (Setup::DeviceMesh, 1..) => self.job.axes,
            _ => 0,
        }
    }

    /// Runs one call on all its members, who arrive within a few milliseconds.
    fn check_in(&self, first: &Communicator, servers: &[Rank], all: &mut [Costs]) {
        let mut simulation = Simulation::new(|| Duration::from_micros(100));
        let mut store = None;
        for (index, rank) in first.members.iter().enumerate() {
            let mut call = self.call(first, rank);
            store = call.name.and_then(|name| store_for(&name, servers.len()));
            for (name, ops) in call.inits {
                let store = store_for(&name, servers.len());
                for op in ops {
                    all[rank as usize].add(op.traffic(), store);
                }
            }
            if first.number == 0 && servers.binary_search(&rank).is_ok() {
                // The simulation takes a port for the number of a process.
                let (address, port) = (call.prepared.address.clone(), 1);
                call.prepared.serves = Some(Port { address, port });
            }
            // The leader comes in the middle, so that half of the others have to wait for it.
            let delay = Duration::from_millis([1, 0, 2][index.min(1) + index % 2]);
            simulation.spawn_prepared(call.request, call.prepared, delay, None);
        }
        while let Some(trace) = simulation.next_exit() {
            assert_eq!(trace.outcome, Some(Ok(())), "a healthy check-in commits");
            let rank = first.members.at(trace.process as u32);
            let costs = &mut all[rank as usize];
            costs.add(trace.traffic, store);
            if first.number == 0 {
                self.connect(rank, &trace.relay, servers.len(), costs);
            }
        }
    }

    /// Counts a rank's connections to all the stores that it uses, and its relayed addresses, whose
    /// length it takes to be that of its own.
    fn connect(&self, rank: Rank, relay: &Relay, servers: usize, costs: &mut Costs) {
        let users = self.held_by(rank);
        let users = users.filter(|c| self.initialises(c) || self.is_a_later_call(c));
        let mut stores = BTreeSet::from_iter(users.map(|c| store_for(&c.name, servers)));
        let mut longest = 0;
        let mut add = |store: usize, round_trips: u64, bytes: usize| {
            stores.insert(Some(store));
            let traffic = Traffic {
                requests: round_trips.max(1),
                round_trips,
                bytes: bytes as u64,
            };
            costs.add(traffic, Some(store));
        };
        for (store, key, value) in &relay.writes {
            longest = longest.max(value.len());
            add(*store, 0, key.len() + value.len());
        }
        for (store, keys) in &relay.reads {
            add(
                *store,
                2,
                keys.iter().map(|key| 2 * key.len() + longest).sum(),
            );
        }
        stores.insert(None);
        for store in stores {
            costs.add(HANDSHAKE, store);
        }
    }

    fn stock(&self, rank: Rank, nccl_splits: u64) -> Costs {
        let mut costs = Costs {
            nccl_inits: self.inits(rank),
            nccl_splits,
            ..Costs::default()
        };
        costs.add(HANDSHAKE, None);
        for op in self.replay(rank) {
            costs.add(op.traffic(), None);
        }
        for Communicator { members, .. } in self.held_by(rank).filter(|c| c.gloo) {
            let (size, bytes) = (u64::from(members.size()), address_bytes(members));
            // One write; then for each member a wait, and a read that waits again.
            let traffic = Traffic {
                requests: 1 + 3 * size,
                round_trips: 3 * size,
                bytes: (1 + 3 * size) * KEY_BYTES + (1 + size) * bytes,
            };
            costs.add(traffic, None);
            costs.sockets += size;
            costs.threads += STOCK_WORKERS_PER_GLOO_GROUP + 1;
        }
        costs
    }
}
