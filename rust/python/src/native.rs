//! The driver's traits, over the functions of the C++ module. csrc/driver.h declares the same.
#![allow(unsafe_code)]

use std::any::Any;
use std::ffi::c_void;
use std::marker::PhantomData;
use std::os::fd::IntoRawFd;
use std::os::unix::ffi::OsStrExt;
use std::sync::{Arc, OnceLock};

use pyo3::ffi::PyObject;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use rankgroups_core::addresses;
use rankgroups_core::checkin::Keys;
use rankgroups_core::exchange::AddressSet;
use rankgroups_driver::{
    Answer, Engine, Fault, Opener, Opening, Progress, Query, Rendezvous, Store,
};

#[repr(C)]
struct Slice<'a>(*const u8, usize, PhantomData<&'a [u8]>);

impl<'a> Slice<'a> {
    fn of(bytes: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        let bytes = bytes.as_ref();
        Self(bytes.as_ptr(), bytes.len(), PhantomData)
    }

    fn bytes(&self) -> &'a [u8] {
        match self.1 {
            // An empty vector's pointer is null in C++.
            0 => &[],
            // SAFETY: whoever made it keeps the bytes alive for the call that it is passed to.
            length => unsafe { std::slice::from_raw_parts(self.0, length) },
        }
    }
}

#[repr(C)]
struct Sink(*mut c_void, extern "C" fn(*mut c_void, Slice));

#[repr(C)]
struct Output {
    values: Sink,
    number: i64,
    handle: *mut c_void,
}

#[repr(C)]
struct RawOpening<'a> {
    place: Slice<'a>,
    prefix: Slice<'a>,
    timeout: i64,
    file_users: u32,
    listener: i32,
    port: u16,
    serves: bool,
    is_counted: bool,
    use_libuv: bool,
}

#[repr(u32)]
enum RawQuery {
    Set,
    Append,
    CompareSet,
    Add,
    Delete,
    Check,
    Wait,
    MultiGet,
    Timeout,
    SetTimeout,
    Reconnect,
}

#[repr(C)]
struct Meeting<'a> {
    store: *mut c_void,
    home: *mut c_void,
    ids: *const *mut c_void,
    id_count: usize,
    addresses: *const Slice<'a>,
    address_count: usize,
    store_name: Slice<'a>,
    prefix: Slice<'a>,
    later_prefix: Slice<'a>,
    progress: &'a Progress,
}

#[repr(C)]
struct Codec {
    pack: extern "C" fn(*const Slice, usize, Sink),
    unpack: extern "C" fn(Slice, Sink) -> bool,
}

/// Each is safe to call with handles of the kind that driver.h names.
#[repr(C)]
struct Functions {
    open: extern "C" fn(&RawOpening, &mut Output) -> bool,
    ask: extern "C" fn(*mut c_void, RawQuery, *const Slice, usize, i64, &mut Output) -> bool,
    prepare: extern "C" fn(*mut c_void, Slice, &mut Output) -> bool,
    connect: extern "C" fn(*mut c_void, &Meeting, &mut Output) -> bool,
    release: extern "C" fn(*mut c_void),
    set_codec: extern "C" fn(&'static Codec),
    from_python: extern "C" fn(*mut PyObject) -> *mut c_void,
    to_python: extern "C" fn(*mut c_void) -> *mut PyObject,
}

static FUNCTIONS: OnceLock<&Functions> = OnceLock::new();

fn functions() -> &'static Functions {
    FUNCTIONS.get().expect("the loader links the C++ module")
}

#[pyfunction]
pub fn link(functions: &Bound<PyCapsule>) -> PyResult<()> {
    extern "C" fn pack(fields: *const Slice, count: usize, Sink(list, push): Sink) {
        // SAFETY: the caller passes so many.
        let field = |index| unsafe { (*fields.add(index)).bytes() };
        let entries = (0..count).step_by(2).map(|i| (field(i), field(i + 1)));
        push(list, Slice::of(&addresses::pack(entries)));
    }
    extern "C" fn unpack(packed: Slice, Sink(list, push): Sink) -> bool {
        let entries = addresses::unpack(packed.bytes());
        for (key, value) in entries.iter().flatten() {
            push(list, Slice::of(key));
            push(list, Slice::of(value));
        }
        entries.is_some()
    }
    let pointer = functions.pointer_checked(Some(c"rankgroups.Functions"))?;
    // SAFETY: a capsule of that name points to a static of a module that is never unloaded.
    let functions: &Functions = unsafe { pointer.cast().as_ref() };
    (functions.set_codec)(&Codec { pack, unpack });
    FUNCTIONS.get_or_init(|| functions);
    Ok(())
}

/// A store, a builder or an exception.
pub struct Handle(*mut c_void);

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
        let handle = (functions().from_python)(object.as_ptr());
        match handle.is_null() {
            true => Err(PyErr::fetch(object.py())),
            false => Ok(Self(handle)),
        }
    }

    /// An exception is the error.
    pub fn to_python<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        // SAFETY: it returns a new reference, or null with an error set.
        unsafe { Bound::from_owned_ptr_or_err(py, (functions().to_python)(self.0)) }
    }

    fn query(&self, query: RawQuery, arguments: &[Slice], number: i64) -> Result<Returned, Fault> {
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
        values: Sink((&raw mut values).cast(), push),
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
                self.query(RawQuery::Set, &[Slice::of(key), Slice::of(value)], 0)
            }
            Query::Append(key, value) => {
                self.query(RawQuery::Append, &[Slice::of(key), Slice::of(value)], 0)
            }
            Query::CompareSet(key, expected, desired) => self.query(
                RawQuery::CompareSet,
                &[key.as_bytes(), expected, desired].map(Slice::of),
                0,
            ),
            Query::Add(key, amount) => self.query(RawQuery::Add, &[Slice::of(key)], amount),
            Query::Delete(key) => self.query(RawQuery::Delete, &[Slice::of(key)], 0),
            Query::Check(keys) => self.query(RawQuery::Check, &all(keys), 0),
            Query::Wait(keys, limit) => {
                self.query(RawQuery::Wait, &all(keys), limit.as_millis() as i64)
            }
            Query::MultiGet(keys) => self.query(RawQuery::MultiGet, &all(keys), 0),
            Query::Timeout => self.query(RawQuery::Timeout, &[], 0),
            Query::SetTimeout(limit) => {
                self.query(RawQuery::SetTimeout, &[], limit.as_millis() as i64)
            }
        };
        Ok(returned?.0)
    }

    fn reconnect(&self) -> Result<Arc<dyn Store>, Fault> {
        self.query(RawQuery::Reconnect, &[], 0).map(Returned::store)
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
            } => RawOpening {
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
            Opening::File { path, world_size } => RawOpening {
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
            progress: rendezvous.progress,
        };
        let Returned(keys, _) = call(|output| (functions().connect)(self.0, &meeting, output))?;
        Ok(Vec::from_iter(keys.values.iter().map(|key| text(key))))
    }
}
