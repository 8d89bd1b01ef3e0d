//! Active messages through UCT: bytes, order, inlining and limits.

use crate::harness::*;
use ucx_client::uct::Iov;

#[test]
fn every_kind_and_length_arrives_intact() {
    Setup::new().on_every_path(|| {
        let (a, b) = (Node::new(0), Node::new(1));
        let sender = a.sender(&b.address(), 0);
        let done = Completion::default();
        for kind in Am::ALL {
            for len in lengths_up_to(sender.limit(kind)).into_iter().filter(|&len| len >= 8) {
                post(|| sender.try_send(kind, len, Some(&done)));
            }
        }
        b.catch_up(&sender);
        assert_eq!(finish(&done), Status::OK);
    });
}

#[test]
fn messages_shorter_than_a_header_arrive_before_and_after_the_handshake() {
    Setup::new().on_every_path(|| {
        let Rig { ep, local, b, .. } = &Rig::cold(8);
        let bytes = local.buffer().to_vec();
        for _ in 0..2 {
            for len in 0..8 {
                post(|| ep.am_bcopy(PLAIN, &bytes[..len], 0));
                post(|| ep.am_short_iov(PLAIN, &[Iov::unregistered(&bytes[..len])]));
                post(|| ep.am_zcopy(PLAIN, &[], &[local.iov(0..len)], None));
                post(|| ep.am_zcopy(PLAIN, &bytes[..len], &[], None));
            }
            for (index, message) in b.receive(32).iter().enumerate() {
                expect_bytes(message, &bytes[..index / 4]);
            }
            settle();
        }
    });
}

#[test]
fn zero_copy_takes_the_longest_header_and_the_most_pieces() {
    Setup::new().on_every_path(|| {
        let Rig { ep, local, a, b, .. } = &Rig::cold(16 << 10);
        let am = a.attr().cap.am;
        let piece = (am.max_zcopy - am.max_hdr) / am.max_iov;
        let ranges: Vec<_> =
            (0..am.max_iov).map(|index| index * (piece + 7)..index * (piece + 7) + piece).collect();
        let iov: Vec<_> = ranges.iter().map(|range| local.iov(range.clone())).collect();
        let mut expected = pattern(3, am.max_hdr);
        ranges.into_iter().for_each(|range| expected.extend(local.buffer().read(range)));
        for _ in 0..2 {
            let mut header = pattern(3, am.max_hdr);
            post(|| ep.am_zcopy(PLAIN, &header, &iov, None));
            header.fill(0);
            expect_bytes(&b.receive(1)[0], &expected);
            settle();
        }
    });
}

#[test]
fn streams_stay_in_order_on_a_reordering_fabric() {
    Setup::new().on_every_path(|| {
        let nodes = [Node::new(0), Node::new(0), Node::new(1)];
        // Two endpoints for each pair, a node and itself included.
        let routes: Vec<_> =
            (0..18u16).map(|id| (id, &nodes[usize::from(id % 3)], &nodes[usize::from(id / 6)])).collect();
        let senders: Vec<_> = routes.iter().map(|(id, from, to)| from.sender(&to.address(), *id)).collect();
        let mut rng = rng();
        let counted = traffic(|| {
            for _ in 0..scaled(3000) {
                senders[rng.usize(..18)].send(rng.usize(1..16));
            }
            routes.iter().zip(&senders).for_each(|(route, sender)| route.2.catch_up(sender));
        });
        assert!(counted.reordered > 0 && nodes[2].counter("reordered") > 0, "nothing was reordered");
        assert_eq!(nodes[2].counter("dropped"), 0);
    });
}

#[test]
fn sequence_numbers_and_ring_counters_wrap() {
    Setup::new().on_both_paths(|| {
        let Rig { ep, b, .. } = &Rig::new(8);
        for _ in 0..scaled(300_000) {
            post(|| ep.try_short());
        }
        b.catch_up(ep);
    });
}

#[test]
fn each_id_reaches_its_current_handler() {
    Setup::new().run(|| {
        let Rig { ep, b, .. } = &Rig::cold(8);
        let seen = Rc::new(RefCell::new(Vec::new()));
        for round in 0..2 {
            for id in 0..32 {
                let seen = seen.clone();
                b.on_am(id, move |message| seen.borrow_mut().push((round, id, message.data()[0])));
                post(|| ep.am_short(id, id.into(), &[]));
            }
            until("all ids arrive", || seen.borrow().len() == 32);
            assert_eq!(seen.take(), (0..32).map(|id| (round, id, id)).collect::<Vec<_>>());
            settle();
        }
    });
}

#[test]
fn the_whole_inline_size_is_payload() {
    Setup::new().on_every_path(|| {
        let Rig { ep, a, b, .. } = &Rig::new(8);
        let inline = a.counter("inline_size") as usize;
        assert_eq!(inline, if a.counter("entry_size") == 128 { 80 } else { 32 });
        for kind in [Am::Short, Am::ShortIov, Am::Bcopy] {
            for (len, inline_wqes) in [(8, 1), (inline, 1), (inline + 1, 0)] {
                let counted = traffic(|| {
                    post(|| ep.try_send(kind, len, None));
                    b.catch_up(ep);
                });
                let expected = (1, inline_wqes, len as u64);
                assert_eq!(
                    (counted.wqes, counted.inline_wqes, counted.send_bytes),
                    expected,
                    "{kind:?} of {len}"
                );
            }
        }
    });
}

