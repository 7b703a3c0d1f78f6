//! What each rank asks of the stores, in each way to start a job.
//!
//! The simulation counts a script, and the benchmark's simulated ranks carry it out.

use std::sync::Arc;
use std::time::Duration;

use super::ids::{Nccl, Op};
use super::job::{Communicator, Job};
use rankgroups_core::checkin::{
    self, Epoch, Keys, Prepared, RANKS_PER_STORE, Request, Route, StoreHost, Terms,
};
use rankgroups_core::digest;
use rankgroups_core::exchange::{AddressSet, Exchange, Mode, PREFETCH_LIMIT};
use rankgroups_core::{Layout, Members, Rank, Timing};

/// What gloo publishes: a host name and a socket address, and a number per peer if it is eager.
const GLOO_ADDRESS_BYTES: u64 = 168;
const GLOO_BYTES_PER_PEER: u64 = 8;
/// The same among our addresses, where runs of zeros are squeezed.
const SQUEEZED_ADDRESS_BYTES: u64 = 22;
const SQUEEZED_BYTES_PER_PEER: u64 = 3;
/// The frame around one set of addresses.
const FRAME_BYTES: usize = 13;
/// A group's name and gloo's own key, as the key of such a value.
pub(super) const KEY_BYTES: u64 = 48;

/// Every script has fresh stores, so any number serves.
const WORLD_EPOCH: Epoch = 0x9e37_79b9_7f4a_7c15;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Setup {
    /// `init_dist`.
    Native,
    /// The same with a lazy NCCL world, which is never used.
    NativeLazy,
    /// A routed world that is bound to a device, then one routed `new_group` per group.
    Routed,
    /// A bound world, then `new_group` on every rank.
    Stock,
    /// The same on a lazy world, which is never used.
    StockLazy,
    /// A bound world, then a `DeviceMesh`.
    DeviceMesh,
}

impl std::str::FromStr for Setup {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name {
            "native" => Ok(Self::Native),
            "native-lazy" => Ok(Self::NativeLazy),
            "routed" => Ok(Self::Routed),
            "stock" => Ok(Self::Stock),
            "stock-lazy" => Ok(Self::StockLazy),
            "device-mesh" => Ok(Self::DeviceMesh),
            _ => Err(format!(
                "the set-up {name:?} is unknown; use native, native-lazy, routed, stock, \
                 stock-lazy or device-mesh"
            )),
        }
    }
}

/// One member's part in one call of ours.
pub struct ScriptedCall {
    pub request: Request,
    pub prepared: Prepared,
    /// What chooses the further store of a later call.
    pub name: Option<String>,
    /// Per NCCL init, the name that chooses its further store, and the exchange of its ids.
    pub inits: Vec<(String, Vec<Op>)>,
}

#[derive(Clone)]
pub struct Script {
    pub job: Arc<Job>,
    pub setup: Setup,
    /// Whether the job's gloo twins are built.
    pub twins: bool,
    pub mode: Mode,
    pub nccl: Nccl,
    pub ranks_per_store: u32,
    pub timeout: Duration,
    terms: Arc<Terms>,
    timing: Arc<Timing>,
}

impl Script {
    pub fn new(job: Arc<Job>, setup: Setup) -> Self {
        Self {
            job,
            setup,
            twins: setup != Setup::DeviceMesh,
            mode: Mode::Auto,
            nccl: Nccl::default(),
            ranks_per_store: RANKS_PER_STORE,
            timeout: Duration::from_secs(1800),
            terms: Arc::new(Terms::new(&[], &Layout::default())),
            timing: Arc::default(),
        }
    }

    pub fn is_ours(&self) -> bool {
        matches!(
            self.setup,
            Setup::Native | Setup::NativeLazy | Setup::Routed
        )
    }

    /// The ranks that serve further stores.
    pub fn servers(&self) -> Vec<Rank> {
        let size = self.job.size();
        let serves = |&rank: &Rank| checkin::serves(rank, size, self.ranks_per_store);
        Vec::from_iter((0..size).filter(|rank| self.is_ours() && serves(rank)))
    }

    /// What a rank of stock torch asks of the job's store, apart from gloo's requests.
    pub fn replay(&self, rank: Rank) -> Vec<Op> {
        if self.is_ours() {
            return Vec::new();
        }
        let inits = self.held_by(rank).filter(|c| self.initialises(c));
        let ids = inits.flat_map(|communicator| self.nccl.under_torch(communicator, rank));
        let key = "init/".into();
        Vec::from_iter([Op::Add { key }].into_iter().chain(ids))
    }

