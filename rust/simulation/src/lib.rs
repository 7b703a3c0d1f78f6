//! Runs the check-in on a simulated clock, for tests and for estimates of a job's cost.

pub mod costs;
mod processes;
mod store;

pub use processes::{Fault, Outage, Simulation, Trace};
pub use store::{Store, Traffic};
