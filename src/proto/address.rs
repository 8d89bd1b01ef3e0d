//! Device and interface addresses, and who can reach whom.

use std::fmt;
use std::net::Ipv6Addr;
use std::num::NonZeroU16;

use efa_io::wqe::Rdma;
use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

use super::wire::{self, VERSION};

/// Bytes in a packed device address.
pub const DEVICE_LEN: usize = size_of::<PackedDevice>();
/// The bytes at its start that say whose address it is.
pub const DEVICE_PREFIX_LEN: usize = 3;
/// Bytes in a packed interface address.
pub const INTERFACE_LEN: usize = size_of::<PackedInterface>();
/// The smallest segment: it holds an introduction and the 64 bytes that UCP needs.
pub const MIN_SEGMENT: u16 = 128;

/// First byte of a device address. UCX's built-in transport reads it as "Ethernet, no optional
/// fields", skips 16 bytes and reports the peer as unreachable.
const LEAD: u8 = 0x08;
const MAGIC: u8 = b'S';

/// The address of a device on the fabric.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct Gid(pub [u8; 16]);

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Ipv6Addr::from(self.0).fmt(f)
    }
}

/// One life of a queue pair. Numbers are reused, so the random qkey is part of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Identity {
    /// The device.
    pub gid: Gid,
    /// The queue pair number.
    pub qp: u16,
    /// The qkey.
    pub qkey: u32,
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{}] QP {}", self.gid, self.qp)
    }
}

bitflags::bitflags! {
    /// Kinds of RDMA.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Capabilities: u8 {
        /// RDMA read.
        const READ = Rdma::Read as u8;
        /// RDMA write.
        const WRITE = Rdma::Write as u8;
    }
}

bitflags::bitflags! {
    /// What an interface does beyond what its protocol version demands. Unknown bits are ignored.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Features: u16 {
        /// It carries out atomics.
        const ATOMICS = 1 << 0;
        /// Its worker lists UCX's built-in srd too, after the plugin.
        const BUILT_IN = 1 << 1;
    }
}

impl From<Rdma> for Capabilities {
    #[inline(always)]
    fn from(direction: Rdma) -> Self {
        Self::from_bits_retain(direction as u8)
    }
}

/// All that a peer needs to reach an interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    /// The queue pair.
    pub identity: Identity,
    /// Most bytes in a packet that it takes.
    pub segment: u16,
    /// The RDMA that it starts.
    pub capabilities: Capabilities,
    /// The RDMA that it can be the target of, which may be more than its rdma-core can start.
    pub served: Capabilities,
    /// The last digit of the PCI device id.
    pub series: u8,
    /// Its optional parts of the protocol.
    pub features: Features,
    /// Most buffers in its receive queue, if it answers while its application makes no call.
    pub attended_depth: Option<NonZeroU16>,
}

