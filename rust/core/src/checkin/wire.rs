//! The values in the store. Each is a checksummed frame, so a damaged one is only an error.

use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::resumption::{Resumption, Survivor};
use super::{Epoch, Failure, FailureKind, Identity, Origin, Port, Server, Slowest};
use crate::Rank;
use crate::exchange::AddressSet;

/// Changes with the protocol, so that different releases refuse each other.
const MAGIC: &[u8; 4] = b"RGvA";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Head {
    pub epoch: Epoch,
    /// The epoch that this one replaced, and must sweep away.
    pub previous: Option<Epoch>,
    pub size: u32,
    pub digest: u128,
    pub leader: Identity,
    pub origin: Origin,
    /// How often the leader shows a sign of life while it waits.
    pub poll_interval: Duration,
    /// Whether the leader waits for its members to leave after a commit.
    pub leaves_last: bool,
    pub commits: bool,
}

/// The first frame under a decision's key counts; more may have been appended.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Decision {
    Go(Box<Go>),
    Commit,
    Fail(Failure),
    /// The head has moved on. This is also what wakes a waiter on any other key.
    Superseded,
}

pub(super) type Addresses = Vec<(AddressSet, ByteBuf)>;

/// What comes with *go*.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Go {
    /// What a quick check-in has no head for: the leader, the poll interval and whether the call commits.
    pub lead: Option<(Identity, Duration, bool)>,
    /// By ascending rank, those that members have put on the roster.
    pub addresses: Vec<(Rank, Addresses)>,
    pub servers: Vec<Server>,
    pub slowest: Option<Slowest>,
    pub resumption: Option<Resumption>,
}

impl Go {
    pub fn take(&mut self, set: AddressSet, rank: Rank) -> Option<Vec<u8>> {
        let index = self.addresses.binary_search_by_key(&rank, |each| each.0);
        let mut own = self.addresses[index.ok()?].1.iter_mut();
        let (_, value) = own.find(|each| each.0 == set)?;
        Some(std::mem::take(value).into_vec())
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Record {
    pub rank: Rank,
    pub identity: Identity,
    /// By its wall clock.
    pub started: Duration,
    pub deadline: Duration,
    pub digest: u128,
    /// Only if it is not the leader's.
    pub origin: Option<Origin>,
    /// Why this member cannot go on.
    pub failure: Option<String>,
    pub addresses: Addresses,
    pub serves: Option<Port>,
    pub survivor: Option<Survivor>,
}

/// What members append to the roster.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum RosterEntry {
    Arrived(Box<Record>),
    Note(Rank, Note),
}

/// Where a member is. It says so only when the call is slow or fails.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Note {
    AwaitingGo,
    Connecting(Option<Position>),
    Connected,
    Failed(ConnectError),
}

/// Why a member could not connect.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct ConnectError {
    pub reason: String,
    /// The title of the step that it was in.
    pub step: Option<String>,
}

/// The step that a member is in. Steps go by a digest of their names.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Position {
    pub step: u64,
    pub title: String,
    /// Its next steps.
    pub ahead: Vec<u64>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Awaited {
    pub at: Duration,
    pub awaited: String,
    pub first_awaited: Rank,
}

/// Left by a rank whose check-in is slow, for the diagnoses of other calls.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Status {
    /// The head key of its call, and the epoch that it found there.
    pub place: (String, Option<Epoch>),
    pub subject: String,
    pub host: String,
    pub pid: u32,
    /// Nobody in particular, once it is connecting.
    pub awaits: Option<Rank>,
    /// By the writer's wall clock. A waiting rank renews its status at every poll interval.
    pub written: Duration,
}

/// Lists a slow call for those who look from outside.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Waiter {
    pub head_key: String,
    /// None while its leader has opened no attempt.
    pub epoch: Option<Epoch>,
    pub subject: String,
    pub rank: Rank,
    pub identity: Identity,
    pub leader: Rank,
    pub size: u32,
    /// As runs. Only a few of a call's waiters list them.
    pub members: Option<Vec<(Rank, Rank)>>,
    /// The launcher's list, from the same few that give the members.
    pub listed_hosts: Option<Vec<String>>,
    pub started: Duration,
    pub deadline: Duration,
}

pub(crate) fn encode(value: &impl Serialize) -> Vec<u8> {
    let body = postcard::to_allocvec(value).expect("wire types are plain data");
    let length = (body.len() as u32).to_le_bytes();
    [
        MAGIC,
        &length,
        &crc32fast::hash(&body).to_le_bytes(),
        &body[..],
    ]
    .concat()
}

/// The first frame of `bytes`.
pub(crate) fn decode<T: DeserializeOwned>(key: &str, mut bytes: &[u8]) -> Result<T, Failure> {
    take(&mut bytes).ok_or_else(|| damaged(key))
}

pub(super) fn decode_all<T: DeserializeOwned>(
    key: &str,
    mut bytes: &[u8],
) -> Result<Vec<T>, Failure> {
    let mut values = Vec::new();
    while !bytes.is_empty() {
        values.push(take(&mut bytes).ok_or_else(|| damaged(key))?);
    }
    Ok(values)
}

fn take<T: DeserializeOwned>(bytes: &mut &[u8]) -> Option<T> {
    let (length, rest) = bytes.strip_prefix(MAGIC)?.split_first_chunk()?;
    let (checksum, rest) = rest.split_first_chunk()?;
    let (body, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
    *bytes = rest;
    let intact = crc32fast::hash(body) == u32::from_le_bytes(*checksum);
    intact.then(|| postcard::from_bytes(body).ok())?
}

pub(super) fn damaged(key: &str) -> Failure {
    Failure::new(
        FailureKind::PeerFailed,
        format!(
            "the store holds a truncated or foreign value under {key:?}, perhaps from another \
             release of rankgroups.\n  Run one release on every rank, on a store that nothing \
             else has written that key to."
        ),
    )
}