#[test]
fn a_zero_copy_payload_is_never_inlined() {
    Setup::new().wide().on_both_paths(|| {
        let Rig { ep, b, .. } = &Rig::new(8);
        let counted = traffic(|| {
            post(|| ep.try_send(Am::Zcopy, 9, None));
            b.catch_up(ep);
        });
        assert_eq!((counted.wqes, counted.inline_wqes), (1, 0));
    });
}

#[test]
fn an_accepted_send_is_already_rung() {
    Setup::new().on_every_path(|| {
        let Rig { ep, a, b, .. } = &Rig::cold(8);
        // First with no handshake and the longest messages, then on the established connection.
        for established in [false, true] {
            a.driver.pause();
            for kind in Am::ALL {
                let status = ep.try_send(kind, if established { 8 } else { ep.limit(kind) }, None);
                assert!(!status.is_error(), "{kind:?}: {status}");
                b.catch_up(ep);
            }
            a.driver.resume();
            settle();
        }
    });
}

#[test]
fn a_full_queue_is_refused_before_anything_is_packed() {
    unsafe extern "C" fn must_not_pack(_: *mut libc::c_void, _: *mut libc::c_void) -> usize {
        panic!("the pack callback ran on a full queue");
    }
    Setup::new().on_both_paths(|| {
        let rig = Rig::new(8);
        fill(|| rig.ep.try_short());
        let (ep, rkey) = (rig.ep.raw(), rig.remote.rkey.raw());
        // SAFETY: a live endpoint, whose interface has both operations.
        let allocated = allocations(|| unsafe {
            let (ops, none) = (&(*(*ep).iface).ops, std::ptr::null_mut());
            assert_eq!(ops.ep_am_bcopy.unwrap()(ep, PLAIN, Some(must_not_pack), none, 0), -2);
            assert_eq!(
                ops.ep_put_bcopy.unwrap()(ep, Some(must_not_pack), none, rig.remote.address, rkey),
                -2
            );
        });
        assert_eq!(allocated, 0);
        rig.b.catch_up(&rig.ep);
    });
}

#[test]
fn a_message_past_a_limit_is_refused_and_costs_nothing_else() {
    Setup::new().on_both_paths(|| {
        let Rig { ep, local, a, b, .. } = &Rig::new(32 << 10);
        let (am, bytes) = (a.attr().cap.am, pattern(0, 32 << 10));
        let refusals: [&dyn Fn() -> Status; 6] = [
            &|| ep.am_short(PLAIN, 0, &bytes[..am.max_short - 7]),
            &|| ep.am_short_iov(PLAIN, &[Iov::unregistered(&bytes[..=am.max_short])]),
            &|| ep.am_zcopy(PLAIN, &bytes[..=am.max_hdr], &[local.iov(0..1)], None),
            &|| ep.am_zcopy(PLAIN, &[], &[local.iov(0..am.max_zcopy + 1)], None),
            &|| ep.am_zcopy(PLAIN, &[], &vec![local.iov(0..1); am.max_iov + 2], None),
            &|| ep.am_short(32, 0, &[]),
        ];
        for (index, refusal) in refusals.iter().enumerate() {
            assert_eq!(refusal(), Status::INVALID_PARAM, "case {index}");
            ep.send(3);
        }
        expect_log(&["efa_0", &am.max_short.to_string()]);
        b.catch_up(ep);
        assert!(b.inbox().is_empty());
    });
}

#[test]
fn a_handler_may_reply() {
    Setup::new().on_both_paths(|| {
        let Rig { ep, a, b, .. } = &Rig::cold(8);
        let reply = Rc::new(b.sender(&a.address(), 1));
        let weak = Rc::downgrade(&reply);
        b.on_am(PLAIN, move |_| {
            let reply = weak.upgrade().unwrap();
            if reply.try_short() == Status::NO_RESOURCE {
                assert_eq!(reply.pending_add(&reply.short_request()), Status::OK);
            }
        });
        let count = scaled(5000) as u32;
        (0..count).for_each(|_| post(|| ep.am_short(PLAIN, 0, &[])));
        until("every reply arrives", || a.received(1) == count);
    });
}

#[test]
fn addresses_tell_devices_and_interfaces_apart() {
    Setup::new().run(|| {
        let Rig { ep, a, b, .. } = &Rig::cold(8);
        let (sibling, address) = (Node::new(1), b.address());
        assert!(
            address.device[0] == 0x08
                && (17..=31).contains(&address.device.len())
                && address.iface.len() <= 63
        );
        assert_eq!(a.reaches(&address, false), Ok(()));
        assert_eq!(sibling.reaches(&address, true), Ok(()));
        assert!(a.reaches(&address, true).is_err());
        assert!(ep.is_connected(&address));
        assert!(!ep.is_connected(&sibling.address()) && !ep.is_connected(&a.address()));
    });
}
