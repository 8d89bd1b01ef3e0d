//! The plugin through UCT and UCP, on the software device. See docs/testing.md.

mod harness;

mod applications;
mod background;
mod choices;
mod churn;
mod cost;
mod descriptors;
mod engine;
mod failure;
mod gpu;
mod hostile;
mod identity;
mod joining;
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
mod registration;
mod rma;
mod rollout;
mod scatter;
mod settings;
mod teardown;
mod threads;
mod unhandled;
mod unkind;
mod wakeup;
mod zero_copy;
