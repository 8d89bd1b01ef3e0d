//! The sender's procedures. Each module calls only those listed before it:
//! `packet`, `seal`, `ending`, `upkeep`, `admission`, `join`, and then the host's operations,
//! `completion` and `news`.

mod admission;
mod atomic;
mod completion;
mod ending;
mod endpoints;
#[cfg(test)]
mod inspect;
mod join;
mod message;
mod news;
mod ordering;
mod packet;
mod pending;
mod rma;
mod seal;
mod upkeep;
