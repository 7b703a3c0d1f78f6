use std::io;
use std::time::Duration;

use pyo3::prelude::*;
use rankgroups_driver::{net, sys};

#[pyfunction]
pub fn source_for(py: Python, host: &str) -> io::Result<String> {
    py.detach(|| net::source_for(&net::resolve(host)?[0]))
}

#[pyfunction]
pub fn first_listening(py: Python, host: &str, port: u16, seconds: f64) -> io::Result<String> {
    let probe = |address: &str| net::probe(address, port, Duration::from_secs_f64(seconds));
    py.detach(|| net::first_listening(&net::resolve(host)?, probe).cloned())
}

#[pyfunction]
pub fn may_be_one_host(py: Python, first: &str, second: &str) -> bool {
    py.detach(|| net::may_be_one_host(first, second))
}

#[pyfunction]
pub fn torchs_address(py: Python) -> Option<String> {
    py.detach(net::torchs_address)
}

#[pyfunction]
pub fn is_loopback(address: &str) -> bool {
    net::is_loopback(address)
}

#[pyfunction]
pub fn ipv4_of(interface: &str) -> Option<String> {
    sys::ipv4_of(interface).map(|address| address.to_string())
}
