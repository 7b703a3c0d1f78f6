//! Runs a member's watch: its sockets, and the thread that serves them.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rankgroups_core::Timing;
use rankgroups_core::checkin::Port;
use rankgroups_core::watch::{Process, Watcher, decode, encode};

use crate::{lock, net, sys};

/// How many connections may be waiting to say who they are.
const MOST_STRANGERS: usize = 64;

/// What a member puts in the store. Whoever dials it must present the nonce.
type Address = (Process, Port, u64);
/// The nonce, the round that the link is for, and who dials.
type Hello = (u64, usize, Process);

#[derive(Default)]
struct Connection {
    socket: Option<TcpStream>,
    read: Vec<u8>,
    unsent: Vec<u8>,
}

impl Connection {
    /// Returns whether it is still open.
    fn fill(&mut self) -> bool {
        let Some(socket) = &self.socket else {
            return true;
        };
        let result = socket.take(1 << 16).read_to_end(&mut self.read);
        result.map_or_else(
            |error| error.kind() == ErrorKind::WouldBlock,
            |count| count > 0,
        )
    }

    /// A peer's end is found by reading, since its last words may still be on their way.
    fn flush(&mut self) {
        if let Some(socket) = self.socket.as_mut().filter(|_| !self.unsent.is_empty()) {
            let count = socket.write(&self.unsent).unwrap_or_default();
            self.unsent.drain(..count);
        }
    }
}

struct State {
    watcher: Watcher,
    links: Vec<Connection>,
}

pub struct Listener {
    socket: TcpListener,
    own: Address,
}

impl Listener {
    pub fn open(own: Process, address: String) -> io::Result<Self> {
        let (socket, port) =
            net::open_liveness_port(address).ok_or_else(io::Error::last_os_error)?;
        socket.set_nonblocking(true)?;
        let own = (own, port, sys::random()?);
        Ok(Self { socket, own })
    }

    pub fn address(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        encode(&self.own, &mut bytes);
        bytes
    }
}

pub struct Watch {
    state: Mutex<State>,
    changed: Condvar,
    began: Instant,
}

impl Watch {
    /// `addresses` are those of the members that this one dials, by round.
    pub fn start(
        listener: Listener,
        addresses: Vec<Vec<u8>>,
        timing: Timing,
    ) -> io::Result<Arc<Self>> {
        let peers = addresses.into_iter().map(|mut own| decode(&mut own)?);
        let peers: Vec<Address> = peers.collect::<Option<_>>().ok_or(ErrorKind::InvalidData)?;
        let dialled = Vec::from_iter(peers.iter().map(|(process, ..)| process.clone()));
        let state = State {
            links: Vec::from_iter((0..2 * peers.len()).map(|_| Connection::default())),
            watcher: Watcher::new(listener.own.0.clone(), dialled, timing),
        };
        let watch = Arc::new(Self {
            state: state.into(),
            changed: Condvar::new(),
            began: Instant::now(),
        });
        let own = watch.clone();
        sys::spawn(move || {
            own.dial(&listener.own.0, peers, timing.connect_store);
            own.serve(listener, timing.linger);
        })?;
        Ok(watch)
    }

    /// Runs a step of the machine, and sends what comes of it.
    pub fn with<T>(&self, step: impl FnOnce(&mut Watcher, Duration) -> T) -> T {
        let mut state = lock(&self.state);
        let result = step(&mut state.watcher, self.began.elapsed());
        self.deliver(state);
        result
    }

    /// Returns whether the condition has come to hold.
    pub fn wait(&self, timeout: Duration, holds: impl Fn(&Watcher) -> bool) -> bool {
        let is_waiting = |state: &mut State| !holds(&state.watcher);
        let waited = (self.changed).wait_timeout_while(lock(&self.state), timeout, is_waiting);
        holds(&waited.unwrap_or_else(PoisonError::into_inner).0.watcher)
    }

