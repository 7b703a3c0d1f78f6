//! The functions by which the driver and the C++ module call each other. `csrc/abi.h` is generated
//! from this file by `tests/header.rs`.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicBool, AtomicUsize};

/// A store, a builder or an exception of the C++ module.
pub enum Handle {}
pub enum PyObject {}

#[repr(C)]
pub struct Slice<'a> {
    data: *const u8,
    size: usize,
    bytes: PhantomData<&'a [u8]>,
}

impl<'a> Slice<'a> {
    pub fn of(bytes: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        let bytes = bytes.as_ref();
        Self {
            data: bytes.as_ptr(),
            size: bytes.len(),
            bytes: PhantomData,
        }
    }

    pub fn bytes(&self) -> &'a [u8] {
        match self.size {
            // An empty vector's pointer is null in C++.
            0 => &[],
            // SAFETY: whoever made it keeps the bytes alive for the call that it is passed to.
            size => unsafe { std::slice::from_raw_parts(self.data, size) },
        }
    }
}

/// A list of values, each of which is copied as it is pushed.
#[repr(C)]
pub struct Sink {
    pub list: *mut c_void,
    pub push_to: extern "C" fn(list: *mut c_void, value: Slice),
}

impl Sink {
    pub fn push(&self, value: &(impl AsRef<[u8]> + ?Sized)) {
        (self.push_to)(self.list, Slice::of(value));
    }
}

/// After a failure: the exception's class and message, whether it is foreign, and the exception.
#[repr(C)]
pub struct Output {
    pub values: Sink,
    pub number: i64,
    pub handle: *mut Handle,
}

#[repr(C)]
pub struct Opening<'a> {
    /// A numeric address, or a path.
    pub place: Slice<'a>,
    /// Empty for none.
    pub prefix: Slice<'a>,
    pub timeout: i64,
    /// The world's size for a file, and otherwise 0.
    pub file_users: u32,
    /// -1 for none.
    pub listener: i32,
    pub port: u16,
    pub serves: bool,
    pub is_counted: bool,
    pub use_libuv: bool,
}

#[repr(u32)]
pub enum Query {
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

/// What an engine tells of its work as it goes.
#[derive(Debug, Default)]
#[repr(C)]
pub struct Progress {
    /// The index of the step that it is in.
    pub step: AtomicUsize,
    /// Whether NCCL has kept a pointer into the thread's storage, so that the thread must not end.
    pub needs_its_thread: AtomicBool,
}

#[repr(C)]
pub struct Meeting<'a> {
    pub store: *mut Handle,
    pub home: *mut Handle,
    /// One for each step.
    pub ids: *const *mut Handle,
    pub id_count: usize,
    pub addresses: *const Slice<'a>,
    pub address_count: usize,
    pub store_name: Slice<'a>,
    pub prefix: Slice<'a>,
    pub later_prefix: Slice<'a>,
    pub progress: *mut Progress,
}

#[repr(C)]
pub struct RollCall<'a> {
    /// That of the communicator's keys.
    pub prefix: Slice<'a>,
    /// Empty for all members, or two group ranks as "1:3".
    pub pair: Slice<'a>,
    /// The group's, in milliseconds.
    pub timeout: u64,
    pub is_aborted: &'a AtomicBool,
    /// Gets `store` and the store that the members have met in, unless the call fails or is aborted.
    pub take_store: extern "C" fn(store: *mut c_void, met_in: *mut Handle),
    pub store: *mut c_void,
}

/// The driver's functions.
#[repr(C)]
pub struct Callbacks {
    /// Makes one store value of several keys and values, which come in turn.
    pub pack: extern "C" fn(entries: *const Slice, count: usize, packed: Sink),
    pub unpack: extern "C" fn(packed: Slice, entries: Sink) -> bool,
    /// Takes a `_core.FirstUse`, and needs the GIL. The next two take its result, and do not.
    pub hold_first_use: extern "C" fn(object: *mut PyObject) -> *const c_void,
    pub release_first_use: extern "C" fn(held: *const c_void),
    /// Returns null, or a new reference to an exception.
    pub call_the_roll: extern "C" fn(held: *const c_void, asked: &RollCall) -> *mut PyObject,
}

/// The C++ module's functions. The first four return whether they have succeeded.
#[repr(C)]
pub struct Functions {
    pub open: extern "C" fn(opening: &Opening, output: &mut Output) -> bool,
    pub ask: extern "C" fn(
        store: *mut Handle,
        query: Query,
        arguments: *const Slice,
        count: usize,
        number: i64,
        output: &mut Output,
    ) -> bool,
    pub prepare: extern "C" fn(builder: *mut Handle, address: Slice, output: &mut Output) -> bool,
    pub connect:
        extern "C" fn(builder: *mut Handle, meeting: &Meeting, output: &mut Output) -> bool,
    pub release: extern "C" fn(handle: *mut Handle),
    pub set_callbacks: extern "C" fn(callbacks: &'static Callbacks),
    /// These two need the GIL, and return null with a Python error set. An exception is raised so.
    pub from_python: extern "C" fn(object: *mut PyObject) -> *mut Handle,
    pub to_python: extern "C" fn(handle: *mut Handle) -> *mut PyObject,
}
