//! Tests of the software device, through stock rdma-core.

mod checks;
mod choices;
mod clients;
mod events;
mod faults;
mod features;
mod harness;
mod memory;
mod port;
mod processes;
mod scale;
mod stopping;
mod threads;
mod traffic;
