use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use pyo3::prelude::*;
use rankgroups_core::Rank;
use rankgroups_driver::{
    self as driver, Endpoint, Location, Opener, Store, StoreKind, TcpEndpoint, lock,
};

use crate::interpreted::{PythonOpener, PythonStore, store_object};
use crate::native::{Handle, NativeOpener};

#[derive(FromPyObject)]
enum GivenEndpoint {
    Tcp {
        host: String,
        port: u16,
        agent: bool,
        has_agents_port: bool,
        use_libuv: bool,
        like_torch: bool,
    },
    File {
        path: PathBuf,
    },
}

impl From<GivenEndpoint> for Endpoint {
    fn from(given: GivenEndpoint) -> Self {
        match given {
            GivenEndpoint::Tcp {
                host,
                port,
                agent,
                has_agents_port,
                use_libuv,
                like_torch,
            } => Self::Tcp(TcpEndpoint {
                host,
                port,
                agent,
                has_agents_port,
                use_libuv,
                like_torch,
            }),
            GivenEndpoint::File { path } => Self::File(path),
        }
    }
}

#[pyclass(frozen, module = "rankgroups._core")]
pub struct Session {
    pub session: Arc<driver::Session>,
    python_opener: Arc<PythonOpener>,
    is_native: AtomicBool,
}

impl Session {
    pub fn opener(&self) -> Arc<dyn Opener> {
        match self.is_native.load(Ordering::Relaxed) {
            true => Arc::new(NativeOpener),
            false => self.python_opener.clone(),
        }
    }

    fn wrap(&self, store: Bound<PyAny>) -> PyResult<Arc<dyn Store>> {
        Ok(match self.is_native.load(Ordering::Relaxed) {
            true => Arc::new(Handle::from_python(&store)?),
            false => Arc::new(PythonStore(store.unbind())),
        })
    }

    /// Another thread may hold the location while it waits for a resolver.
    fn locate<T: Send>(&self, py: Python, look: impl FnOnce(&mut Location) -> T + Send) -> T {
        py.detach(|| look(&mut lock(&self.session.location)))
    }
}

#[pymethods]
impl Session {
    #[new]
    #[expect(clippy::too_many_arguments)]
    fn new(
        world_size: u32,
        store_name: String,
        endpoint: Option<GivenEndpoint>,
        prefix: Option<String>,
        timeout: Duration,
        store_host: Option<String>,
        follows_torch: bool,
        opener: Py<PyAny>,
    ) -> Self {
        let (endpoint, location) = (
            endpoint.map(Into::into),
            Location::new(store_host, follows_torch),
        );
        Self {
            session: driver::Session::new(
                world_size, store_name, endpoint, prefix, timeout, location,
            )
            .into(),
            python_opener: PythonOpener(opener).into(),
            is_native: AtomicBool::new(false),
        }
    }

    fn set_store(&self, store: Bound<PyAny>, kind: &str) -> PyResult<()> {
        let kind = match kind {
            "tcp" => StoreKind::Tcp,
            "local" => StoreKind::Local,
            _ => StoreKind::Custom,
        };
        self.session.set_store(self.wrap(store)?, kind);
        Ok(())
    }

    fn go_native(&self, py: Python) -> PyResult<()> {
        let was_native = self.is_native.swap(true, Ordering::Relaxed);
        if let Some((store, kind)) = self.session.store().filter(|_| !was_native) {
            self.session
                .set_store(self.wrap(store_object(py, &*store)?)?, kind);
        }
        Ok(())
    }

    fn store<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        let store = self.session.store();
        store
            .map(|(store, _)| store_object(py, &*store))
            .transpose()
    }

    #[getter]
    fn epoch(&self) -> Option<u64> {
        *lock(&self.session.epoch)
    }

    fn begin_epoch(&self, epoch: u64) {
        *lock(&self.session.epoch) = Some(epoch);
    }

    fn servers(&self) -> Vec<(Rank, String, u16)> {
        let servers = self.session.servers();
        Vec::from_iter(
            servers
                .iter()
                .map(|server| (server.rank, server.port.address.clone(), server.port.port)),
        )
    }

    fn forget_further_stores(&self, py: Python) {
        py.detach(|| self.session.forget_further_stores());
    }

    fn forget_jobs_store(&self, py: Python) {
        py.detach(|| self.session.forget_jobs_store());
    }

    fn close(&self, py: Python) {
        py.detach(|| self.session.close());
    }

    fn source(&self, py: Python) -> String {
        self.locate(py, Location::source)
    }

    fn remote_store(&self, py: Python) -> Option<String> {
        self.locate(py, |location| location.remote_store())
    }

    fn rebind(&self, py: Python, address: String) {
        self.locate(py, |location| location.rebind(Some(address)));
    }

    fn listening_address(&self, py: Python, interface: Option<&str>) -> String {
        self.locate(py, |location| location.listening_address(interface))
    }
}
