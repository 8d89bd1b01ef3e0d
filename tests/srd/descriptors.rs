//! Receive buffers that the handler keeps, their headroom and their alignment.

use crate::harness::*;
use ucx_client::uct::{Descriptor, Ep};

type Kept = Rc<RefCell<Vec<(u64, Descriptor)>>>;

fn message(index: u64) -> Vec<u8> {
    pattern(index, 8 + index as usize * 37 % 3000)
}

/// Checks each message, and keeps those that may be kept with their headroom overwritten.
fn keep_all(node: &Node) -> (Kept, Rc<Cell<u64>>) {
    let (kept, count) = (Kept::default(), Rc::new(Cell::new(0)));
    let result = (kept.clone(), count.clone());
    node.on_am(PLAIN, move |arrived| {
        let index = count.replace(count.get() + 1);
        expect_bytes(arrived.data(), &message(index));
        if let Some(mut descriptor) = arrived.keep() {
            descriptor.headroom().fill(index as u8);
            kept.borrow_mut().push((index, descriptor));
        }
    });
    result
}

fn try_next(ep: &Ep, sent: &Cell<u64>) -> Status {
    let status = ep.am_bcopy(PLAIN, &message(sent.get()), 0);
    sent.set(sent.get() + u64::from(status == Status::OK));
    status
}

/// Every message has a buffer to itself: none shares a packet, or is copied while the receiver is away.
fn lending_all() -> Setup {
    Setup::new().set("UCX_SRD_BACKGROUND", "n")
}

#[test]
fn kept_buffers_stay_intact_and_go_back_in_any_order() {
    lending_all().on_both_paths(|| {
        let params = IfaceParams { rx_headroom: 52, ..Default::default() };
        let (a, b) = (Node::new(0), Node::open(&device(1), &params).unwrap());
        let (ep, sent, (kept, count)) = (a.connect(&b.address()).unwrap(), Cell::new(0), keep_all(&b));
        for _ in 0..3 {
            (0..2000).for_each(|_| post(|| try_next(&ep, &sent)));
            until("all arrive", || count.get() == sent.get());
            let mut held = kept.take();
            assert!(held.len() > 1024, "only {} could be kept", held.len());
            rng().shuffle(&mut held);
            for (index, mut descriptor) in held {
                expect_bytes(descriptor.data(), &message(index));
                expect_bytes(descriptor.headroom(), &[index as u8; 52]);
                turn();
            }
        }
    });
}

#[test]
fn a_handler_may_release_an_earlier_buffer() {
    lending_all().on_both_paths(|| {
        let (a, b) = (Node::new(0), Node::new(1));
        let (ep, sent) = (a.connect(&b.address()).unwrap(), Cell::new(0));
        let state = Rc::new((Cell::new(0), RefCell::new(None::<Descriptor>)));
        let shared = state.clone();
        b.on_am(PLAIN, move |arrived| {
            let index = shared.0.replace(shared.0.get() + 1);
            if let Some(previous) = shared.1.replace(arrived.keep()) {
                expect_bytes(previous.data(), &message(index - 1));
            }
        });
        (0..3000).for_each(|_| post(|| try_next(&ep, &sent)));
        until("all arrive", || state.0.get() == 3000);
        assert!(state.1.take().is_some());
    });
}

#[test]
fn the_buffer_limit_holds_the_sender_back_until_buffers_return() {
    Setup::new().on_both_paths(|| {
        let (a, b) =
            (Node::small(0), Node::with(1, &[("SRD_RX_QUEUE_LEN", "32"), ("SRD_RX_MAX_BUFS", "64")]));
        let (ep, sent, (kept, count)) = (a.connect(&b.address()).unwrap(), Cell::new(0), keep_all(&b));
        saturate(|| try_next(&ep, &sent));
        assert!(kept.borrow().len() <= 64 && count.get() < sent.get());
        until("the rest arrives", || {
            kept.take();
            count.get() == sent.get()
        });
    });
}

#[test]
fn messages_have_the_alignment_that_was_asked_for() {
    Setup::new().on_both_paths(|| {
        for (alignment, offset, rx_headroom) in [(8, 0, 0), (64, 8, 40), (256, 3, 17), (4096, 16, 128)] {
            let params =
                IfaceParams { rx_headroom, am_alignment: Some((alignment, offset)), ..Default::default() };
            let (a, b) = (Node::small(0), Node::open(&device(1), &params).unwrap());
            let count = Rc::new(Cell::new(0));
            let counted = count.clone();
            b.on_am(NUMBERED, move |arrived| {
                assert_eq!((arrived.data().as_ptr() as usize + offset) % alignment, 0);
                counted.set(counted.get() + 1);
            });
            let sender = Rc::new(a.sender(&b.address(), 0));
            sender.send(200);
            // Messages from the pending queue share packets.
            fill(|| sender.try_short());
            (0..100).for_each(|_| assert_eq!(sender.pending_add(&sender.short_request()), Status::OK));
            let total = sender.sent() + 100;
            until("all arrive", || count.get() == total);
        }
    });
}
