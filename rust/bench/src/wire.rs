//! The requests of torch's `TCPStore`, as bytes. Numbers are in the host's own order.

const VALIDATE: u8 = 0;
const SET: u8 = 1;
const COMPARE_SET: u8 = 2;
const GET: u8 = 3;
const ADD: u8 = 4;
const CHECK: u8 = 5;
const WAIT: u8 = 6;
const DELETE: u8 = 8;
const APPEND: u8 = 9;
const MULTI_GET: u8 = 10;
const PING: u8 = 13;

const MAGIC: u32 = 0x3C85_F7CE;

/// The answer to a check whose keys all exist.
pub const READY: u8 = 0;

/// What the store sends back.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Answer {
    Nothing,
    /// So many bytes.
    Fixed(usize),
    /// So many values, each after its length.
    Values(usize),
}

pub struct Query {
    pub bytes: Vec<u8>,
    pub answer: Answer,
}

impl Query {
    pub fn validate() -> Self {
        Self::new(VALIDATE, Answer::Nothing).raw(&MAGIC.to_ne_bytes())
    }

    pub fn ping() -> Self {
        Self::new(PING, Answer::Fixed(4)).raw(&std::process::id().to_ne_bytes())
    }

    pub fn set(key: &str, value: &[u8]) -> Self {
        Self::new(SET, Answer::Nothing).key(key).value(value)
    }

    pub fn append(key: &str, value: &[u8]) -> Self {
        Self::new(APPEND, Answer::Nothing).key(key).value(value)
    }

    pub fn compare_set(key: &str, expected: &[u8], desired: &[u8]) -> Self {
        let query = Self::new(COMPARE_SET, Answer::Values(1)).key(key);
        query.value(expected).value(desired)
    }

    pub fn get(key: &str) -> Self {
        Self::new(GET, Answer::Values(1)).key(key)
    }

    pub fn multi_get(keys: &[String]) -> Self {
        Self::new(MULTI_GET, Answer::Values(keys.len())).keys(keys)
    }

    pub fn add(key: &str, amount: i64) -> Self {
        let query = Self::new(ADD, Answer::Fixed(8)).key(key);
        query.raw(&amount.to_ne_bytes())
    }

    pub fn check(keys: &[String]) -> Self {
        Self::new(CHECK, Answer::Fixed(1)).keys(keys)
    }

    pub fn wait(keys: &[String]) -> Self {
        Self::new(WAIT, Answer::Fixed(1)).keys(keys)
    }

    pub fn delete(key: &str) -> Self {
        Self::new(DELETE, Answer::Fixed(8)).key(key)
    }

    fn new(kind: u8, answer: Answer) -> Self {
        let bytes = vec![kind];
        Self { bytes, answer }
    }

    fn raw(mut self, bytes: &[u8]) -> Self {
        self.bytes.extend_from_slice(bytes);
        self
    }

    fn length(self, length: usize) -> Self {
        self.raw(&(length as u64).to_ne_bytes())
    }

    fn value(self, value: &[u8]) -> Self {
        self.length(value.len()).raw(value)
    }

    /// torch's client puts a slash before each.
    fn key(self, key: &str) -> Self {
        self.length(key.len() + 1).raw(b"/").raw(key.as_bytes())
    }

    fn keys(self, keys: &[String]) -> Self {
        let counted = self.length(keys.len());
        keys.iter().fold(counted, |query, key| query.key(key))
    }
}
