//! Light ranks: thousands to a process, each with real connections to real `TCPStore` servers.
//!
//! They run the real check-in, or replay stock torch's requests, and build no communicator. All
//! stores are on 127.0.0.1.

mod crowd;
mod driver;
mod links;
mod wire;

pub use crowd::{Crowd, Ending, Site};
pub use links::Load;
