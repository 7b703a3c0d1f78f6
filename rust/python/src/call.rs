//! What stays the same through all the attempts of a call.

use std::sync::Arc;
use std::time::Duration;

use pyo3::prelude::*;
use rankgroups_core::checkin::{
    Config, Epoch, Identity, Keys, Leases, Origin, Route, RoutedCall, Step, Terms,
};
use rankgroups_core::{Rank, ranks};

use crate::layout::Layout;
use crate::plan::Group;

type Labelled = (Option<String>, Group);
type Pairs = Vec<(String, String)>;

#[pyclass(frozen, module = "rankgroups._core")]
pub struct Call {
    #[pyo3(get)]
    key: String,
    #[pyo3(get)]
    world_epoch: Option<Epoch>,
    pub commits: bool,
    /// Without what depends on the attempt.
    pub config: Config,
}

#[pymethods]
impl Call {
    #[new]
    #[expect(clippy::too_many_arguments)]
    fn new(
        key: String,
        world_epoch: Option<Epoch>,
        subject: String,
        members: Group,
        rank: Rank,
        layout: &Layout,
        settings: Pairs,
        steps: Vec<(String, String, Option<Labelled>)>,
        leases: (u64, Vec<Epoch>, Vec<Epoch>),
        recurring: bool,
        commits: bool,
        job: Option<String>,
        launch_ids: Pairs,
        routed: Option<(String, i64, bool)>,
        neighbours: Vec<Rank>,
        unrouted_key: Option<String>,
        init_timeout: Option<Duration>,
    ) -> Self {
        let (holder, live, expired) = leases;
        let config = Config {
            keys: match world_epoch {
                Some(epoch) => Keys::in_world(epoch, &key),
                None => Keys::new(&key),
            },
            members: members.0,
            rank,
            subject,
            terms: Arc::new(Terms::new(&settings, &layout.0)),
            origin: Origin {
                job,
                launch_ids,
                routed: routed.map(|(description, counts, repeats)| RoutedCall {
                    description,
                    counts,
                    repeats,
                }),
            },
            layout: layout.0.clone().into(),
            identity: Identity {
                neighbours: ranks::runs(&ranks::sorted(&neighbours)),
                ..Identity::default()
            },
            recurring,
            leases: Leases {
                holder,
                live,
                expired,
            },
            steps: Vec::from_iter(steps.into_iter().map(|(name, what, group)| Step {
                name,
                what,
                group: group.map(|(label, members)| (label, members.0)),
            })),
            unrouted_key,
            init_timeout,
            ..Config::default()
        };
        Self {
            key,
            world_epoch,
            commits,
            config,
        }
    }

    #[getter]
    fn subject(&self) -> &str {
        &self.config.subject
    }

    #[getter]
    fn rank(&self) -> Rank {
        self.config.rank
    }

    #[getter]
    fn init_seconds(&self) -> f64 {
        self.config.init_timeout.unwrap_or_default().as_secs_f64()
    }

    #[getter]
    fn recurring(&self) -> bool {
        self.config.recurring
    }
}

#[pyclass(frozen, get_all, module = "rankgroups._core")]
pub struct Location {
    pub host: String,
    pub pid: u32,
    pub address: String,
    pub on_loopback: bool,
    pub store_address: Option<String>,
    pub store: String,
    pub hosts_store: bool,
}

impl Location {
    pub fn route(&self) -> Route {
        match (self.on_loopback, &self.store_address) {
            (true, _) => Route::Loopback,
            (false, Some(address)) => Route::Network(address.clone()),
            (false, None) => Route::Fixed,
        }
    }
}

#[pymethods]
impl Location {
    #[new]
    fn new(
        host: String,
        pid: u32,
        address: String,
        on_loopback: bool,
        store_address: Option<String>,
        store: String,
        hosts_store: bool,
    ) -> Self {
        Self {
            host,
            pid,
            address,
            on_loopback,
            store_address,
            store,
            hosts_store,
        }
    }
}
