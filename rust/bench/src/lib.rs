//! Simulated ranks: thousands to a process, each with real connections to real `TCPStore` servers.
//!
//! They run the real check-in, or replay stock torch's requests, and build no communicator. All
//! stores are on 127.0.0.1.

mod driver;
mod links;
mod python;
mod ranks;
mod wire;

use ranks::{Ending, SimulatedRanks, Site};
