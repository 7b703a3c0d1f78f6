//! The simulated ranks of one process, on one event loop.

use std::collections::BTreeMap;
use std::io;
use std::net::Ipv4Addr;
use std::rc::Rc;
use std::time::Duration;

use rankgroups_core::Rank;
use rankgroups_core::checkin::Outcome;
use rankgroups_simulation::costs::Script;
use tokio::net::TcpListener;
use tokio::runtime::{Builder, Runtime};
use tokio::task::{JoinSet, LocalSet, spawn_local};
use tokio::time::Instant;

use crate::driver::Driver;
use crate::links::{Links, Load, Shared};

/// Where simulated ranks run.
pub struct Site {
    /// The port of the job's own store.
    pub job_store: u16,
    /// The port of each further store, by the rank that announces it.
    pub further: BTreeMap<Rank, u16>,
    /// How many second connections the job's store has room for, from this process.
    pub second_connections: usize,
    /// Whether no wait is ever late. Ranks that share a core keep each other waiting for far
    /// longer than ranks on a cluster do.
    pub patient: bool,
}

pub struct Ending {
    pub rank: Rank,
    /// Since the common start.
    pub elapsed: Duration,
    pub outcome: io::Result<Outcome>,
    /// By port.
    pub loads: BTreeMap<u16, Load>,
}

/// It keeps its connections open until it is dropped, since closing them is no part of a start.
pub struct SimulatedRanks {
    links: Vec<Rc<Links>>,
    tasks: LocalSet,
    runtime: Runtime,
}

impl SimulatedRanks {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            links: Vec::new(),
            tasks: LocalSet::new(),
            runtime: Builder::new_current_thread().enable_all().build()?,
        })
    }

    /// Runs these ranks to their ends. The common start was `elapsed` ago.
    pub fn run(
        &mut self,
        script: Script,
        ranks: &[Rank],
        site: Site,
        elapsed: Duration,
    ) -> io::Result<Vec<Ending>> {
        let start = Instant::now() - elapsed;
        let shared = Rc::new(Shared::new(site.second_connections));
        let (script, site, kept) = (Rc::new(script), Rc::new(site), &mut self.links);
        self.tasks.block_on(&self.runtime, async {
            let liveness_port = open_liveness_port().await?;
            let mut running = JoinSet::new();
            for (index, &rank) in ranks.iter().enumerate() {
                let (script, links) = (script.clone(), Rc::new(Links::new(index, shared.clone())));
                kept.push(links.clone());
                let mut driver = Driver {
                    site: site.clone(),
                    links,
                    liveness_port,
                    start,
                    servers: Default::default(),
                    blocked: None,
                };
                running.spawn_local(async move {
                    let outcome = driver.run(&script, rank).await;
                    Ending {
                        rank,
                        elapsed: start.elapsed(),
                        outcome,
                        loads: driver.links.loads.take(),
                    }
                });
            }
            let mut endings = Vec::new();
            while let Some(ending) = running.join_next().await {
                let ending = ending?;
                // Patient peers would wait for it for ever.
                let is_last = site.patient && !matches!(ending.outcome, Ok(Ok(())));
                endings.push(ending);
                if is_last {
                    break;
                }
            }
            Ok(endings)
        })
    }
}

/// One port serves as the liveness port of all ranks of a process.
async fn open_liveness_port() -> io::Result<u16> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let port = listener.local_addr()?.port();
    spawn_local(async move { while listener.accept().await.is_ok() {} });
    Ok(port)
}
