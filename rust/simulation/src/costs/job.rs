//! Every rank's communicators.

use std::collections::BTreeSet;
use std::sync::Arc;

use rankgroups_core::{Layout, Members, Occurrences, Plan, Rank};

/// One of torch's groups.
#[derive(Debug)]
pub struct Communicator {
    pub name: String,
    /// Its place in the order of creation. The world's is 0.
    pub number: usize,
    pub members: Members,
    pub gloo: bool,
    pub nccl: bool,
    pub is_twin: bool,
}

/// A one-rank group is left out: we build it only if it is used.
pub struct Job {
    pub(super) layout: Arc<Layout>,
    /// The world first.
    pub(super) communicators: Vec<Communicator>,
    /// Per rank, the numbers of its own.
    held: Vec<Vec<usize>>,
    /// How many labels have a tuple that is not the whole world.
    pub(super) axes: u64,
}

impl Job {
    pub fn new(layout: Arc<Layout>, world_size: u32, gpu: bool, mixed: bool) -> Self {
        let groups = Plan::for_all(&layout, mixed, &Occurrences::default()).groups;
        let entries = groups.iter().map(|group| &group.entry);
        let parts = entries.filter(|entry| entry.ranks.len() < world_size as usize);
        let mut job = Self {
            layout,
            communicators: Vec::new(),
            held: vec![Vec::new(); world_size as usize],
            axes: BTreeSet::from_iter(parts.map(|entry| &entry.label)).len() as u64,
        };
        let mut add = |name: String, members: Members, nccl: bool, is_twin: bool| {
            let number = job.communicators.len();
            for rank in members.iter() {
                job.held[rank as usize].push(number);
            }
            job.communicators.push(Communicator {
                name,
                number,
                members,
                gloo: !nccl || mixed,
                nccl,
                is_twin,
            });
        };
        add("0".into(), Members::World(world_size), gpu, false);
        for group in groups.into_iter().filter(|g| g.entry.ranks.len() > 1) {
            let members = Members::Listed(group.entry.ranks.into());
            let on_device = gpu && !group.entry.host_only;
            add(group.name, members.clone(), on_device, false);
            if let Some(twin) = group.twin {
                add(twin, members, false, true);
            }
        }
        job
    }

    pub fn size(&self) -> u32 {
        self.held.len() as u32
    }

    pub(super) fn held_by(&self, rank: Rank) -> impl Iterator<Item = &Communicator> {
        let numbers = self.held[rank as usize].iter();
        numbers.map(|&number| &self.communicators[number])
    }
}
