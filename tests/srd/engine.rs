//! The direct data path writes the same entries as libefa.

use crate::harness::bare::completion;
use crate::harness::*;
use efa_io::rq;
use efa_io::wqe::{self, Destination, Narrow, Wide, Wqe};
use uct_srd::efa::{
    DataPath, Direct, InlineSize, Memory, QueueOptions, QueuePair, Region, ServiceLevel, Verbs,
};
use uct_srd::proto::address::Capabilities;
use uct_srd::proto::{AddressHandle, Queue};

const DEPTH: u32 = 16;

/// Every operation that an entry of this width can hold.
fn operations<E: Wqe>(to: Destination, region: &Region) -> Vec<E> {
    let (start, bytes) = (region.bounds().start, pattern(1, E::INLINE));
    let range = |offset: u64, len: usize| region.range(start + offset, len as u32).unwrap();
    let remote = wqe::Remote { address: start + 20_001, key: region.rkey() };
    let mut entries = Vec::new();
    let mut add = |build: &dyn Fn(&mut E)| {
        // Whatever an entry held before must not show through.
        let mut entry = E::default();
        entry.as_mut().fill(u64::MAX);
        build(&mut entry);
        entries.push(entry);
    };
    for len in 0..=E::INLINE {
        add(&|entry| entry.set_inline_send(to, 0x1122_3300 + len as u32, &bytes[..len]).unwrap());
        if E::INLINE_WRITE && len > 0 {
            add(&|entry| entry.set_inline_write(to, remote, &bytes[..len]).unwrap());
        } else {
            assert!(E::default().set_inline_write(to, remote, &bytes[..len]).is_err());
        }
    }
    for len in [1, 33, 4096, 8192, 8193, 8900] {
        add(&|entry| entry.set_send(to, 7, range(3, len), None));
        add(&|entry| entry.set_send(to, !7, range(100, 28), Some(range(3, len))));
        add(&|entry| entry.set_rdma(to, wqe::Rdma::Write, remote, range(5, len)));
        add(&|entry| entry.set_rdma(to, wqe::Rdma::Read, remote, range(5, len)));
    }
    entries
}

/// Posts an entry, and returns the bytes that the device read.
fn as_read<Q: Queue>(queue: &mut Q, entry: &Q::Entry, id: u16) -> Vec<u8> {
    queue.post(entry, id);
    assert_eq!(completion(queue).req_id, id);
    let [captured] = fabric().take_captured().try_into().unwrap();
    captured.bytes
}

/// `tuned` turns on the packet-rate hint and service level 8.
fn compare<E: Wqe>(tuned: bool) {
    let device = bare::device(0);
    let options = QueueOptions {
        inline_size: InlineSize::Bytes(E::INLINE),
        hint_writes: tuned,
        service_level: if tuned { ServiceLevel::LowLatency } else { ServiceLevel::Default },
        ..bare::options(DEPTH)
    };
    let pair = || QueuePair::new(&device, &options).unwrap();
    // SAFETY: the test waits for each request before it goes on.
    let drivers = unsafe {
        (Verbs::<E>::attach(pair()).ok(), Direct::<E>::attach(pair()).ok(), Direct::<E>::attach(pair()).ok())
    };
    let (mut libefa, mut engine, mut receiver) = (drivers.0.unwrap(), drivers.1.unwrap(), drivers.2.unwrap());
    let (buffer, target) = (patterned(2, 64 << 10), receiver.pair().identity());
    let memory = Memory { address: buffer.address(), length: buffer.size(), dmabuf: None };
    let (region, handle) = (
        // SAFETY: the buffer is for the device alone.
        unsafe { device.register(memory, true, Capabilities::all()) }.unwrap(),
        device.address_handle(target.gid).unwrap(),
    );
    let landing = region.range(buffer.address() + 40_000, 8928).unwrap();
    let lkey_ctrl = landing.key | rq::FIRST | rq::LAST;
    let landing = rq::Descriptor { address: landing.address, req_id: 0, length: 8928, lkey_ctrl };
    let entries = operations::<E>(Destination::new(handle.number(), target.qp, target.qkey), &region);
    assert!(entries.len() > 2 * DEPTH as usize && entries.len() % 2 == 1);

    fabric().capture(true);
    // Each entry comes round in several slots, and in both phases.
    for entry in entries.iter().cycle().take(entries.len() * DEPTH as usize * 2) {
        let sends = if matches!(entry.decode().1, wqe::Operation::Send(_)) { 2 } else { 0 };
        (0..sends).for_each(|id| receiver.post_receive(rq::Descriptor { req_id: id, ..landing }));
        receiver.ring_receives();
        let expected = as_read(&mut libefa, entry, 0);
        assert_eq!(expected.len(), size_of::<E>());
        let small_write = match entry.decode() {
            (_, wqe::Operation::Rdma(wqe::Rdma::Write, _), wqe::Data::Buffers([local])) => {
                local.length <= 8192
            }
            (_, operation, _) => matches!(operation, wqe::Operation::Rdma(wqe::Rdma::Write, _)),
        };
        assert_eq!(expected[14], u8::from(tuned && small_write));
        // libefa chooses its own request ids.
        let id = u16::from_le_bytes([expected[0], expected[1]]);
        assert_eq!(as_read(&mut engine, entry, id), expected);
        (0..sends).for_each(|_| assert_eq!(completion(&mut receiver).immediate, entry.immediate()));
    }
}

#[test]
fn standard_entries_match_libefas() {
    Setup::new().preload(&[]).run_with(false, compare::<Narrow>);
}

#[test]
fn wide_entries_match_libefas() {
    Setup::new().preload(&[]).run_with(false, compare::<Wide>);
}

#[test]
fn entries_with_the_packet_rate_hint_match_libefas() {
    Setup::new().preload(&[]).run_with(true, compare::<Narrow>);
    Setup::new().preload(&[]).run_with(true, compare::<Wide>);
}
