//! The plugin through UCT and UCP, on the software device. See docs/testing.md.

mod harness;

mod applications;
mod churn;
mod cost;
mod descriptors;
mod engine;
mod failure;
mod gpu;
mod hostile;
mod identity;
mod limits;
mod loading;
mod messages;
mod nic;
mod nodes;
mod ordering;
mod pending;
mod pressure;
mod rails;
mod recovery;
mod rma;
mod scatter;
mod settings;
mod teardown;
mod threads;
mod wakeup;
mod zero_copy;
