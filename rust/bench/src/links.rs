//! A rank's connections to the stores, and the count of what goes over them.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::net::Ipv4Addr;
use std::rc::Rc;

use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::sync::{Mutex, OnceCell, Semaphore};

use crate::wire::{Answer, Query};

/// More at once, from all processes, would overflow a server's backlog and be retried a second later.
const DIALS_AT_ONCE: usize = 32;

/// What a rank has asked of one store.
#[derive(Debug, Clone, Copy, Default)]
pub struct Load {
    pub connections: u64,
    pub requests: u64,
    pub round_trips: u64,
    /// In both directions, without TCP's headers.
    pub bytes: u64,
}

/// It carries one request at a time, as torch's client does.
type Connection = Mutex<TcpStream>;

/// What the ranks of a process have in common.
pub struct Shared {
    dials: Semaphore,
    /// Their second connections to the job's store. With fewer than ranks, some share one.
    seconds: Vec<OnceCell<Connection>>,
}

impl Shared {
    pub fn new(second_connections: usize) -> Self {
        Self {
            dials: Semaphore::new(DIALS_AT_ONCE),
            seconds: Vec::from_iter((0..second_connections.max(1)).map(|_| OnceCell::new())),
        }
    }
}

pub struct Links {
    /// The rank's place in its process.
    index: usize,
    shared: Rc<Shared>,
    /// By port. Each is opened at first need, and then kept.
    open: RefCell<BTreeMap<u16, Rc<Connection>>>,
    has_second: OnceCell<()>,
    pub loads: RefCell<BTreeMap<u16, Load>>,
}

impl Links {
    pub fn new(index: usize, shared: Rc<Shared>) -> Self {
        Self {
            index,
            shared,
            open: RefCell::default(),
            has_second: OnceCell::new(),
            loads: RefCell::default(),
        }
    }

    /// Returns the answer, or the last of several values.
    pub async fn ask(&self, port: u16, query: Query) -> io::Result<Vec<u8>> {
        let known = self.open.borrow().get(&port).cloned();
        let connection = match known {
            Some(connection) => connection,
            None => {
                let connection = Rc::new(self.dial(port).await?);
                self.open.borrow_mut().insert(port, connection.clone());
                connection
            }
        };
        self.send(port, &connection, query).await
    }

    /// For a rank whose first connection to the job's store is blocked in a wait.
    pub async fn ask_aside(&self, port: u16, query: Query) -> io::Result<Vec<u8>> {
        let seconds = &self.shared.seconds;
        let cell = &seconds[self.index % seconds.len()];
        let mut dialled = false;
        let dial = || {
            dialled = true;
            self.dial(port)
        };
        let connection = cell.get_or_try_init(dial).await?;
        // One that shares still pays for a handshake.
        if self.has_second.set(()).is_ok() && !dialled {
            self.send(port, connection, Query::ping()).await?;
        }
        self.send(port, connection, query).await
    }

    async fn dial(&self, port: u16) -> io::Result<Connection> {
        let _turn = self.shared.dials.acquire().await;
        let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await?;
        stream.set_nodelay(true)?;
        // Closed connections would otherwise hold their ports into the next trial.
        stream.set_zero_linger()?;
        self.loads.borrow_mut().entry(port).or_default().connections += 1;
        let connection = Mutex::new(stream);
        for query in [Query::validate(), Query::ping()] {
            self.send(port, &connection, query).await?;
        }
        Ok(connection)
    }

    async fn send(&self, port: u16, connection: &Connection, query: Query) -> io::Result<Vec<u8>> {
        let Query { bytes, answer } = query;
        let (mut stream, sent) = (connection.lock().await, bytes.len());
        stream.write_all(&bytes).await?;
        drop(bytes);
        let (value, received) = receive(&mut stream, answer).await?;
        let mut loads = self.loads.borrow_mut();
        let load = loads.entry(port).or_default();
        load.requests += 1;
        load.round_trips += u64::from(answer != Answer::Nothing);
        load.bytes += (sent + received) as u64;
        Ok(value)
    }
}

/// The last value of the answer, and the length of all of it.
async fn receive(stream: &mut TcpStream, answer: Answer) -> io::Result<(Vec<u8>, usize)> {
    let mut value = Vec::new();
    let mut received = 0;
    match answer {
        Answer::Nothing => {}
        Answer::Fixed(length) => {
            value.resize(length, 0);
            received = stream.read_exact(&mut value).await?;
        }
        Answer::Values(count) => {
            let mut reader = BufReader::new(stream);
            for _ in 0..count {
                let mut length = [0; 8];
                received += reader.read_exact(&mut length).await?;
                value.resize(u64::from_ne_bytes(length) as usize, 0);
                received += reader.read_exact(&mut value).await?;
            }
        }
    }
    Ok((value, received))
}
