//! Registered memory, and the five RMA operations of UCT.

use super::*;
use serde::{Deserialize, Serialize};
use std::ops::{Deref, Range};
use ucx_client::uct::{Ep, Region, Rkey};

/// What a peer needs in order to reach a buffer.
#[derive(Clone, Serialize, Deserialize)]
pub struct Key {
    pub address: u64,
    pub packed: Vec<u8>,
}

/// An unpacked `Key`.
pub struct Remote {
    pub address: u64,
    pub rkey: Rkey,
}

impl Key {
    pub fn unpack(&self, node: &Node) -> Remote {
        Remote { address: self.address, rkey: node.md().unpack(&self.packed).unwrap() }
    }
}

pub struct Window(pub Region);

impl Deref for Window {
    type Target = Region;

    fn deref(&self) -> &Region {
        &self.0
    }
}

impl Window {
    pub fn new(node: &Node, buffer: &Buffer) -> Self {
        Self(node.md().register(buffer).unwrap())
    }

    pub fn key(&self) -> Key {
        Key { address: self.buffer().address(), packed: self.pack().unwrap() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rma {
    PutShort,
    PutBcopy,
    PutZcopy,
    GetBcopy,
    GetZcopy,
}

impl Rma {
    pub const ALL: [Self; 5] =
        [Self::PutShort, Self::PutBcopy, Self::PutZcopy, Self::GetBcopy, Self::GetZcopy];

    /// The operations that the interface advertises.
    pub fn offered(node: &Node) -> Vec<Self> {
        Self::ALL.into_iter().filter(|operation| operation.limit(node).is_some()).collect()
    }

    pub fn is_put(self) -> bool {
        matches!(self, Self::PutShort | Self::PutBcopy | Self::PutZcopy)
    }

    /// The longest transfer, if the interface advertises the operation.
    pub fn limit(self, node: &Node) -> Option<usize> {
        let cap = node.attr().cap;
        let (flag, limit) = match self {
            Self::PutShort => (sys::UCT_IFACE_FLAG_PUT_SHORT, cap.put.max_short),
            Self::PutBcopy => (sys::UCT_IFACE_FLAG_PUT_BCOPY, cap.put.max_bcopy),
            Self::PutZcopy => (sys::UCT_IFACE_FLAG_PUT_ZCOPY, cap.put.max_zcopy),
            Self::GetBcopy => (sys::UCT_IFACE_FLAG_GET_BCOPY, cap.get.max_bcopy),
            Self::GetZcopy => (sys::UCT_IFACE_FLAG_GET_ZCOPY, cap.get.max_zcopy),
        };
        (cap.flags & flag != 0).then_some(limit)
    }

    /// Tries to move a range between `local` and the same range of `remote`.
    pub fn try_post(
        self,
        ep: &Ep,
        local: &Region,
        remote: &Remote,
        range: Range<usize>,
        done: Option<&Completion>,
    ) -> Status {
        let (address, rkey, iov) =
            (remote.address + range.start as u64, &remote.rkey, local.iov(range.clone()));
        let bytes = || uncounted(|| local.buffer().read(range));
        match self {
            Self::PutShort => ep.put_short(&bytes(), address, rkey),
            Self::PutBcopy => ep.put_bcopy(&bytes(), address, rkey),
            Self::PutZcopy => ep.put_zcopy(&[iov], address, rkey, done),
            Self::GetBcopy => ep.get_bcopy(iov, address, rkey, done),
            Self::GetZcopy => ep.get_zcopy(&[iov], address, rkey, done),
        }
    }
}

/// Two interfaces, an endpoint from `a` to `b`, and a buffer of distinct bytes on each side.
pub struct Rig {
    pub ep: Sender,
    pub remote: Remote,
    pub local: Window,
    pub target: Window,
    pub a: Node,
    pub b: Node,
}

impl Rig {
    /// Nothing has been sent yet.
    pub fn cold(len: usize) -> Self {
        let (a, b) = (Node::new(0), Node::new(1));
        let (local, target) = (Window::new(&a, &patterned(1, len)), Window::new(&b, &patterned(2, len)));
        Self { ep: a.sender(&b.address(), 0), remote: target.key().unpack(&a), local, target, a, b }
    }

    /// The connection is established.
    pub fn new(len: usize) -> Self {
        let rig = Self::cold(len);
        rig.ep.send(1);
        rig.b.catch_up(&rig.ep);
        settle();
        rig
    }

    pub fn try_post(&self, operation: Rma, range: Range<usize>, done: Option<&Completion>) -> Status {
        operation.try_post(&self.ep, &self.local, &self.remote, range, done)
    }

    #[track_caller]
    pub fn post(&self, operation: Rma, range: Range<usize>, done: Option<&Completion>) {
        post(|| self.try_post(operation, range.clone(), done));
    }

    #[track_caller]
    pub fn expect_equal(&self, range: Range<usize>) {
        expect_bytes(&self.target.buffer().read(range.clone()), &self.local.buffer().read(range));
    }
}