    fn deliver(&self, mut guard: MutexGuard<State>) {
        let State { watcher, links } = &mut *guard;
        for (link, message) in watcher.outbox.drain(..) {
            encode(&message, &mut links[link].unsent);
        }
        links.iter_mut().for_each(Connection::flush);
        if watcher.is_over() {
            // This also wakes the thread.
            let sockets = links.iter().filter_map(|link| link.socket.as_ref());
            sockets.for_each(|socket| _ = socket.shutdown(Shutdown::Both));
        }
        if watcher.is_over() || watcher.is_confirmed() {
            drop(guard);
            self.changed.notify_all();
        }
    }

    fn dial(&self, own: &Process, peers: Vec<Address>, timeout: Duration) {
        for (round, (_, Port { address, port }, nonce)) in peers.into_iter().enumerate() {
            let dialled = net::connect(&address, port, timeout).and_then(net::for_polling);
            let mut state = lock(&self.state);
            match dialled {
                Ok(socket) => {
                    let mut hello = Vec::new();
                    encode(&(nonce, round, own), &mut hello);
                    state.links[round].unsent.splice(..0, hello);
                    state.links[round].socket = Some(socket);
                }
                Err(error) => {
                    let (from, why) = (own.rank, net::describe(&error));
                    let text = format!(
                        "has died, or rank {from} cannot reach it at {address}:{port}: {why}"
                    );
                    state
                        .watcher
                        .report(Some(round), &text, self.began.elapsed());
                }
            }
            self.deliver(state);
        }
    }

    fn serve(&self, listener: Listener, linger: Duration) {
        let mut ended = None;
        let mut awaited = lock(&self.state).watcher.rounds();
        let (mut listener, mut strangers) = (Some(listener), Vec::new());
        loop {
            let (mut guard, now) = (lock(&self.state), self.began.elapsed());
            let state = &mut *guard;
            if let Some(listener) = &listener {
                awaited -= admit(listener, &mut strangers, state, now);
            }
            if awaited == 0 {
                (listener, strangers) = (None, Vec::new());
            }
            for (index, link) in state.links.iter_mut().enumerate() {
                let mut is_open = link.fill();
                while let Some(message) = decode(&mut link.read) {
                    match message {
                        Some(message) => state.watcher.receive(index, message, now),
                        None => is_open = false,
                    }
                }
                if !is_open {
                    link.socket = None;
                    state.watcher.lose(index);
                }
            }
            let (next, is_over) = (state.watcher.tick(now), state.watcher.is_over());
            let sockets = state.links.iter().chain(&strangers);
            let sockets = sockets.filter_map(|own| Some(own.socket.as_ref()?.as_raw_fd()));
            let polled =
                Vec::from_iter(sockets.chain(listener.iter().map(|own| own.socket.as_raw_fd())));
            self.deliver(guard);
            // A peer that has yet to be admitted would take a closed port for a death.
            if is_over && (listener.is_none() || now > *ended.get_or_insert(now) + linger) {
                return (lock(&self.state).links.iter_mut()).for_each(|link| link.socket = None);
            }
            sys::await_readable(&polled, next.saturating_sub(self.began.elapsed()));
        }
    }
}

/// Returns how many connections have presented the nonce, and are links from now on.
fn admit(
    listener: &Listener,
    strangers: &mut Vec<Connection>,
    state: &mut State,
    now: Duration,
) -> usize {
    for socket in listener
        .socket
        .incoming()
        .map_while(Result::ok)
        .take(MOST_STRANGERS)
    {
        let socket = net::for_polling(socket).ok();
        strangers.push(Connection {
            socket,
            ..Connection::default()
        });
    }
    let (mut admitted, rounds) = (0, state.watcher.rounds());
    strangers.retain_mut(|stranger| {
        let is_open = stranger.fill();
        let Some(hello) = decode::<Hello>(&mut stranger.read) else {
            return is_open;
        };
        let hello = hello.filter(|(nonce, round, _)| *nonce == listener.own.2 && *round < rounds);
        if let Some((_, round, peer)) =
            hello.filter(|own| state.links[rounds + own.1].socket.is_none())
        {
            let link = &mut state.links[rounds + round];
            (link.socket, link.read) = (stranger.socket.take(), std::mem::take(&mut stranger.read));
            state.watcher.accept(rounds + round, peer, now);
            admitted += 1;
        }
        false
    });
    strangers.drain(..strangers.len().saturating_sub(MOST_STRANGERS));
    admitted
}
