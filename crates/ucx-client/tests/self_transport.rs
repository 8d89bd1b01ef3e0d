//! The wrapper itself, on UCX's loopback transport.

use std::{cell::RefCell, env, path::Path, rc::Rc};
use ucx_client::{BUILD_LIBRARY_PATH, Buffer, Status, sys, ucp, uct, vfs};

fn load() {
    let libucp = env::split_paths(BUILD_LIBRARY_PATH)
        .map(|dir| dir.join("libucp.so.0"))
        .find(|path| Path::exists(path));
    ucx_client::load_from(libucp.unwrap()).unwrap();
}

#[test]
fn uct_delivers_a_message() {
    load();
    let device = uct::devices("self").unwrap().remove(0);
    assert_eq!(device.md.component().name, "self");
    let iface = uct::Iface::open(&uct::Worker::new().unwrap(), &device, &Default::default()).unwrap();
    assert_ne!(iface.attr().cap.flags & sys::UCT_IFACE_FLAG_CONNECT_TO_IFACE, 0);
    assert!(vfs::interfaces().unwrap().contains(&iface.vfs_path()));
    let received = Rc::new(RefCell::new(Vec::<u8>::new()));
    let sink = received.clone();
    iface.on_am(3, move |message| sink.borrow_mut().extend(message.data()));
    assert_eq!(iface.connect(&iface.address()).unwrap().am_bcopy(3, b"hello", 0), Status::OK);
    assert_eq!(*received.borrow(), b"hello");
}

#[test]
fn ucp_delivers_a_message() {
    load();
    let context = ucp::Context::new(sys::UCP_FEATURE_TAG, &[("TLS", "self")]).unwrap();
    let worker = ucp::Worker::new(&context).unwrap();
    let ep = worker.connect(&worker.address().unwrap(), ucp::ErrorMode::None).unwrap();
    assert_eq!(ep.lanes().unwrap()[0].0, "self");
    let (source, sink) = (Buffer::from_bytes(b"hello"), Buffer::new(8));
    let (send, receive) = (ep.tag_send(source.all(), 7), worker.tag_recv(sink.all(), 7, !0));
    while !send.is_done() || !receive.is_done() {
        worker.progress();
    }
    assert_eq!(receive.received(), Some((7, 5)));
    assert_eq!(sink.read(0..5), b"hello");
}
