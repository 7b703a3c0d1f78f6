//! The driver's traits, over the functions of the C++ module.
#![allow(unsafe_code)]

use std::any::Any;
use std::ffi::c_void;
use std::os::fd::IntoRawFd;
use std::os::unix::ffi::OsStrExt;
use std::sync::{Arc, OnceLock};

use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use rankgroups_core::addresses;
use rankgroups_core::checkin::Keys;
use rankgroups_core::exchange::AddressSet;
use rankgroups_driver::abi::{self, Callbacks, Functions, Meeting, Output, Sink, Slice};
use rankgroups_driver::{Answer, Engine, Fault, Opener, Opening, Query, Rendezvous, Store};

use crate::first_use;

static FUNCTIONS: OnceLock<&Functions> = OnceLock::new();

fn functions() -> &'static Functions {
    FUNCTIONS.get().expect("the loader links the C++ module")
}

#[pyfunction]
pub fn link(functions: &Bound<PyCapsule>) -> PyResult<()> {
    extern "C" fn pack(fields: *const Slice, count: usize, sink: Sink) {
        // SAFETY: the caller passes so many.
        let field = |index| unsafe { (*fields.add(index)).bytes() };
        let entries = (0..count).step_by(2).map(|i| (field(i), field(i + 1)));
        sink.push(&addresses::pack(entries));
    }
    extern "C" fn unpack(packed: Slice, sink: Sink) -> bool {
        let entries = addresses::unpack(packed.bytes());
        for (key, value) in entries.iter().flatten() {
            sink.push(key);
            sink.push(value);
        }
        entries.is_some()
    }
    let pointer = functions.pointer_checked(Some(c"rankgroups.Functions"))?;
    // SAFETY: a capsule of that name points to a static of a module that is never unloaded.
    let functions: &Functions = unsafe { pointer.cast().as_ref() };
    (functions.set_callbacks)(&Callbacks {
        pack,
        unpack,
        hold_first_use: first_use::hold,
        release_first_use: first_use::release,
        call_the_roll: first_use::call_the_roll,
    });
    FUNCTIONS.get_or_init(|| functions);
    Ok(())
}

/// A store, a builder or an exception.
pub struct Handle(pub *mut abi::Handle);

// SAFETY: all three may be used and dropped on any thread.
unsafe impl Send for Handle {}
// SAFETY: likewise.
unsafe impl Sync for Handle {}

impl Drop for Handle {
    fn drop(&mut self) {
        (functions().release)(self.0);
    }
}

impl Handle {
    pub fn from_python(object: &Bound<PyAny>) -> PyResult<Self> {
        let handle = (functions().from_python)(object.as_ptr().cast());
        match handle.is_null() {
            true => Err(PyErr::fetch(object.py())),
            false => Ok(Self(handle)),
        }
    }

    /// An exception is the error.
    pub fn to_python<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        // SAFETY: it returns a new reference, or null with an error set.
        unsafe { Bound::from_owned_ptr_or_err(py, (functions().to_python)(self.0).cast()) }
    }

    fn query(
        &self,
        query: abi::Query,
        arguments: &[Slice],
        number: i64,
    ) -> Result<Returned, Fault> {
        let (first, count) = (arguments.as_ptr(), arguments.len());
        call(|output| (functions().ask)(self.0, query, first, count, number, output))
    }
}

struct Returned(Answer, Option<Handle>);

impl Returned {
    fn store(self) -> Arc<dyn Store> {
        Arc::new(self.1.expect("the function returns a store"))
    }
}

fn call(function: impl FnOnce(&mut Output) -> bool) -> Result<Returned, Fault> {
    extern "C" fn push(list: *mut c_void, value: Slice) {
        // SAFETY: it is the `values` below.
        unsafe { &mut *list.cast::<Vec<Vec<u8>>>() }.push(value.bytes().into());
    }
    let mut values: Vec<Vec<u8>> = Vec::new();
    let mut output = Output {
        values: Sink {
            list: (&raw mut values).cast(),
            push_to: push,
        },
        number: 0,
        handle: std::ptr::null_mut(),
    };
    let has_succeeded = function(&mut output);
    let (number, handle) = (
        output.number,
        (!output.handle.is_null()).then(|| Handle(output.handle)),
    );
    match has_succeeded {
        true => Ok(Returned(Answer { number, values }, handle)),
        false => Err(Fault {
            class: text(&values[0]),
            message: text(&values[1]),
            is_foreign: number != 0,
            raised: Box::new(handle.expect("a failure comes with its exception")),
        }),
    }
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}

