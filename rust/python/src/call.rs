//! One call: a request in, and a verdict out.

use std::sync::Arc;
use std::time::Duration;

use pyo3::intern;
use pyo3::prelude::*;
use rankgroups_core::checkin::{self, HostList, Keys, Origin, RoutedCall, Step, Terms};
use rankgroups_core::{Members, Rank, ranks};
use rankgroups_driver::{self as driver, Log, Setup, lock, summary, sys};

use crate::clock::Clock;
use crate::holdings::Holdings;
use crate::interpreted::{PythonEngine, describe};
use crate::layout::Layout;
use crate::native::Handle;
use crate::plan::{Exchange, Group};
use crate::session::Session;
use crate::verdict::Verdict;

type Pairs = Vec<(String, String)>;

/// `rankgroups._calls.requests.CheckIn`.
#[derive(FromPyObject)]
pub struct CheckIn<'py> {
    key: String,
    subject: String,
    members: Option<Vec<Rank>>,
    layout: Bound<'py, Layout>,
    terms: Pairs,
    compared: Option<(String, Option<Vec<u64>>)>,
    makes_world: bool,
    holdings: Option<Holdings<'py>>,
    all_or_nothing: bool,
    is_local: bool,
    failure: Option<Bound<'py, PyAny>>,
    unrouted_key: Option<String>,
    init_timeout: Option<Duration>,
    ranks_per_store: u32,
    expects_latecomers: bool,
}

/// The attributes of `rankgroups._calls.world.World` that the check-in goes by.
#[derive(FromPyObject)]
pub struct World<'py> {
    rank: Rank,
    size: u32,
    job: Option<String>,
    host: String,
    status_command: Option<String>,
    launch: Bound<'py, PyAny>,
    pub session: Bound<'py, Session>,
}

#[derive(Default, FromPyObject)]
struct Launch {
    ids: Pairs,
    neighbours: Vec<Rank>,
    hosts: Option<(Vec<String>, String)>,
}

impl CheckIn<'_> {
    pub fn request(self, world: &World, clock: &Clock) -> PyResult<checkin::Request> {
        let epoch = *lock(&world.session.get().session.epoch);
        let within = epoch.filter(|_| !self.makes_world);
        // Ranks that have made a world together need no second word about their launchers.
        let launch: Launch = match within {
            Some(_) => Launch::default(),
            None => world.launch.extract()?,
        };
        let layout = self.layout.get().0.clone();
        let mut timing = clock.timing.clone();
        if self.expects_latecomers {
            Arc::make_mut(&mut timing).first_log = Duration::from_secs_f64(clock.timeout / 2.0);
        }
        Ok(checkin::Request {
            keys: within.map_or(Keys::new(&self.key), |own| Keys::in_world(own, &self.key)),
            subject: self.subject,
            members: (self.members).map_or(Members::World(world.size), |ranks| {
                Members::Listed(ranks.into())
            }),
            rank: world.rank,
            terms: Terms::new(&self.terms, &layout).into(),
            origin: Origin {
                job: world.job.clone(),
                launch_ids: launch.ids,
                routed: (self.compared).map(|(text, counts)| RoutedCall::new(&text, counts)),
            },
            layout: Some(layout),
            makes_world: self.makes_world,
            holdings: self.holdings.map(|own| Arc::new(own.into())),
            last_epoch: epoch.filter(|_| self.makes_world),
            all_or_nothing: self.all_or_nothing,
            is_local: self.is_local,
            failure: self.failure.as_ref().map(summarise),
            unrouted_key: self.unrouted_key,
            startup_timeout: Duration::from_secs_f64(clock.timeout),
            init_timeout: self.init_timeout,
            timing,
            host: world.host.clone(),
            neighbours: ranks::runs(&ranks::sorted(&launch.neighbours)),
            host_list: (launch.hosts.filter(|_| self.makes_world))
                .map(|(all, own)| HostList { all, own }),
            status_command: world.status_command.clone(),
            refuses_servers: self.ranks_per_store == 0,
            ..checkin::Request::default()
        })
    }
}

pub fn logger(log: Py<PyAny>) -> Log {
    Arc::new(move |message| drop(Python::try_attach(|py| log.call1(py, (message,)))))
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
        world: World,
        mut check_in: CheckIn,
        engine: Option<Bound<PyAny>>,
        clock: &Clock,
        interface: Option<String>,
        log: Py<PyAny>,
    ) -> PyResult<Self> {
        let ranks_per_store = check_in.ranks_per_store;
        if let Some(engine) = &engine {
            let terms: Pairs = engine.getattr(intern!(engine.py(), "terms"))?.extract()?;
            check_in.terms.splice(..0, terms);
        }
        let mut checked_in = check_in.request(&world, clock)?;
        let session = world.session.get();
        let mut setup = Setup {
            opener: session.opener(),
            engine: None,
            chooses_address: false,
            interface,
            ranks_per_store,
            clock: clock.clock.clone(),
            log: logger(log),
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

pub fn summarise(error: &Bound<PyAny>) -> String {
    let (class, message) = describe(error);
    summary(&class, &message)
}
