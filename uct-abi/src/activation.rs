//! A message that UCP takes and ignores, which is the same in every known release.
//!
//! UCP polls an interface only once a message has come through it. Until then each completion costs an
//! interrupt. This is the acknowledgement of an emulated put, for an endpoint that does not exist.

/// `UCP_AM_ID_CMPL`, which has a handler in every context with atomics.
pub const ID: u8 = 22;
/// The endpoint's id. An odd one is looked up and not followed, and they count up from 1.
pub const PAYLOAD: u64 = u64::MAX;