impl Store for Handle {
    fn ask(&self, query: Query) -> Result<Answer, Fault> {
        fn all(keys: &[String]) -> Vec<Slice<'_>> {
            Vec::from_iter(keys.iter().map(Slice::of))
        }
        let returned = match query {
            Query::Set(key, value) => {
                self.query(abi::Query::Set, &[Slice::of(key), Slice::of(value)], 0)
            }
            Query::Append(key, value) => {
                self.query(abi::Query::Append, &[Slice::of(key), Slice::of(value)], 0)
            }
            Query::CompareSet(key, expected, desired) => self.query(
                abi::Query::CompareSet,
                &[key.as_bytes(), expected, desired].map(Slice::of),
                0,
            ),
            Query::Add(key, amount) => self.query(abi::Query::Add, &[Slice::of(key)], amount),
            Query::Delete(key) => self.query(abi::Query::Delete, &[Slice::of(key)], 0),
            Query::Check(keys) => self.query(abi::Query::Check, &all(keys), 0),
            Query::Wait(keys, limit) => {
                self.query(abi::Query::Wait, &all(keys), limit.as_millis() as i64)
            }
            Query::MultiGet(keys) => self.query(abi::Query::MultiGet, &all(keys), 0),
            Query::Timeout => self.query(abi::Query::Timeout, &[], 0),
            Query::SetTimeout(limit) => {
                self.query(abi::Query::SetTimeout, &[], limit.as_millis() as i64)
            }
        };
        Ok(returned?.0)
    }

    fn reconnect(&self) -> Result<Arc<dyn Store>, Fault> {
        self.query(abi::Query::Reconnect, &[], 0)
            .map(Returned::store)
    }

    fn as_any(&self) -> &dyn Any {
        self
    }
}

pub struct NativeOpener;

impl Opener for NativeOpener {
    fn open(&self, opening: Opening, prefix: Option<&str>) -> Result<Arc<dyn Store>, Fault> {
        let prefix = Slice::of(prefix.unwrap_or_default());
        let raw = match opening {
            Opening::Tcp {
                address,
                port,
                serves,
                listener,
                is_counted,
                use_libuv,
                timeout,
            } => abi::Opening {
                place: Slice::of(address),
                prefix,
                timeout: timeout.as_millis() as i64,
                file_users: 0,
                listener: listener.map_or(-1, IntoRawFd::into_raw_fd),
                port,
                serves,
                is_counted,
                use_libuv,
            },
            Opening::File { path, world_size } => abi::Opening {
                place: Slice::of(path.as_os_str().as_bytes()),
                prefix,
                timeout: 0,
                file_users: world_size,
                listener: -1,
                port: 0,
                serves: false,
                is_counted: false,
                use_libuv: false,
            },
        };
        call(|output| (functions().open)(&raw, output)).map(Returned::store)
    }

    fn avoids_look_ups(&self) -> bool {
        true
    }
}

impl Engine for Handle {
    fn prepare(&self, address: &str) -> Result<Vec<Vec<u8>>, Fault> {
        Ok(
            call(|output| (functions().prepare)(self.0, Slice::of(address), output))?
                .0
                .values,
        )
    }

    fn connect(&self, rendezvous: Rendezvous) -> Result<Vec<String>, Fault> {
        let raw = |store: &dyn Store| {
            let handle = store.as_any().downcast_ref::<Handle>();
            handle.expect("a native call has native stores").0
        };
        let ids = Vec::from_iter(rendezvous.ids.iter().map(|&store| raw(store)));
        let addresses = Vec::from_iter(rendezvous.addresses.iter().map(Slice::of));
        let prefix = Keys::prefix(rendezvous.epoch);
        let later_prefix = Keys::address_prefix(rendezvous.epoch, AddressSet::Later);
        let meeting = Meeting {
            store: raw(rendezvous.store),
            home: raw(rendezvous.home),
            ids: ids.as_ptr(),
            id_count: ids.len(),
            addresses: addresses.as_ptr(),
            address_count: addresses.len(),
            store_name: Slice::of(rendezvous.store_name),
            prefix: Slice::of(&prefix),
            later_prefix: Slice::of(&later_prefix),
            progress: Arc::as_ptr(rendezvous.progress).cast_mut(),
        };
        let Returned(keys, _) = call(|output| (functions().connect)(self.0, &meeting, output))?;
        Ok(Vec::from_iter(keys.values.iter().map(|key| text(key))))
    }
}
