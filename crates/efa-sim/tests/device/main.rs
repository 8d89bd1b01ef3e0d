//! Tests of the software device, through stock rdma-core.

mod checks;
mod clients;
mod events;
mod faults;
mod harness;
mod memory;
mod port;
mod processes;
mod traffic;
