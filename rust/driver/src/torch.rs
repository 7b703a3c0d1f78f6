//! What the driver needs of torch. The C++ module provides it, or else Python.

use std::any::Any;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rankgroups_core::checkin::Epoch;

use crate::abi::Progress;

/// Of a long message, in characters. NCCL's errors give their cause last.
const KEPT_AT_EACH_END: usize = 300;

/// An exception.
pub struct Fault {
    /// As Python names it.
    pub class: String,
    pub message: String,
    /// Whether it is of a kind that no failing store or network raises.
    pub is_foreign: bool,
    /// The exception itself, for the caller.
    pub raised: Box<dyn Any + Send + Sync>,
}

impl Fault {
    pub(crate) fn first_line(&self) -> String {
        self.message.lines().next().unwrap_or_default().into()
    }

    pub(crate) fn is_tls_refusal(&self) -> bool {
        self.class == "DistStoreError" && self.first_line().contains("TLS")
    }
}

/// An exception in one line, for peers.
pub fn summary(class: &str, message: &str) -> String {
    let end = message.find("\nException raised from");
    let words = Vec::from_iter(message[..end.unwrap_or(message.len())].split_whitespace());
    let mut text = Vec::from_iter(words.join(" ").chars());
    if text.len() > 2 * KEPT_AT_EACH_END {
        let middle = KEPT_AT_EACH_END..text.len() - KEPT_AT_EACH_END;
        text.splice(middle, " ... ".chars());
    }
    match text.is_empty() {
        true => class.into(),
        false => format!("{class}: {}", String::from_iter(text)),
    }
}

/// The methods of `c10d::Store`.
#[derive(Debug, Clone, Copy)]
pub enum Query<'a> {
    Set(&'a str, &'a [u8]),
    Append(&'a str, &'a [u8]),
    /// The key, the expected value and the desired one.
    CompareSet(&'a str, &'a [u8], &'a [u8]),
    Add(&'a str, i64),
    Delete(&'a str),
    Check(&'a [String]),
    Wait(&'a [String], Duration),
    MultiGet(&'a [String]),
    /// The answer is in milliseconds.
    Timeout,
    SetTimeout(Duration),
}

#[derive(Debug, Default)]
pub struct Answer {
    /// A sum, or 1 for true.
    pub number: i64,
    pub values: Vec<Vec<u8>>,
}

pub trait Store: Send + Sync {
    fn ask(&self, query: Query) -> Result<Answer, Fault>;
    /// Another connection to the same server.
    fn reconnect(&self) -> Result<Arc<dyn Store>, Fault>;
    fn as_any(&self) -> &dyn Any;
}

pub enum Opening<'a> {
    Tcp {
        /// Numeric.
        address: &'a str,
        port: u16,
        serves: bool,
        /// A server without one shares the server that this process already runs on that port.
        listener: Option<OwnedFd>,
        /// Whether a client tells the server that it has come, as one of torch's rendezvous would.
        is_counted: bool,
        use_libuv: bool,
        timeout: Duration,
    },
    File {
        path: &'a Path,
        world_size: u32,
    },
}

pub trait Opener: Send + Sync {
    /// With a `prefix`, every key lies under that.
    fn open(&self, opening: Opening, prefix: Option<&str>) -> Result<Arc<dyn Store>, Fault>;
    /// Whether it opens a `TCPStore` without a reverse DNS query.
    fn avoids_look_ups(&self) -> bool;
}

/// Where a call's members have met.
pub struct Rendezvous<'a> {
    pub epoch: Epoch,
    /// A connection that is not otherwise in use, and its address for messages.
    pub store: &'a dyn Store,
    pub store_name: &'a str,
    /// The job's own store, which the groups are given.
    pub home: &'a dyn Store,
    /// Per step, the store for NCCL's ids.
    pub ids: Vec<&'a dyn Store>,
    /// The peers'.
    pub addresses: &'a [Vec<u8>],
    pub progress: &'a Arc<Progress>,
}

/// Builds one call's groups.
pub trait Engine: Send + Sync {
    /// Does what needs no peer, in place of what it did for an earlier attempt. Returns this rank's
    /// addresses: those of eager groups, and those of on-demand ones.
    fn prepare(&self, address: &str) -> Result<Vec<Vec<u8>>, Fault>;
    /// Blocks for the other members. Returns the keys that it has written for them.
    fn connect(&self, rendezvous: Rendezvous) -> Result<Vec<String>, Fault>;
}
