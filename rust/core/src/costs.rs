//! What a start-up costs each rank, for us and for stock torch, without starting any.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use crate::checkin::simulation::Simulation;
use crate::checkin::{Config, Identity, Keys, Terms};
use crate::exchange::{Exchange, Mode, PREFETCH_LIMIT, Shelf, neighbours};
use crate::{Layout, Members, Occurrences, Plan, Rank};

pub const MAX_SIMULATED: u32 = 131_072;

/// What gloo publishes: a host name and a socket address, and a number per peer if it is eager.
const GLOO_ADDRESS_BYTES: u64 = 168;
const GLOO_BYTES_PER_PEER: u64 = 8;
/// A group's name and gloo's own key, as the key of such a value.
const KEY_BYTES: u64 = 48;
const NCCL_ID_BYTES: u64 = 128;
const STOCK_WORKERS_PER_GLOO_GROUP: u64 = 2;

/// Sockets and threads are gloo's, once every group has been through a barrier.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Costs {
    pub store_requests: u64,
    pub store_round_trips: u64,
    pub store_bytes: u64,
    pub sockets: u64,
    pub threads: u64,
    pub nccl_inits: u64,
    pub nccl_splits: u64,
}

impl Costs {
    pub fn fields(&self) -> [(&'static str, u64); 7] {
        [
            ("store_requests", self.store_requests),
            ("store_round_trips", self.store_round_trips),
            ("store_bytes", self.store_bytes),
            ("sockets", self.sockets),
            ("threads", self.threads),
            ("nccl_inits", self.nccl_inits),
            ("nccl_splits", self.nccl_splits),
        ]
    }

    fn add_traffic(&mut self, requests: u64, round_trips: u64, bytes: u64) {
        self.store_requests += requests;
        self.store_round_trips += round_trips;
        self.store_bytes += bytes;
    }

    /// The first member writes NCCL's id; the others wait for it and read it.
    fn add_nccl_init(&mut self, members: &Members, rank: Rank) {
        self.nccl_inits += 1;
        match members.at(0) == rank {
            true => self.add_traffic(1, 0, KEY_BYTES + NCCL_ID_BYTES),
            false => self.add_traffic(2, 2, 2 * KEY_BYTES + NCCL_ID_BYTES),
        }
    }
}

/// Every rank's communicators. A one-rank group is left out: we build it only if it is used.
pub struct Job {
    gloo: Vec<Vec<Members>>,
    nccl: Vec<Vec<Members>>,
    /// How many subgroups have an NCCL backend.
    nccl_tuples: u64,
}

impl Job {
    pub fn new(layout: &Layout, world_size: u32, gpu: bool, mixed: bool) -> Self {
        let world = Members::World(world_size);
        let everywhere = |present: bool| {
            let own = Vec::from_iter(present.then(|| world.clone()));
            vec![own; world_size as usize]
        };
        let (mut gloo, mut nccl) = (everywhere(!gpu || mixed), everywhere(gpu));
        let mut nccl_tuples = 0;
        for group in Plan::for_all(layout, mixed, &Occurrences::default()).groups {
            let members = Members::Listed(group.entry.ranks.into());
            if members.size() == 1 {
                continue;
            }
            let on_device = gpu && !group.entry.host_only;
            let gloo_count = usize::from(!on_device || mixed) + usize::from(group.twin.is_some());
            nccl_tuples += u64::from(on_device);
            for rank in members.iter().map(|rank| rank as usize) {
                gloo[rank].extend(std::iter::repeat_n(members.clone(), gloo_count));
                nccl[rank].extend(on_device.then(|| members.clone()));
            }
        }
        Self {
            gloo,
            nccl,
            nccl_tuples,
        }
    }

    /// One rank's sockets, threads and NCCL inits under the native engine.
    pub fn resources(&self, rank: Rank, mode: Mode) -> Costs {
        self.wire(rank, mode).0
    }

    fn wire(&self, rank: Rank, mode: Mode) -> (Costs, Exchange) {
        let groups = &self.gloo[rank as usize];
        let exchange = Exchange::new(rank, groups, mode, PREFETCH_LIMIT);
        // The shared device's listener and I/O thread.
        let shared = u64::from(!groups.is_empty());
        let mut costs = Costs {
            sockets: shared,
            threads: shared,
            ..Costs::default()
        };
        for (members, &shelf) in groups.iter().zip(&exchange.shelves) {
            // One worker, and an I/O thread of its own if it connects on demand.
            let on_demand = shelf == Shelf::Later;
            costs.threads += 1 + u64::from(on_demand);
            costs.sockets += match on_demand {
                true => 1 + BTreeSet::from_iter(neighbours(members, rank)).len() as u64,
                false => u64::from(members.size()) - 1,
            };
        }
        for members in &self.nccl[rank as usize] {
            costs.add_nccl_init(members, rank);
        }
        (costs, exchange)
    }

