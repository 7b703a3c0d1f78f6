//! Plain sockets: resolving, listening, probing, and finding the local end of a route.
//!
//! Addresses are text, as torch and gloo take them. A link-local one ends in `%` and its interface.

use std::io::{self, ErrorKind};
use std::net::{
    IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs, UdpSocket,
};
use std::time::{Duration, Instant};

use rankgroups_core::checkin::Port;
use socket2::{Domain, SockRef, Socket, Type};

use crate::sys;

/// The receive timeout by which a forked child knows a socket of ours: the C++'s `kForever`.
const MARK: Duration = Duration::from_secs(365 * 24 * 3600 + 17);

fn parse(address: &str) -> Option<IpAddr> {
    address.split('%').next()?.parse().ok()
}

fn target(address: &str, port: u16) -> io::Result<SocketAddr> {
    let found = (address, port).to_socket_addrs()?.next();
    found.ok_or_else(|| ErrorKind::AddrNotAvailable.into())
}

pub fn is_numeric(host: &str) -> bool {
    parse(host).is_some()
}

pub fn is_loopback(address: &str) -> bool {
    parse(address).is_some_and(|address| address.to_canonical().is_loopback())
}

/// In the resolver's order.
fn look_up(host: &str) -> io::Result<impl Iterator<Item = String>> {
    Ok((host, 0)
        .to_socket_addrs()?
        .map(|found| found.ip().to_string()))
}

/// At least one address. IPv4 comes first, so that all ranks settle on the same family.
pub fn resolve(host: &str) -> io::Result<Vec<String>> {
    if is_numeric(host) {
        return Ok(vec![host.into()]);
    }
    if host == "localhost" {
        return Ok(vec!["127.0.0.1".into(), "::1".into()]);
    }
    let mut addresses = Vec::new();
    for address in look_up(host)? {
        if !addresses.contains(&address) {
            addresses.push(address);
        }
    }
    addresses.sort_by_key(|address| address.contains(':'));
    match addresses.is_empty() {
        true => Err(ErrorKind::AddrNotAvailable.into()),
        false => Ok(addresses),
    }
}

pub fn is_local(address: &str) -> bool {
    target(address, 0).and_then(UdpSocket::bind).is_ok()
}

pub fn may_be_one_host(first: &str, second: &str) -> bool {
    let (Ok(ours), Ok(theirs)) = (resolve(first), resolve(second)) else {
        return false;
    };
    ours.iter().any(|own| theirs.contains(own)) || (is_local(&ours[0]) && is_local(&theirs[0]))
}

/// Where torch has gloo listen, unless that is loopback: at the host's own name.
pub fn torchs_address() -> Option<String> {
    let name = sys::host_name()?;
    let address = look_up(&name).ok()?.find(|address| is_local(address));
    address.filter(|address| !is_loopback(address))
}

/// This host's address on the route to `address`. Sends nothing.
pub fn source_for(address: &str) -> io::Result<String> {
    if matches!(address, "127.0.0.1" | "::1") {
        return Ok(address.into());
    }
    let target = target(address, 9)?;
    let route = Socket::new(Domain::for_address(target), Type::DGRAM, None)?;
    route.connect(&target.into())?;
    Ok(UdpSocket::from(route).local_addr()?.ip().to_string())
}

/// At this numeric address, or else everywhere.
pub fn listen(address: Option<&str>, port: u16) -> io::Result<TcpListener> {
    let listen_at = |place: SocketAddr, socket: Socket| {
        socket.set_reuse_address(true)?;
        socket.bind(&place.into())?;
        socket.listen(1 << 20)?;
        Ok(socket.into())
    };
    let new = |place| Socket::new(Domain::for_address(place), Type::STREAM, None);
    let place = match address {
        Some(address) => target(address, port)?,
        None => {
            let everywhere = SocketAddr::from((Ipv6Addr::UNSPECIFIED, port));
            match new(everywhere) {
                Ok(both) if both.set_only_v6(false).is_ok() => return listen_at(everywhere, both),
                _ => (Ipv4Addr::UNSPECIFIED, port).into(),
            }
        }
    };
    listen_at(place, new(place)?)
}

/// A port at this numeric address, which a forked child gives up.
pub fn open_liveness_port(address: String) -> Option<(TcpListener, Port)> {
    let listener = TcpListener::bind((address.as_str(), 0)).ok()?;
    let port = listener.local_addr().ok()?.port();
    SockRef::from(&listener).set_read_timeout(Some(MARK)).ok()?;
    Some((listener, Port { address, port }))
}

/// Makes it non-blocking and prompt, and has a forked child give it up.
pub fn for_polling(socket: TcpStream) -> io::Result<TcpStream> {
    socket.set_read_timeout(Some(MARK))?;
    socket.set_nodelay(true)?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}

/// Fails unless something listens there.
pub fn probe(address: &str, port: u16, timeout: Duration) -> io::Result<()> {
    connect(address, port, timeout).map(drop)
}

pub fn connect(address: &str, port: u16, timeout: Duration) -> io::Result<TcpStream> {
    let connection = TcpStream::connect_timeout(&target(address, port)?, timeout)?;
    if connection.local_addr()? == connection.peer_addr()? {
        // With no listener, TCP can pick the target port as its source and meet itself. A reset
        // frees the port at once for the server.
        SockRef::from(&connection).set_linger(Some(Duration::ZERO))?;
        return Err(ErrorKind::ConnectionRefused.into());
    }
    Ok(connection)
}

/// The first of `addresses` that passes `probe`, or else the first one's error.
pub fn first_listening(
    addresses: &[String],
    mut probe: impl FnMut(&str) -> io::Result<()>,
) -> io::Result<&String> {
    let mut errors: Vec<(&String, io::Error)> = Vec::new();
    for address in addresses {
        let Err(error) = probe(address) else {
            // The server may have come just now, and all ranks must settle on the same address.
            errors.retain(|(_, error)| error.kind() == ErrorKind::ConnectionRefused);
            let earlier = errors.iter().find(|(earlier, _)| probe(earlier).is_ok());
            return Ok(earlier.map_or(address, |(earlier, _)| earlier));
        };
        errors.push((address, error));
    }
    Err(errors.swap_remove(0).1)
}

/// Per port, whether something listens there, if its host says so in time.
pub fn listening(ports: &[Port], timeout: Duration) -> Vec<Option<bool>> {
    let dial = |Port { address, port }: &Port| -> io::Result<Socket> {
        let target = target(address, *port)?;
        let socket = Socket::new(Domain::for_address(target), Type::STREAM, None)?;
        socket.set_nonblocking(true)?;
        match socket.connect(&target.into()) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
            _ => Ok(socket),
        }
    };
    let (dials, deadline) = (
        Vec::from_iter(ports.iter().map(dial)),
        Instant::now() + timeout,
    );
    let await_answer = |dial: io::Result<Socket>| {
        let socket = dial?;
        while socket.peer_addr().is_err() {
            if let Some(error) = socket.take_error()? {
                return Err(error);
            }
            if Instant::now() >= deadline {
                return Err(ErrorKind::TimedOut.into());
            }
            std::thread::sleep(timeout / 100);
        }
        Ok(())
    };
    let meaning = |answer: io::Result<()>| match answer {
        Ok(()) => Some(true),
        Err(error) => (error.kind() == ErrorKind::ConnectionRefused).then_some(false),
    };
    dials.into_iter().map(await_answer).map(meaning).collect()
}

/// Without the error's number.
pub fn describe(error: &io::Error) -> String {
    let text = error.to_string();
    text.split(" (os error").next().unwrap_or_default().into()
}
