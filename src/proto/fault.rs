//! Why an operation or an endpoint failed, and what to tell the user.

use std::fmt;

use efa_io::cq::status;

use super::address::Identity;
use super::atomic::Denial;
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
    /// A request timed out with this status.
    Timeout {
        /// The device status.
        code: u8,
        /// An earlier packet did get through.
        answered_before: bool,
    },
    /// The peer does not know the connection, or its queue pair number has another owner.
    Forgotten,
    /// The peer's device takes more packets than its queue holds, and no answer comes.
    Unheard,
    /// The peer did not carry out an atomic operation.
    Atomic(Denial),
    /// The device stopped the queue pair under an RDMA, and it has been restarted.
    Interrupted,
    /// The device has stopped the queue pair for good.
    Stopped,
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
    /// A ping found the peer gone while the endpoint had nothing under way, so nothing is lost.
    pub was_idle: bool,
}

impl Cause {
    /// The status for the endpoint's operations and its error callback.
    pub fn error(self) -> Error {
        match self {
            Self::ConnectTimeout
            | Self::Invalidated
            | Self::Timeout { .. }
            | Self::Forgotten
            | Self::Unheard
            | Self::Completion(status::REMOTE_BAD_QP) => Error::PeerLost,
            Self::Atomic(_)
            | Self::Completion(
                status::REMOTE_BAD_KEY..=status::UNREACHABLE | status::REMOTE_FEATURE_MISMATCH,
            ) => Error::Rejected,
            Self::Completion(_) | Self::Interrupted | Self::Stopped => Error::Local,
        }
    }

    /// Whether peers that come and go bring this about, so that it needs nobody's attention.
    pub fn is_routine(self) -> bool {
        use status::{REMOTE_BAD_QP, REMOTE_RESET, REMOTE_UNKNOWN_PEER};
        matches!(
            self,
            Self::Invalidated
                | Self::Forgotten
                | Self::Unheard
                | Self::Timeout { answered_before: true, .. }
                | Self::Completion(REMOTE_RESET | REMOTE_BAD_QP | REMOTE_UNKNOWN_PEER)
        )
    }

    /// For a request that completed with `code`.
    pub(super) fn of_completion(code: u8, answered_before: bool) -> Self {
        if is_timeout(code) { Self::Timeout { code, answered_before } } else { Self::Completion(code) }
    }
}

/// Whether `code` says that no answer came. Devices differ in which of the two they give.
pub(super) fn is_timeout(code: u8) -> bool {
    matches!(code, status::UNRESPONSIVE | status::UNREACHABLE)
}

/// Whether `code` blames the memory that a request names, and so says nothing about the peer.
pub(super) fn blames_request(code: u8) -> bool {
    matches!(code, status::FLUSHED | status::LOCAL_BAD_KEY | status::LOCAL_TOO_LONG | status::REMOTE_BAD_KEY)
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
            Self::Timeout { code, answered_before: true } => write!(f, "the peer stopped answering; check the peer process, its host and its device (EFA status {code})"),
            Self::Timeout { code, answered_before: false } => write!(
                f,
                "the peer never answered; check that it is running, that the security group allows all traffic to and \
                 from itself, inbound and outbound, and that both hosts are in one zone and VPC (EFA status {code})"
            ),
            Self::Forgotten => f.write_str("the peer does not know this connection: it has exited or restarted; connect to its new address"),
            Self::Unheard => f.write_str(
                "the peer's device takes packets, but no answer comes: the peer has restarted, or its log says that it is \
                 out of address handles; connect to its present address",
            ),
            Self::Atomic(denial) => write!(f, "the peer refused an atomic operation: {denial}"),
            Self::Interrupted => f.write_str("the device stopped the queue pair during a put or get; see the kernel log, and create a new endpoint"),
            Self::Stopped => f.write_str("the device has stopped the queue pair for good; see the kernel log, and restart the worker"),
            Self::Invalidated => f.write_str("the application invalidated the endpoint"),
        }
    }
}

fn explain(code: u8) -> &'static str {
    match code {
        status::FLUSHED => {
            "the device flushed the request; keep its buffer registered until it completes, and see the kernel log"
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
        status::REMOTE_UNKNOWN_PEER => {
            "the peer has no address handle for this device: it closed or lost the connection; create a new endpoint"
        }
        status::REMOTE_FEATURE_MISMATCH => {
            "the peer lacks a feature that the request needs; compare `ucx-srd doctor` on both hosts"
        }
        _ => "the device reports an undefined error; see the kernel log",
    }
}
