//! One member's part in one call.

use std::sync::Arc;
use std::time::Duration;

use super::{Epoch, Holdings, HostList, Keys, Origin, Server, Step, Terms};
use crate::exchange::AddressSet;
use crate::{Layout, Members, Rank, Timing};

/// Who serves the job's store.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum StoreHost {
    /// Rank 0, in this call or in the one that made the world.
    Rank0,
    /// torchrun's agent, which outlives the ranks.
    Agent,
    /// The program has opened it, or it is a file.
    #[default]
    Unknown,
}

#[derive(Debug, Clone, Default)]
pub struct Request {
    /// Where the members meet.
    pub keys: Keys,
    /// What is being built, as in `waiting in {subject}`.
    pub subject: String,
    pub members: Members,
    pub rank: Rank,
    pub terms: Arc<Terms>,
    pub origin: Origin,
    /// Lets a diagnosis say which groups need a missing rank.
    pub layout: Option<Arc<Layout>>,

    /// Later jobs meet at the keys of such a call, so the next one sweeps its epoch away. Otherwise
    /// the leader does, once every member has left.
    pub makes_world: bool,
    /// Only in a call that suspends or resumes groups.
    pub holdings: Option<Arc<Holdings>>,
    /// In a call that makes a world again: the epoch that this member's world is in.
    pub last_epoch: Option<Epoch>,
    /// Without it a member has finished once it has connected, and a failed call is not made again
    /// under the same keys, as under torch.
    pub all_or_nothing: bool,
    /// For groups whose construction needs no peer: there is no check-in.
    pub is_local: bool,
    /// Why this member cannot take part. It then comes only to tell the others.
    pub failure: Option<String>,
    /// For a call that was routed from torch's: followed by a group rank, the key that a member
    /// writes if it makes the call without routing. It is empty if there is no such key.
    pub unrouted_key: Option<String>,

    /// The wall-clock time at which the call began. No deadline goes by it.
    pub started: Duration,
    /// How long the call may run, on the clock that the machine is given.
    pub startup_timeout: Duration,
    /// If set, members have this long from *go* to connect, even if that passes the deadline.
    pub init_timeout: Option<Duration>,
    pub timing: Arc<Timing>,

    pub host: String,
    pub pid: u32,
    /// The ranks that the launcher started on this host, as the first and last of each run.
    pub neighbours: Vec<(Rank, Rank)>,
    /// All the hosts of the world, if the launcher lists them.
    pub host_list: Option<HostList>,
    /// A fresh random number, from which this member takes the epochs that it leads.
    pub nonce: Epoch,
    /// The epoch in which this process last failed this call. Its leader may still be there,
    /// passing the failure on to latecomers, and a retry must not be taken for one.
    pub failed_epoch: Option<Epoch>,

    /// The job's store, for messages.
    pub store_name: String,
    pub store_host: StoreHost,
    /// The command that shows this call from outside the job, if one does, after where to run it.
    pub status_command: Option<String>,
    /// The world's further stores, and the indices of those that have ever failed to answer.
    pub servers: Arc<[Server]>,
    pub lost_servers: Vec<usize>,
    /// In the leader of a new world: whether it is to have no further stores, whoever offers one.
    pub refuses_servers: bool,

    /// The peers' addresses that this member needs.
    pub wanted: Vec<(AddressSet, Rank)>,
    /// Whether addresses may travel in the roster and in *go*: the call is small, and nobody
    /// reads one after it.
    pub carries: bool,
    /// In the order in which the engine takes them.
    pub steps: Vec<Step>,
}

impl Request {
    /// Whether the store may die with this process, which must then leave last.
    pub(super) fn hosts_store(&self) -> bool {
        self.rank == 0 && self.store_host != StoreHost::Agent
    }

    /// Whether nobody will ever make another call under these keys.
    pub(super) fn is_only_try(&self) -> bool {
        !self.all_or_nothing && self.keys.is_one_worlds()
    }

    pub(super) fn listed_hosts(&self) -> &[String] {
        self.host_list.as_ref().map_or(&[], |list| &list.all)
    }

    pub(super) fn leads(&self) -> bool {
        self.rank == self.members.lowest()
    }
}