    /// A rank's calls of ours, in order.
    pub fn calls(&self, rank: Rank) -> impl Iterator<Item = ScriptedCall> {
        let firsts = self.held_by(rank).filter(|c| self.starts_a_call(c));
        firsts.map(move |first| self.call(first, rank))
    }

    pub(super) fn starts_a_call(&self, communicator: &Communicator) -> bool {
        self.is_ours() && (communicator.number == 0 || self.setup == Setup::Routed)
    }

    pub(super) fn builds(&self, communicator: &Communicator) -> bool {
        self.twins || !communicator.is_twin
    }

    pub(super) fn held_by(&self, rank: Rank) -> impl Iterator<Item = &Communicator> {
        self.job.held_by(rank).filter(|c| self.builds(c))
    }

    /// Whether NCCL initialises it from ids, as it does not a split or an unused lazy one.
    pub(super) fn initialises(&self, communicator: &Communicator) -> bool {
        let is_world = communicator.number == 0;
        communicator.nccl
            && match self.setup {
                Setup::Native | Setup::Routed => true,
                Setup::NativeLazy | Setup::StockLazy => !is_world,
                Setup::Stock | Setup::DeviceMesh => is_world,
            }
    }

    /// The call that builds `first`.
    pub(super) fn call(&self, first: &Communicator, rank: Rank) -> ScriptedCall {
        let built = match self.setup {
            Setup::Routed => vec![first],
            _ => Vec::from_iter(self.held_by(rank)),
        };
        let gloo = Vec::from_iter(built.iter().filter(|c| c.gloo).map(|c| c.members.clone()));
        let exchange = Exchange::new(rank, &gloo, self.mode, PREFETCH_LIMIT);
        let prepared = Prepared {
            address: "10.0.0.1".into(),
            route: Route::Network("10.0.0.1".into()),
            addresses: addresses(&gloo, &exchange),
            ..Prepared::default()
        };
        let mut request = Request {
            keys: Keys::new("world"),
            members: first.members.clone(),
            rank,
            subject: "init_dist".into(),
            terms: self.terms.clone(),
            layout: Some(self.job.layout.clone()),
            host: "node0001".into(),
            pid: 100_000 + rank,
            nonce: WORLD_EPOCH,
            startup_timeout: self.timeout,
            timing: self.timing.clone(),
            store_host: StoreHost::Agent,
            makes_world: true,
            all_or_nothing: true,
            carries: exchange.carries(&first.members),
            wanted: exchange.wanted,
            ..Request::default()
        };
        let name = (first.number > 0).then(|| first.name.clone());
        if let Some(name) = &name {
            request.keys = Keys::in_world(WORLD_EPOCH, name);
            request.subject = "new_group".into();
            (request.nonce, request.makes_world) = (digest(name), false);
            request.all_or_nothing = false;
        }
        let inits = built.into_iter().filter(|c| self.initialises(c));
        let inits = inits.map(|c| (c.name.clone(), self.nccl.under_us(WORLD_EPOCH, c, rank)));
        ScriptedCall {
            request,
            prepared,
            name,
            inits: inits.collect(),
        }
    }
}

/// Values as long as those that gloo's addresses would make.
fn addresses(groups: &[Members], exchange: &Exchange) -> Vec<(AddressSet, Vec<u8>)> {
    let value = |set: AddressSet| {
        let with_sets = groups.iter().zip(&exchange.sets);
        let with_sets = with_sets.filter(|&(_, &own)| own == set);
        let per_peer = SQUEEZED_BYTES_PER_PEER * u64::from(set == AddressSet::Now);
        let bytes = with_sets.map(|(members, _)| {
            KEY_BYTES + SQUEEZED_ADDRESS_BYTES + per_peer * u64::from(members.size())
        });
        let bytes = bytes.sum::<u64>() as usize;
        (bytes > 0).then(|| (set, vec![0; FRAME_BYTES + bytes]))
    };
    Vec::from_iter(
        [AddressSet::Now, AddressSet::Later]
            .into_iter()
            .filter_map(value),
    )
}

pub(super) fn address_bytes(members: &Members) -> u64 {
    GLOO_ADDRESS_BYTES + GLOO_BYTES_PER_PEER * u64::from(members.size())
}
