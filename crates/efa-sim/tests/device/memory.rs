//! Registration, and mock GPU memory.

use std::{
    fs::File,
    os::{fd::AsRawFd, unix::fs::FileExt},
    ptr,
};

use efa_fabric::{Config, Profile};
use efa_io::cq::status::OK;
use rustix::{
    fs::{MemfdFlags, memfd_create},
    mm::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap},
};

use crate::{harness::*, port::*};

const SIZE: u32 = 1 << 20;

/// A memfd, and an address of it that the CPU cannot touch.
fn gpu_memory() -> (File, u64) {
    let file = File::from(memfd_create("gpu", MemfdFlags::CLOEXEC).unwrap());
    file.set_len(SIZE.into()).unwrap();
    // SAFETY: the kernel picks the address.
    let address =
        unsafe { mmap(ptr::null_mut(), SIZE as usize, ProtFlags::empty(), MapFlags::SHARED, &file, 0) };
    (file, address.unwrap() as u64)
}

fn anonymous(length: u32, access: ProtFlags) -> u64 {
    // SAFETY: the kernel picks the address.
    unsafe { mmap_anonymous(ptr::null_mut(), length as usize, access, MapFlags::PRIVATE) }.unwrap() as u64
}

/// Moves a pattern from host memory through `near` (of `a`) and `far` (of its peer), and back.
fn round_trip(inside: &Inside, a: &mut Port, peer: Peer, [host, near, far]: [Memory; 3]) -> Vec<u8> {
    let (copy, payload) = (a.memory(host.length), pattern(host.length, 4));
    host.set(&payload);
    for wqe in [peer.read(near, host), peer.write(near, far), peer.read(copy, far)] {
        a.post(wqe);
    }
    inside.run();
    assert_eq!(a.statuses(), [OK; 3]);
    assert!(copy.get() == payload);
    payload
}

#[test]
fn a_dmabuf_is_reached_by_descriptor_and_offset() {
    on_fabric(Config { page_size: 1 << 16, ..by_hand(Profile::V2) }, |inside| {
        let (mut a, b, peer) = pair(on(0), on(1));
        let ((file, mapped), length, iova) = (gpu_memory(), 200_000, 0x7000_0000_0000);
        let register = |port: &Port, iova, offset| {
            port.register(iova, length, ALL_ACCESS, Some((file.as_raw_fd(), offset)))
        };
        assert_eq!(a.register(mapped, SIZE, ALL_ACCESS, None).err(), Some(libc::EFAULT));
        assert_eq!(register(&a, iova, 4096).err(), Some(libc::EINVAL));
        assert_eq!(register(&a, iova, SIZE.into()).err(), Some(libc::EINVAL));
        assert_eq!(a.register(iova, 1, ALL_ACCESS, Some((9999, 0))).err(), Some(libc::EBADF));

        let (near, far) =
            (register(&a, iova + 3, 3).unwrap(), register(&b, iova + 77, (8 << 16) + 77).unwrap());
        let counters = inside.fabric.counters();
        assert_eq!((counters.dmabuf_registrations, counters.pinned_bytes), (2, 8 << 16));
        let (witness, mut stored) = (file.try_clone().unwrap(), vec![0; length as usize]);
        drop(file);
        let payload = round_trip(inside, &mut a, peer, [b.memory(length), near, far]);
        witness.read_exact_at(&mut stored, (8 << 16) + 77).unwrap();
        assert!(stored == payload);
    });
}

#[test]
fn gpu_memory_can_be_taken_by_address() {
    on_fabric(Config { gpu_by_address: true, ..by_hand(Profile::V2) }, |inside| {
        let (mut a, b, peer) = pair(on(0), on(1));
        let ((file, shared), mut stored) = (gpu_memory(), vec![0; 100_000]);
        let near = a.register(anonymous(SIZE, ProtFlags::empty()), 100_000, ALL_ACCESS, None).unwrap();
        let far = b.register(shared + 5000, 100_000, ALL_ACCESS, None).unwrap();
        let payload = round_trip(inside, &mut a, peer, [b.memory(100_000), near, far]);
        file.read_exact_at(&mut stored, 5000).unwrap();
        assert!(stored == payload);
    });
}

#[test]
fn registration_checks_the_range_and_the_rights() {
    on_fabric(by_hand(Profile::V2), |inside| {
        let a = Port::open(on(0));
        let refusal = |address, length, access| a.register(address, length, access, None).err();
        let (read_only, holed) =
            (anonymous(SIZE, ProtFlags::READ), anonymous(SIZE, ProtFlags::READ | ProtFlags::WRITE));
        // SAFETY: nothing refers to these pages.
        unsafe { munmap((holed + (1 << 16)) as *mut _, 1 << 16) }.unwrap();
        assert_eq!(refusal(holed, SIZE, LOCAL_WRITE), Some(libc::EFAULT));
        assert_eq!(
            [refusal(read_only, SIZE, LOCAL_WRITE), refusal(read_only, SIZE, 0)],
            [Some(libc::EFAULT), None]
        );
        let (remote_write, atomic, relaxed) = (2, 8, 1 << 20);
        assert_eq!([refusal(holed, 0, 0), refusal(holed, 8, remote_write)], [Some(libc::EINVAL); 2]);
        assert_eq!(
            [refusal(holed, 8, LOCAL_WRITE | atomic), refusal(holed, 8, relaxed)],
            [Some(libc::EOPNOTSUPP), None]
        );

        assert_eq!(refusal(anonymous(2 << 30, ProtFlags::READ), 2 << 30, 0), None);
        assert!((0..20_000).all(|_| refusal(holed, 8, ALL_ACCESS).is_none()));
        assert_eq!(inside.fabric.counters().regions, 20_003);
    });
}
