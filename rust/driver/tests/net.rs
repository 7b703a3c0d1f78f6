//! Probes, on loopback.

use std::io::ErrorKind;
use std::net::TcpListener;
use std::time::Duration;

use rankgroups_driver::net;

#[test]
fn a_probe_tells_closed_ports_from_open_ones() {
    let [open, closed] = [(); 2].map(|()| net::open_liveness_port("127.0.0.1".into()).unwrap());
    drop::<TcpListener>(closed.0);
    let answers = net::listening(&[open.1, closed.1], Duration::from_secs(5));
    assert_eq!(answers, [Some(true), Some(false)]);
}

#[test]
fn a_store_that_opens_between_two_probes_is_taken_at_its_first_address() {
    let mut answers = [Err(ErrorKind::ConnectionRefused.into()), Ok(()), Ok(())].into_iter();
    let addresses = ["127.0.0.1".into(), "::1".into()];
    let found = net::first_listening(&addresses, |_| answers.next().unwrap());
    assert_eq!(found.unwrap(), "127.0.0.1");
}
