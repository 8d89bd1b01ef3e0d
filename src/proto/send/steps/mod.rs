//! The sender's procedures. Each module calls only those listed before it:
//! `packet`, `ending`, `upkeep`, `admission`, and then the host's operations and `completion`.

mod admission;
mod completion;
mod ending;
mod endpoints;
#[cfg(test)]
mod inspect;
mod message;
mod ordering;
mod packet;
mod pending;
mod rma;
mod upkeep;
