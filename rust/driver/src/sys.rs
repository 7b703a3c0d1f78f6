//! Threads, and the calls to libc that the standard library does not make.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::io;
use std::net::{Ipv4Addr, UdpSocket};
use std::os::fd::AsRawFd;

/// As much as Python's threads have: NCCL's init and torch's Python code run on ours.
const STACK_BYTES: usize = 8 << 20;

/// glibc's `_pthread_cleanup_buffer`.
type CleanupBuffer = [usize; 4];

unsafe extern "C" {
    fn _pthread_cleanup_push(
        buffer: *mut CleanupBuffer,
        routine: extern "C" fn(*mut c_void),
        argument: *mut c_void,
    );
    fn _pthread_cleanup_pop(buffer: *mut CleanupBuffer, execute: c_int);
}

pub fn sleep_for_ever() -> ! {
    loop {
        // SAFETY: it takes no argument.
        unsafe { libc::pause() };
    }
}

/// Runs `work` so that `pthread_exit` within it puts the thread to sleep instead.
///
/// That is how Python up to 3.13 ends a thread that asks for the GIL during finalisation, and
/// unwinding torch's frames or Rust's aborts the process. glibc runs a handler whose buffer is not
/// on the stack before it unwinds any frame.
pub fn outliving_python<T>(work: impl FnOnce() -> T) -> T {
    extern "C" fn sleep(_: *mut c_void) {
        sleep_for_ever()
    }
    struct Handler(Box<CleanupBuffer>);
    impl Drop for Handler {
        fn drop(&mut self) {
            // SAFETY: it was pushed on this thread, and any pushed since have been popped.
            unsafe { _pthread_cleanup_pop(&raw mut *self.0, 0) }
        }
    }
    let mut handler = Handler(Box::default());
    // SAFETY: the buffer stays where it is until it is popped.
    unsafe { _pthread_cleanup_push(&raw mut *handler.0, sleep, std::ptr::null_mut()) };
    work()
}

/// A thread that nobody joins, and that may still be blocked when the process exits.
pub fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let builder = std::thread::Builder::new()
        .name("rankgroups".into())
        .stack_size(STACK_BYTES);
    builder.spawn(|| outliving_python(work)).map(drop)
}

/// What Python's `threading.get_ident` gives.
pub fn thread_id() -> u64 {
    // SAFETY: it takes no argument.
    unsafe { libc::pthread_self() as _ }
}

/// Whether this is the thread on which Python handles signals.
pub fn is_main_thread() -> bool {
    // SAFETY: it takes no argument.
    unsafe { libc::syscall(libc::SYS_gettid) == std::process::id().into() }
}

/// From the kernel: a generator's state would be the same in processes forked from one parent.
pub fn random() -> io::Result<u64> {
    let mut bytes = [0; 8];
    // SAFETY: the pointer and the length are the array's.
    match unsafe { libc::getrandom(bytes.as_mut_ptr().cast(), bytes.len(), 0) } {
        8 => Ok(u64::from_ne_bytes(bytes)),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Returns once one of them can be read, at the timeout, or on a signal.
pub fn await_readable(descriptors: &[c_int], timeout: std::time::Duration) {
    let entry = |&fd| libc::pollfd {
        fd,
        events: libc::POLLIN,
        revents: 0,
    };
    let mut entries = Vec::from_iter(descriptors.iter().map(entry));
    // SAFETY: the pointer and the length are the vector's.
    unsafe {
        libc::poll(
            entries.as_mut_ptr(),
            entries.len() as _,
            timeout.as_millis() as c_int + 1,
        )
    };
}

pub fn ipv4_of(interface: &str) -> Option<Ipv4Addr> {
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).ok()?;
    // An `ifreq`: the name, and then a `sockaddr_in`.
    let mut request = [0_u8; 40];
    let name = request[..libc::IFNAMSIZ - 1].get_mut(..interface.len())?;
    name.copy_from_slice(interface.as_bytes());
    // SAFETY: the array is as long as an `ifreq`.
    let status =
        unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFADDR as _, &raw mut request) };
    (status == 0).then(|| Ipv4Addr::from(std::array::from_fn::<u8, 4, _>(|i| request[20 + i])))
}

/// The environment's entries that begin with one of the prefixes, each with its closing zero.
#[inline]
pub fn variables_of(prefixes: &[&[u8]]) -> Vec<u8> {
    unsafe extern "C" {
        static environ: *const *const std::ffi::c_char;
    }
    let mut found = Vec::with_capacity(512);
    // SAFETY: as for `getenv`. The list is absent or ends in a null, and its texts in a zero.
    unsafe {
        let mut entry = environ;
        while !entry.is_null() && !(*entry).is_null() {
            let begins_with = |prefix: &&[u8]| {
                (0..prefix.len()).all(|i| *(*entry).cast::<u8>().add(i) == prefix[i])
            };
            if prefixes.iter().any(begins_with) {
                found.extend(std::ffi::CStr::from_ptr(*entry).to_bytes_with_nul());
            }
            entry = entry.add(1);
        }
    }
    found
}

pub fn host_name() -> Option<String> {
    let mut name = [0_u8; 256];
    // SAFETY: the pointer and the length are the array's.
    unsafe { libc::gethostname(name.as_mut_ptr().cast(), name.len()) };
    let name = std::ffi::CStr::from_bytes_until_nul(&name).ok()?;
    name.to_str().ok().map(String::from)
}

/// Raises the soft limit towards `wanted`. False if the hard one is below `least`.
pub fn allow_descriptors(least: u64, wanted: u64) -> bool {
    let mut limit = libc::rlimit {
        rlim_cur: 0,
        rlim_max: 0,
    };
    // SAFETY: both take a pointer to an `rlimit`.
    unsafe {
        if libc::getrlimit(libc::RLIMIT_NOFILE, &raw mut limit) != 0 || limit.rlim_max < least {
            return false;
        }
        limit.rlim_cur = wanted.clamp(limit.rlim_cur, limit.rlim_max);
        libc::setrlimit(libc::RLIMIT_NOFILE, &raw const limit) == 0
    }
}
