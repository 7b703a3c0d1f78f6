//! One call: a request in, and a verdict out.

use std::sync::Arc;
use std::time::Duration;

use pyo3::prelude::*;
use rankgroups_core::checkin::{
    self, Epoch, HostList, Keys, Origin, Resumes, RoutedCall, Step, Terms,
};
use rankgroups_core::{Members, Rank, ranks};
use rankgroups_driver::{self as driver, Setup, summary, sys};

use crate::clock::Clock;
use crate::interpreted::{PythonEngine, describe};
use crate::layout::Layout;
use crate::native::Handle;
use crate::plan::{Exchange, Group};
use crate::session::Session;
use crate::verdict::Verdict;

type Pairs = Vec<(String, String)>;

/// The attributes of `rankgroups._calls.request.Request` that the check-in goes by.
#[derive(FromPyObject)]
struct Request<'py> {
    world: World<'py>,
    key: String,
    subject: String,
    members: Option<Vec<Rank>>,
    layout: Bound<'py, Layout>,
    terms: Pairs,
    routed: Option<(String, Option<Vec<u64>>)>,
    makes_world: bool,
    resumes: Option<Survivor>,
    balance: Option<u64>,
    all_or_nothing: bool,
    is_local: bool,
    failure: Option<Bound<'py, PyAny>>,
    unrouted_key: Option<String>,
    init_timeout: Option<Duration>,
    launch_ids: Pairs,
    neighbours: Vec<Rank>,
    host_list: Option<(Vec<String>, String)>,
    ranks_per_store: u32,
}

#[derive(FromPyObject)]
struct World<'py> {
    rank: Rank,
    size: u32,
    epoch: Option<Epoch>,
    job: Option<String>,
    host: String,
    status_command: Option<String>,
    session: Bound<'py, Session>,
}

#[derive(FromPyObject)]
struct Survivor {
    has_more: bool,
    round: u64,
    least_round: u64,
    untold: Vec<Rank>,
}

type Labelled = (Option<String>, Group);

#[derive(FromPyObject)]
struct Engine<'py> {
    steps: Vec<(String, String, Option<Labelled>, bool)>,
    exchange: Option<Bound<'py, Exchange>>,
    builder: Option<Bound<'py, PyAny>>,
}

#[pyclass(frozen, module = "rankgroups._core")]
pub struct Call(driver::RunningCall);

#[pymethods]
impl Call {
    #[new]
    fn new(
        request: Request,
        engine: Option<Bound<PyAny>>,
        clock: &Clock,
        interface: Option<String>,
        log: Py<PyAny>,
    ) -> PyResult<Self> {
        let world = request.world;
        let members = request.members.map_or(Members::World(world.size), |ranks| {
            Members::Listed(ranks.into())
        });
        let layout = request.layout.get().0.clone();
        let mut checked_in = checkin::Request {
            keys: match world.epoch.filter(|_| !request.makes_world) {
                Some(epoch) => Keys::in_world(epoch, &request.key),
                None => Keys::new(&request.key),
            },
            subject: request.subject,
            members,
            rank: world.rank,
            terms: Terms::new(&request.terms, &layout).into(),
            origin: Origin {
                job: world.job,
                launch_ids: request.launch_ids,
                routed: (request.routed).map(|(text, counts)| RoutedCall::new(&text, counts)),
            },
            layout: Some(layout),
            makes_world: request.makes_world,
            resumes: request.resumes.map(|own| Resumes {
                has_more: own.has_more,
                round: own.round,
                least_round: own.least_round,
                untold: ranks::runs(&own.untold),
            }),
            balance: request.balance,
            all_or_nothing: request.all_or_nothing,
            is_local: request.is_local,
            failure: request.failure.as_ref().map(summarise),
            unrouted_key: request.unrouted_key,
            startup_timeout: Duration::from_secs_f64(clock.timeout),
            init_timeout: request.init_timeout,
            timing: clock.timing.clone(),
            host: world.host,
            neighbours: ranks::runs(&ranks::sorted(&request.neighbours)),
            host_list: (request.host_list).map(|(all, own)| HostList { all, own }),
            status_command: world.status_command,
            refuses_servers: request.ranks_per_store == 0,
            ..checkin::Request::default()
        };
        let session = world.session.get();
        let mut setup = Setup {
            opener: session.opener(),
            engine: None,
            chooses_address: false,
            interface,
            ranks_per_store: request.ranks_per_store,
            clock: clock.clock.clone(),
            log: Arc::new(move |message| drop(Python::try_attach(|py| log.call1(py, (message,))))),
        };
        if let Some(engine) = engine {
            take_engine(engine, &mut checked_in, &mut setup)?;
        }
        Ok(Self(driver::RunningCall::new(
            checked_in,
            session.session.clone(),
            setup,
        )?))
    }

    fn wait(&self, py: Python) -> bool {
        // The caller may be a daemon thread.
        sys::outliving_python(|| py.detach(|| self.0.wait()))
    }

    fn interrupt(&self, error: &Bound<PyAny>) {
        let reason = summarise(error);
        sys::outliving_python(|| error.py().detach(|| self.0.interrupt(reason)));
    }

    fn finish(&self, py: Python) -> PyResult<Verdict> {
        Verdict::new(py, self.0.finish())
    }
}

fn take_engine(
    object: Bound<PyAny>,
    request: &mut checkin::Request,
    setup: &mut Setup,
) -> PyResult<()> {
    let engine: Engine = object.extract()?;
    request.steps = Vec::from_iter(engine.steps.into_iter().map(
        |(name, what, group, exchanges_ids)| Step {
            name,
            what,
            group: group.map(|(label, members)| (label, members.0)),
            exchanges_ids,
        },
    ));
    if let Some(exchange) = engine.exchange {
        let exchange = &exchange.get().0;
        (request.wanted, request.carries) =
            (exchange.wanted.clone(), exchange.carries(&request.members));
    }
    setup.chooses_address = engine.builder.is_some() && setup.interface.is_none();
    setup.engine = Some(match engine.builder {
        Some(builder) => Box::new(Handle::from_python(&builder)?),
        None => Box::new(PythonEngine(object.unbind())),
    });
    Ok(())
}

fn summarise(error: &Bound<PyAny>) -> String {
    let (class, message) = describe(error);
    summary(&class, &message)
}
