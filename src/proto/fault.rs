//! Why an operation or an endpoint failed, and what to tell the user.

use std::fmt;

use efa_io::cq::status;

use super::address::Identity;
use super::ids::EndpointId;

/// How an operation ended.
pub type Status = Result<(), Error>;

/// The kinds of failure that a host tells apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    /// The host cancelled the operation or destroyed its endpoint.
    Canceled,
    /// The peer is gone or does not answer.
    PeerLost,
    /// The peer refused the request.
    Rejected,
    /// The local device refused the request.
    Local,
}

/// What made an endpoint fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// A request completed with this device status.
    Completion(u8),
    /// The peer's device answers, but its process did not in the time allowed.
    ConnectTimeout,
    /// The host asked for it.
    Invalidated,
}

/// The failure of one endpoint, reported once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Failure {
    /// The endpoint.
    pub endpoint: EndpointId,
    /// Its peer.
    pub peer: Identity,
    /// What happened.
    pub cause: Cause,
    /// Another endpoint has been told of the same event.
    pub repeat: bool,
}

impl Cause {
    /// The status for the endpoint's operations and its error callback.
    pub fn error(self) -> Error {
        match self {
            Self::ConnectTimeout
            | Self::Invalidated
            | Self::Completion(status::REMOTE_BAD_QP | status::UNRESPONSIVE | status::UNREACHABLE) => {
                Error::PeerLost
            }
            Self::Completion(
                status::REMOTE_BAD_KEY..=status::UNREACHABLE | status::REMOTE_FEATURE_MISMATCH,
            ) => Error::Rejected,
            Self::Completion(_) => Error::Local,
        }
    }

    /// Whether peers that come and go bring this about, so that it needs nobody's attention.
    pub fn is_routine(self) -> bool {
        use status::{REMOTE_BAD_QP, REMOTE_RESET, REMOTE_UNKNOWN_PEER, UNRESPONSIVE};
        matches!(
            self,
            Self::Invalidated
                | Self::Completion(REMOTE_RESET | REMOTE_BAD_QP | UNRESPONSIVE | REMOTE_UNKNOWN_PEER)
        )
    }
}

/// Whether `code` blames the memory that a request names, and so says nothing about the peer.
pub(super) fn blames_request(code: u8) -> bool {
    matches!(code, status::LOCAL_BAD_KEY | status::LOCAL_TOO_LONG | status::REMOTE_BAD_KEY)
}

/// Whether `code` proves that the peer's queue pair no longer exists.
pub(super) fn proves_exit(code: u8) -> bool {
    matches!(code, status::REMOTE_RESET | status::REMOTE_BAD_QP)
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Completion(code) => write!(f, "{} (EFA status {code})", explain(code)),
            Self::ConnectTimeout => f.write_str(
                "the peer never answered within UCX_SRD_CONNECT_TIMEOUT; check that it calls progress and that the \
                 security group allows all traffic to and from itself, or raise the timeout",
            ),
            Self::Invalidated => f.write_str("the application invalidated the endpoint"),
        }
    }
}

fn explain(code: u8) -> &'static str {
    match code {
        status::FLUSHED => {
            "the queue pair is in error; see the earlier message and the kernel log, and restart the worker"
        }
        status::LOCAL_QP_ERROR => "the device reports an internal error; see the kernel log",
        status::LOCAL_UNSUPPORTED => {
            "the device does not support the operation; unset UCX_SRD_INLINE_SIZE, and report the output of \
             `ucx-srd doctor`"
        }
        status::LOCAL_BAD_AH => {
            "the device does not know the peer's address handle; report this as a plugin bug"
        }
        status::LOCAL_BAD_KEY => {
            "the local buffer is not registered as the operation needs; keep it registered until the operation completes"
        }
        status::LOCAL_TOO_LONG => {
            "the request is longer than the device allows; keep to the limits in `ucx_info -d`"
        }
        status::REMOTE_BAD_KEY => {
            "the remote key is wrong or stale, or the range is outside the remote region; keep the remote buffer \
             registered, and use its current key"
        }
        status::REMOTE_RESET => {
            "the peer reset the connection: it closed or restarted; connect to its new address"
        }
        status::REMOTE_BAD_QP => {
            "the peer's queue pair is gone: the peer process has most likely exited; check its log, and connect to its \
             new address"
        }
        status::REMOTE_NOT_READY => "the peer has no receive posted; check that it calls progress",
        status::REMOTE_TOO_SHORT => "the peer's receive buffer is too short; lower UCX_SRD_SEG_SIZE",
        status::REMOTE_BAD_RESPONSE => {
            "the peer's device gave an unexpected response; see the kernel log on both hosts"
        }
        status::UNRESPONSIVE => {
            "the peer stopped answering; check the peer process, its host and its device (if it never answered, the \
             security group)"
        }
        status::REMOTE_UNKNOWN_PEER => {
            "the peer has no address handle for this device: it closed or lost the connection; create a new endpoint"
        }
        status::UNREACHABLE => {
            "the peer never answered; the security group must allow all traffic to and from itself, inbound and \
             outbound, and both hosts must be in one zone and VPC"
        }
        status::REMOTE_FEATURE_MISMATCH => {
            "the peer lacks a feature that the request needs; compare `ucx-srd doctor` on both hosts"
        }
        _ => "the device reports an undefined error; see the kernel log",
    }
}