/// Why a peer cannot be reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unreachable {
    /// Another transport's address.
    #[error(
        "the peer's address is not from the srd plugin; if the peer runs UCX's built-in srd, load the plugin on \
         every rank, or set UCX_SRD_BUILTIN=keep here, with a UCX that has the built-in"
    )]
    Foreign,
    /// Too few bytes.
    #[error("the peer's address is truncated; pass on the whole address")]
    Truncated,
    /// Impossible values.
    #[error("the peer's address is corrupt; pass it on unchanged")]
    Corrupt,
    /// Another protocol version.
    #[error(
        "the peer speaks srd protocol version {0} and this side {VERSION}; use one plugin release everywhere"
    )]
    Version(u8),
    /// The peer's device takes shorter packets.
    #[error("the peer's device takes packets of at most {0} bytes; set UCX_SRD_SEG_SIZE={0} on both sides")]
    Segment(u16),
    /// One side would read or write where the other cannot.
    #[error("only one side has RDMA {0}; set UCX_SRD_RDMA_{0}=n on both")]
    Rdma(&'static str),
    /// Reads between the first series of devices and later ones.
    #[error("RDMA read does not work between EFA v1 and later devices; set UCX_SRD_RDMA_READ=n on both")]
    Series,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct PackedDevice {
    lead: u8,
    magic: u8,
    version: u8,
    gid: Gid,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct PackedInterface {
    version: u8,
    capabilities: u8,
    served: u8,
    series: u8,
    qp: U16,
    segment: U16,
    qkey: U32,
    features: U16,
    attended_depth: U16,
}

/// Checks a device address and returns its GID.
pub fn unpack_device(bytes: &[u8]) -> Result<Gid, Unreachable> {
    match *bytes {
        [] | [LEAD] | [LEAD, MAGIC] => return Err(Unreachable::Truncated),
        [LEAD, MAGIC, VERSION, ..] => {}
        [LEAD, MAGIC, version, ..] => return Err(Unreachable::Version(version)),
        _ => return Err(Unreachable::Foreign),
    }
    let (packed, _) = PackedDevice::read_from_prefix(bytes).map_err(|_| Unreachable::Truncated)?;
    if packed.gid == Gid::default() { Err(Unreachable::Corrupt) } else { Ok(packed.gid) }
}

impl Address {
    /// The device address.
    pub fn pack_device(&self) -> [u8; DEVICE_LEN] {
        transmute!(PackedDevice { lead: LEAD, magic: MAGIC, version: VERSION, gid: self.identity.gid })
    }

    /// The interface address.
    pub fn pack_interface(&self) -> [u8; INTERFACE_LEN] {
        transmute!(PackedInterface {
            version: VERSION,
            capabilities: self.capabilities.bits(),
            served: self.served.bits(),
            series: self.series,
            qp: self.identity.qp.into(),
            segment: self.segment.into(),
            qkey: self.identity.qkey.into(),
            features: self.features.bits().into(),
            attended_depth: self.attended_depth.map_or(0, NonZeroU16::get).into(),
        })
    }

    /// Checks the address of an interface on the device `gid`. What a later release adds, in bits or in
    /// bytes at the end, is ignored.
    pub fn unpack(gid: Gid, interface: &[u8]) -> Result<Self, Unreachable> {
        let (packed, _) = PackedInterface::read_from_prefix(interface).map_err(|_| Unreachable::Truncated)?;
        let (qkey, segment) = (packed.qkey.get(), packed.segment.get());
        if packed.version != VERSION || !wire::QKEYS.contains(&qkey) || segment < MIN_SEGMENT {
            return Err(Unreachable::Corrupt);
        }
        Ok(Self {
            identity: Identity { gid, qp: packed.qp.get(), qkey },
            segment,
            capabilities: Capabilities::from_bits_truncate(packed.capabilities),
            served: Capabilities::from_bits_truncate(packed.served),
            series: packed.series,
            features: Features::from_bits_truncate(packed.features.get()),
            attended_depth: NonZeroU16::new(packed.attended_depth.get()),
        })
    }

    /// The RDMA that this side can start towards `peer`.
    pub fn shared_capabilities(&self, peer: &Self) -> Capabilities {
        let mut shared = self.capabilities & peer.served;
        if (self.series == 0) != (peer.series == 0) {
            shared.remove(Capabilities::READ);
        }
        shared
    }

    /// Checks that all that UCP may do on a lane to `peer` works, with packets up to `segment`.
    ///
    /// UCP makes an RMA lane to any peer that has some RDMA, and then picks put or get on it by the
    /// local interface alone. Both sides have to come to the same answer.
    pub fn check_reachable(&self, peer: &Self, segment: u16) -> Result<(), Unreachable> {
        let unserved = (self.capabilities - peer.served) | (peer.capabilities - self.served);
        if segment > peer.segment {
            Err(Unreachable::Segment(peer.segment))
        } else if self.capabilities.is_empty() || peer.capabilities.is_empty() {
            Ok(())
        } else if self.shared_capabilities(peer) != self.capabilities & peer.served {
            Err(Unreachable::Series)
        } else {
            unserved.iter_names().last().map_or(Ok(()), |(name, _)| Err(Unreachable::Rdma(name)))
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::proto::simulation::seeded;

    const ADDRESS: Address = Address {
        identity: Identity { gid: Gid([7; 16]), qp: 0x0102, qkey: 0x0304_0506 },
        segment: 8928,
        capabilities: Capabilities::all(),
        served: Capabilities::all(),
        series: 2,
        features: Features::ATOMICS,
        attended_depth: NonZeroU16::new(1024),
    };

    #[test]
    fn packs_to_fixed_bytes_and_back() {
        let (device, interface) = (ADDRESS.pack_device(), ADDRESS.pack_interface());
        assert_eq!(device[..4], [0x08, b'S', VERSION, 7]);
        assert_eq!(interface, [VERSION, 3, 3, 2, 0x02, 0x01, 0xe0, 0x22, 6, 5, 4, 3, 1, 0, 0, 4]);
        assert_eq!(Address::unpack(unpack_device(&device).unwrap(), &interface), Ok(ADDRESS));
    }

    #[test]
    fn names_what_is_wrong_with_an_address() {
        let mut device = ADDRESS.pack_device();
        assert_eq!(unpack_device(&[0; DEVICE_LEN]), Err(Unreachable::Foreign));
        assert_eq!(unpack_device(&device[..DEVICE_LEN - 1]), Err(Unreachable::Truncated));
        assert_eq!(Address::unpack(Gid([7; 16]), &[0; INTERFACE_LEN]), Err(Unreachable::Corrupt));
        device[2] = 9;
        assert_eq!(unpack_device(&device), Err(Unreachable::Version(9)));
    }

    #[test]
    fn reaches_only_peers_on_which_every_advertised_operation_works() {
        let with = |capabilities, series| Address { capabilities, served: capabilities, series, ..ADDRESS };
        let reader = with(Capabilities::READ, 2);
        assert_eq!(
            ADDRESS.check_reachable(&Address { segment: 512, ..ADDRESS }, 8928),
            Err(Unreachable::Segment(512))
        );
        assert_eq!(ADDRESS.check_reachable(&with(Capabilities::empty(), 0), 8928), Ok(()));
        assert_eq!(ADDRESS.check_reachable(&reader, 8928), Err(Unreachable::Rdma("WRITE")));
        assert_eq!(reader.check_reachable(&with(Capabilities::READ, 0), 8928), Err(Unreachable::Series));
        assert_eq!(ADDRESS.check_reachable(&with(Capabilities::READ, 0), 8928), Err(Unreachable::Series));
    }

    #[test]
    fn a_side_that_serves_writes_need_not_start_them() {
        let old_library = Address { capabilities: Capabilities::READ, ..ADDRESS };
        assert_eq!(ADDRESS.check_reachable(&old_library, 8928), Ok(()));
        assert_eq!(old_library.check_reachable(&ADDRESS, 8928), Ok(()));
        assert_eq!(ADDRESS.shared_capabilities(&old_library), Capabilities::all());
        assert_eq!(old_library.shared_capabilities(&ADDRESS), Capabilities::READ);
    }

    #[test]
    fn what_a_later_release_adds_is_ignored() {
        let longer = |packed: &[u8]| [packed, &[0xff; 9]].concat();
        let mut interface = longer(&ADDRESS.pack_interface());
        [1, 2, 12, 13].into_iter().for_each(|bits| interface[bits] = 0xff);
        let gid = unpack_device(&longer(&ADDRESS.pack_device())).unwrap();
        assert_eq!(Address::unpack(gid, &interface), Ok(Address { features: Features::all(), ..ADDRESS }));
    }

    proptest! {
        #![proptest_config(seeded(2000))]

        #[test]
        fn an_accepted_address_is_whole_and_usable(at in 0..INTERFACE_LEN, byte: u8, keep in 0..=INTERFACE_LEN) {
            let mut bytes = ADDRESS.pack_interface();
            bytes[at] = byte;
            if let Ok(address) = Address::unpack(Gid([7; 16]), &bytes[..keep]) {
                prop_assert_eq!(keep, INTERFACE_LEN);
                prop_assert_eq!(Address::unpack(Gid([7; 16]), &address.pack_interface()), Ok(address));
                prop_assert!(wire::max_message(address.segment) >= 64);
            }
        }
    }
}