    /// Runs the real check-in on every rank, all arriving within a few milliseconds.
    pub fn native(&self, mode: Mode) -> Vec<Costs> {
        let size = self.gloo.len() as u32;
        let terms = Arc::new(Terms::new(&[], &Layout::default()));
        let mut simulation = Simulation::new(|| Duration::from_micros(100));
        let mut all = Vec::new();
        for rank in 0..size {
            let (mut costs, exchange) = self.wire(rank, mode);
            costs.add_traffic(2, 1, 16); // The connection's handshake.
            all.push(costs);
            let addresses = [Shelf::Now, Shelf::Later].into_iter().filter_map(|shelf| {
                let groups = self.gloo[rank as usize].iter().zip(&exchange.shelves);
                let shelved = groups.filter(|&(_, &own)| own == shelf);
                let bytes =
                    shelved.map(|(m, _)| KEY_BYTES + address_bytes(m, shelf == Shelf::Later));
                let bytes = bytes.sum::<u64>() as usize;
                (bytes > 0).then(|| (shelf, vec![0; bytes]))
            });
            let config = Config {
                keys: Keys::new("world"),
                members: Members::World(size),
                rank,
                subject: "init_dist".into(),
                terms: terms.clone(),
                identity: Identity {
                    host: format!("node{}", rank / 8),
                    ..Identity::default()
                },
                timeout: Duration::from_secs(1800),
                recurring: true,
                addresses: addresses.collect(),
                carries: exchange.carries(&Members::World(size)),
                wanted: exchange.wanted,
                ..Config::default()
            };
            // The leader comes in the middle, so that half of the others have to wait for it.
            let delay = Duration::from_millis([1, 0, 2][(rank.min(1) + rank % 2) as usize]);
            simulation.spawn(config, delay, None);
        }
        while let Some(trace) = simulation.next_exit() {
            assert_eq!(trace.outcome, Some(Ok(())), "a healthy check-in commits");
            all[trace.process].add_traffic(
                trace.traffic.requests,
                trace.traffic.round_trips,
                trace.traffic.bytes,
            );
        }
        all
    }

    /// A model of `init_process_group` on a bound device, then `new_group` on every rank.
    pub fn stock(&self) -> Vec<Costs> {
        let of_rank = |(rank, (gloo, nccl)): (Rank, (&Vec<Members>, &Vec<Members>))| {
            let mut costs = Costs::default();
            costs.add_traffic(3, 2, 32); // The handshake, and being counted.
            for members in gloo {
                let (size, bytes) = (u64::from(members.size()), address_bytes(members, false));
                // One write; then for each member a wait, and a read that waits again.
                costs.add_traffic(
                    1 + 3 * size,
                    3 * size,
                    (1 + 3 * size) * KEY_BYTES + (1 + size) * bytes,
                );
                costs.sockets += size;
                costs.threads += STOCK_WORKERS_PER_GLOO_GROUP + 1;
            }
            if let Some(world) = nccl.first() {
                costs.add_nccl_init(world, rank);
                costs.nccl_splits = self.nccl_tuples;
            }
            costs
        };
        (0..)
            .zip(self.gloo.iter().zip(&self.nccl))
            .map(of_rank)
            .collect()
    }
}

fn address_bytes(members: &Members, on_demand: bool) -> u64 {
    let peers = if on_demand { 0 } else { members.size() };
    GLOO_ADDRESS_BYTES + GLOO_BYTES_PER_PEER * u64::from(peers)
}

/// Replays torch's members-only `new_group` over the tuples in ascending order. Its names are
/// salted with how many groups the process has made, so a tuple whose members have made different
/// numbers never forms. Returns the first such tuple, and the ranks that end up waiting for ever.
pub fn members_only_hang(layout: &Layout, world_size: u32) -> Option<(Vec<Rank>, Vec<Rank>)> {
    let mut tuples: Vec<Vec<Rank>> = layout.groups().into_iter().map(|g| g.ranks).collect();
    tuples.sort_unstable();
    // `None` once a rank is stuck.
    let mut made = vec![Some(0u32); world_size as usize];
    let mut first = None;
    for ranks in tuples {
        let salt = made[ranks[0] as usize];
        let agreed = salt.filter(|_| ranks.iter().all(|&rank| made[rank as usize] == salt));
        for &rank in &ranks {
            made[rank as usize] = agreed.map(|salt| salt + 1);
        }
        if agreed.is_none() {
            first.get_or_insert(ranks);
        }
    }
    let stuck = (0..).zip(made).filter(|(_, made)| made.is_none());
    Some((first?, stuck.map(|(rank, _)| rank).collect()))
}
