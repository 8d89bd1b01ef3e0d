//! The bytes that an EFA device and its driver exchange through the rings.
//!
//! The plugin's engine writes these layouts and the software device reads them. Fields are
//! little-endian and reserved bits are zero.
#![no_std]
#![forbid(unsafe_code)]

#[cfg(not(target_endian = "little"))]
compile_error!("EFA hosts are little-endian, and so are these layouts");

pub mod cq;
pub mod rq;
pub mod sq;
pub mod wqe;

/// The bits of a local key that a descriptor holds.
pub const LKEY_MASK: u32 = 0x00ff_ffff;
