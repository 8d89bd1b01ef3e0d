//! The start of UCP's wireup message, which is the same in every known release.

/// `UCP_AM_ID_WIREUP`.
pub const ID: u8 = 1;
/// The bytes that hold its type and its endpoint's error handling mode.
pub const PREFIX_LEN: usize = 2;

/// The last of the types that set an endpoint up: pre-request, request and reply.
const REPLY: u8 = 2;

/// Whether a message that starts with `prefix` sets up an endpoint with peer error handling.
pub fn expects_peer_errors(prefix: &[u8]) -> bool {
    matches!(prefix, [..=REPLY, 1..=u8::MAX, ..])
}
