//! The plugin's device layer by itself, with no UCX and no protocol above it.

use super::{device_status, until};
use efa_io::{cq, rq};
use std::sync::{Arc, LazyLock};
use uct_srd::efa::{
    Buffer, BufferLayout, DataPath, Device, InlineSize, Library, Port, QueueOptions, QueuePair, ServiceLevel,
};
use uct_srd::proto::address::Identity;
use uct_srd::proto::{Nic, Queue, Registered};

pub fn device(nic: usize) -> Arc<Device> {
    // SAFETY: this is rdma-core's library.
    static LIBRARY: LazyLock<Library> =
        LazyLock::new(|| unsafe { Library::open("libefa.so.1".as_ref()) }.unwrap());
    Device::open(&LIBRARY, &format!("efa_{nic}")).unwrap()
}

pub fn options(depth: u32) -> QueueOptions {
    QueueOptions {
        inline_size: InlineSize::Standard,
        send_depth: depth,
        receive_depth: depth,
        direct: true,
        channel: true,
        service_level: ServiceLevel::Default,
        hint_writes: false,
        keep_handles: false,
        finite_retry: true,
    }
}

/// # Safety
/// The test keeps the rules of [`Port::new`].
pub unsafe fn port<Q: DataPath>(device: &Arc<Device>, options: &QueueOptions) -> (Port<Q>, Identity) {
    let pair = QueuePair::new(device, options).unwrap();
    let layout = BufferLayout { segment: device.info.max_segment, headroom: 64, align: 64, align_offset: 0 };
    let identity = pair.identity();
    // SAFETY: the test vouches for its use of the port.
    (unsafe { Port::new(pair, layout) }.ok().expect("the data path takes the queue pair"), identity)
}

/// Posts the buffers that have these indices, each with its index as its id.
pub fn post_receives<Q: DataPath>(
    port: &mut Port<Q>,
    buffers: &[Buffer],
    ids: impl IntoIterator<Item = u16>,
) {
    for req_id in ids {
        let range = buffers[usize::from(req_id)].range();
        let (length, lkey_ctrl) = (range.length as u16, range.key | rq::FIRST | rq::LAST);
        port.queue().post_receive(rq::Descriptor { address: range.address, req_id, length, lkey_ctrl });
    }
    port.queue().ring_receives();
}

/// Waits for the next completion, which must be a success.
#[track_caller]
pub fn completion(queue: &mut impl Queue) -> cq::Entry {
    let mut polled = None;
    until("a request completes", || {
        polled = queue.poll();
        polled.is_some()
    });
    assert_eq!(polled.unwrap().status, device_status::OK);
    polled.unwrap()
}
