//! The direct engine writes the same entries as libefa.

use crate::harness::*;
use efa_io::wqe::{self, Destination, Narrow, Wide, Wqe};
use efa_io::{cq, rq};
use uct_srd::efa::{
    DataPath, Device, Direct, InlineSize, Library, Memory, QueueOptions, QueuePair, Region, ServiceLevel,
    Verbs,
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
    for len in [1, 33, 4096, 8900] {
        add(&|entry| entry.set_send(to, 7, range(3, len), None));
        add(&|entry| entry.set_send(to, !7, range(100, 28), Some(range(3, len))));
        add(&|entry| entry.set_rdma(to, wqe::Rdma::Write, remote, range(5, len)));
        add(&|entry| entry.set_rdma(to, wqe::Rdma::Read, remote, range(5, len)));
    }
    entries
}

fn completion(queue: &mut impl Queue) -> cq::Entry {
    let mut polled = None;
    until("a request completes", || {
        polled = queue.poll();
        polled.is_some()
    });
    assert_eq!(polled.unwrap().status, device_status::OK);
    polled.unwrap()
}

/// Posts an entry, and returns the bytes that the device read.
fn as_read<Q: Queue>(queue: &mut Q, entry: &Q::Entry, id: u16) -> Vec<u8> {
    queue.post(entry, id);
    assert_eq!(completion(queue).req_id, id);
    let [captured] = fabric().take_captured().try_into().unwrap();
    captured.bytes
}

fn compare<E: Wqe>() {
    // SAFETY: this is rdma-core's library.
    let library = Box::leak(Box::new(unsafe { Library::open("libefa.so.1".as_ref()) }.unwrap()));
    let device = Device::open(library, "efa_0").unwrap();
    let options = QueueOptions {
        inline_size: InlineSize::Bytes(E::INLINE),
        send_depth: DEPTH,
        receive_depth: DEPTH,
        direct: true,
        events: false,
        service_level: ServiceLevel::Default,
        hint_writes: false,
        keep_handles: false,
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
        // libefa chooses its own request ids.
        let id = u16::from_le_bytes([expected[0], expected[1]]);
        assert_eq!(as_read(&mut engine, entry, id), expected);
        (0..sends).for_each(|_| assert_eq!(completion(&mut receiver).immediate, entry.immediate()));
    }
}

#[test]
fn standard_entries_match_libefas() {
    Setup::new().preload(&[]).run(compare::<Narrow>);
}

#[test]
fn wide_entries_match_libefas() {
    Setup::new().preload(&[]).run(compare::<Wide>);
}
