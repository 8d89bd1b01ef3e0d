//! Any address is refused, or survives packing and unpacking.
#![no_main]

use libfuzzer_sys::fuzz_target;
use uct_srd::proto::address::{self, Address, DEVICE_LEN, INTERFACE_LEN};
use uct_srd::proto::wire::max_message;

fuzz_target!(|bytes: &[u8]| {
    let (device, interface) = bytes.split_at(bytes.len().min(DEVICE_LEN));
    if let Ok(address) = address::unpack_device(device).and_then(|gid| Address::unpack(gid, interface)) {
        assert_eq!(address.pack_device(), device);
        assert!(interface.len() >= INTERFACE_LEN);
        assert_eq!(Address::unpack(address.identity.gid, &address.pack_interface()), Ok(address));
        assert!(max_message(address.segment) >= 64);
    }
});
