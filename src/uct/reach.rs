//! Addresses as UCX passes them, and whether they can be reached.

use std::ffi::{CString, c_int};

use uct_abi::layout::{ConnectedParams, ReachableParams};
use uct_abi::sys::*;

use super::common::Common;
use super::inbox::Ep;
use super::status::guard;
use super::{array, refusal};
use crate::proto::address::{self, Address, DEVICE_LEN, INTERFACE_LEN, Unreachable};

/// A packed address, whose length UCX does not always give.
#[derive(Clone, Copy)]
struct Packed {
    start: *const u8,
    length: Option<usize>,
}

impl Packed {
    /// Up to `wanted` of its bytes.
    ///
    /// # Safety
    /// It is null, or has its length or else `wanted` bytes.
    unsafe fn first<'a>(self, wanted: usize) -> &'a [u8] {
        let length = if self.start.is_null() { 0 } else { self.length.unwrap_or(wanted).min(wanted) };
        // SAFETY: the caller's promise.
        unsafe { array(self.start, length) }
    }
}

/// # Safety
/// Each is null, or some transport's whole address, or has the length that it states.
unsafe fn unpack(device: Packed, interface: Packed) -> Result<Address, Unreachable> {
    // SAFETY: no byte is read before the earlier ones have shown that the address is one of ours.
    unsafe {
        for known in 1..=address::DEVICE_PREFIX_LEN {
            if let Err(reason @ (Unreachable::Foreign | Unreachable::Version(_))) =
                address::unpack_device(device.first(known))
            {
                return Err(reason);
            }
        }
        Address::unpack(address::unpack_device(device.first(DEVICE_LEN))?, interface.first(INTERFACE_LEN))
    }
}

/// The address and length that a parameter struct has, going by its mask.
macro_rules! packed {
    ($params:expr, $start:ident if $has_start:expr $(, $length:ident if $has_length:expr)?) => {{
        let has = |field| (*$params).field_mask & field != 0;
        Packed {
            start: if has(u64::from($has_start)) { (*$params).$start.cast() } else { std::ptr::null() },
            length: None $(.or_else(|| has(u64::from($has_length)).then(|| (*$params).$length)))?,
        }
    }};
}

/// # Safety
/// `params` is the argument of `ep_create`.
pub unsafe fn peer_of_new_endpoint(params: *const uct_ep_params_t) -> Result<Address, Unreachable> {
    // SAFETY: the caller's promise.
    unsafe {
        unpack(
            packed!(params, dev_addr if UCT_EP_PARAM_FIELD_DEV_ADDR, dev_addr_length if UCT_EP_PARAM_FIELD_DEV_ADDR_LENGTH),
            packed!(
                params,
                iface_addr if UCT_EP_PARAM_FIELD_IFACE_ADDR,
                iface_addr_length if UCT_EP_PARAM_FIELD_IFACE_ADDR_LENGTH
            ),
        )
    }
}

pub unsafe extern "C" fn is_reachable(iface: uct_iface_h, params: *const ReachableParams) -> c_int {
    type P = ReachableParams;
    // SAFETY: UCX passes our interface, and parameters of which the mask says which are set.
    guard(0, || unsafe {
        let common = Common::of(iface);
        let device =
            packed!(params, device_addr if P::DEVICE_ADDR, device_addr_length if P::DEVICE_ADDR_LENGTH);
        let peer = unpack(
            device,
            packed!(params, iface_addr if P::IFACE_ADDR, iface_addr_length if P::IFACE_ADDR_LENGTH),
        );
        peer.iter().for_each(refusal::note_peer);
        let same_device_only = (*params).field_mask & P::SCOPE != 0 && (*params).scope == P::SCOPE_DEVICE;
        let reason = match peer
            .and_then(|peer| common.address.check_reachable(&peer, common.limits.segment).map(|()| peer))
        {
            Ok(peer) if same_device_only && peer.identity.gid != common.address.identity.gid => {
                "it is another device".into()
            }
            Ok(_) => return 1,
            Err(reason) => {
                refusal::explain(common, reason, device.first(device.length.unwrap_or(0)));
                reason.to_string()
            }
        };
        let reason = CString::new(reason).unwrap_or_default();
        (common.host.functions.uct_iface_fill_info_str_buf)(params, c"%s".as_ptr(), reason.as_ptr());
        0
    })
}

pub unsafe extern "C" fn is_connected(ep: uct_ep_h, params: *const ConnectedParams) -> c_int {
    // SAFETY: UCX passes our endpoint, and parameters of which the mask says which are set.
    guard(0, || unsafe {
        let device = packed!(params, device_addr if ConnectedParams::DEVICE_ADDR);
        let peer = unpack(device, packed!(params, iface_addr if ConnectedParams::IFACE_ADDR));
        c_int::from(peer.is_ok_and(|peer| peer.identity == Ep::of(ep).0.peer.identity))
    })
}

pub unsafe extern "C" fn get_device_address(
    iface: uct_iface_h,
    packed: *mut uct_device_addr_t,
) -> ucs_status_t {
    // SAFETY: UCX passes our interface, and a buffer of the length that `iface_query` gave.
    unsafe { packed.cast::<[u8; DEVICE_LEN]>().write(Common::of(iface).address.pack_device()) };
    UCS_OK
}

pub unsafe extern "C" fn get_address(iface: uct_iface_h, packed: *mut uct_iface_addr_t) -> ucs_status_t {
    // SAFETY: as above.
    unsafe { packed.cast::<[u8; INTERFACE_LEN]>().write(Common::of(iface).address.pack_interface()) };
    UCS_OK
}
