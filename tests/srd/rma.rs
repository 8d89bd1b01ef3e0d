//! Put and get through UCT, their keys and their errors.

use crate::harness::*;

#[test]
fn every_operation_moves_exactly_its_bytes_at_every_length() {
    Setup::new().on_every_path(|| {
        let rig = Rig::new(260 << 10);
        for operation in Rma::offered(&rig.a) {
            for len in lengths_up_to(operation.limit(&rig.a).unwrap().min(256 << 10)) {
                let (range, done) = (1 + len % 13..1 + len % 13 + len, Completion::default());
                let [ours, theirs] = [len as u64, !len as u64].map(|key| pattern(key, range.end + 64));
                rig.local.buffer().write(0, &ours);
                rig.target.buffer().write(0, &theirs);
                let counted = traffic(|| {
                    rig.post(operation, range.clone(), Some(&done));
                    flush(&rig.ep);
                });
                assert_eq!((done.outstanding(), done.status()), (0, Status::OK));
                assert_eq!(counted.rdma_bytes(), len as u64, "{operation:?} of {len}");
                let (source, mut expected, sink) =
                    if operation.is_put() { (ours, theirs, &rig.target) } else { (theirs, ours, &rig.local) };
                expected[range.clone()].copy_from_slice(&source[range]);
                expect_bytes(&sink.buffer().read(0..expected.len()), &expected);
            }
        }
    });
}

#[test]
fn capabilities_follow_the_device() {
    for (_, profile) in Profile::NAMED {
        Setup::new().profile(profile).run(|| {
            let (node, profile) = (Node::new(0), this_profile());
            for operation in Rma::ALL {
                let expected = if operation.is_put() { profile.write } else { profile.read };
                assert_eq!(operation.limit(&node).is_some(), expected, "{operation:?}");
            }
            assert!(Rma::GetZcopy.limit(&node).is_none_or(|limit| limit == profile.max_rdma as usize));
            let cap = node.attr().cap;
            assert_eq!(cap.flags & (sys::UCT_IFACE_FLAG_CB_ASYNC | sys::UCT_IFACE_FLAG_PUT_AM_ORDER), 0);
            assert_eq!(cap.flags & sys::UCT_IFACE_FLAG_ATOMIC_CPU != 0, profile.read && profile.write);
            assert_eq!(node.max_sgl().0 > 0, profile.write);
        });
    }
}

#[test]
fn a_short_put_is_one_inline_write_only_on_wide_entries() {
    let body = || {
        let rig = Rig::new(128);
        let wide = rig.a.counter("entry_size") == 128;
        for operation in [Rma::PutShort, Rma::PutBcopy] {
            for len in [1, 32, 33, 80, 81] {
                let counted = traffic(|| {
                    rig.post(operation, 0..len, None);
                    flush(&rig.ep);
                });
                let inline = u64::from(wide && len <= 80);
                assert_eq!(
                    (counted.wqes, counted.writes, counted.inline_wqes),
                    (1, 1, inline),
                    "{operation:?} of {len}"
                );
                assert_eq!(counted.registrations, 0);
                rig.expect_equal(0..len);
            }
        }
    };
    Setup::new().wide().on_both_paths(body);
    Setup::new().run(body);
    Setup::new().profile(Profile::V2).wide().run(body);
}

#[test]
fn the_first_operation_may_be_rdma_from_one_side_or_both() {
    for seed in 0..4 {
        Setup::new().fabric(|config| config.seed += seed).on_both_paths(|| {
            for (operation, both) in
                Rma::ALL.into_iter().zip([false, true].into_iter().cycle()).chain([(Rma::PutZcopy, true)])
            {
                let (rig, errors) = (Rig::cold(64), fabric().counters().errors);
                let (back, home) = (rig.b.connect(&rig.a.address()).unwrap(), rig.local.key().unpack(&rig.b));
                let mut waiting = [true, both];
                // The first control packet is overtaken by the rest.
                let hold = disturb(Fault::hold().times(1));
                let mut attempt = || {
                    waiting[0] = waiting[0] && rig.try_post(operation, 0..32, None) == Status::NO_RESOURCE;
                    waiting[1] = waiting[1]
                        && operation.try_post(&back, &rig.target, &home, 32..64, None) == Status::NO_RESOURCE;
                    waiting == [false; 2]
                };
                attempt();
                settle();
                drop(hold);
                until("the handshake is done", attempt);
                flush(&rig.ep);
                flush(&back);
                rig.expect_equal(0..if both { 64 } else { 32 });
                assert_eq!(fabric().counters().errors, errors);
            }
        });
    }
}

#[test]
fn a_pending_flush_covers_a_put_that_waits_for_the_handshake() {
    Setup::new().on_both_paths(|| {
        let (rig, flushed) = (Rc::new(Rig::cold(4096)), Rc::new(Cell::new(false)));
        assert_eq!(rig.try_post(Rma::PutBcopy, 0..4096, None), Status::NO_RESOURCE);
        let (putter, flusher, flag) = (rig.clone(), rig.clone(), flushed.clone());
        let put = Pending::new(move || putter.try_post(Rma::PutBcopy, 0..4096, None));
        let done = Completion::with_callback(move |_| flag.set(true));
        let flush = Pending::new(move || match flusher.ep.flush(0, Some(&done)) {
            Status::IN_PROGRESS => Status::OK,
            status => status,
        });
        assert_eq!([rig.ep.pending_add(&put), rig.ep.pending_add(&flush)], [Status::OK; 2]);
        until("the flush completes", || flushed.get());
        rig.expect_equal(0..4096);
    });
}

#[test]
fn a_target_that_only_serves_rdma_keeps_its_handle() {
    Setup::new().run(|| {
        let rig = Rig::new(64);
        // New peers make the target look for departed ones.
        for id in 1..100 {
            Node::small(1).connected(&rig.b, id);
        }
        rig.post(Rma::PutZcopy, 0..64, None);
        flush(&rig.ep);
        rig.expect_equal(0..64);
    });
}

#[test]
fn a_transfer_may_reach_the_devices_limit_but_not_pass_it() {
    Setup::new().profile(Profile { max_rdma: 1 << 20, ..Profile::V3 }).on_both_paths(|| {
        let rig = Rig::new(2 << 20);
        for operation in [Rma::PutShort, Rma::GetBcopy, Rma::PutZcopy, Rma::GetZcopy] {
            let limit = operation.limit(&rig.a).unwrap();
            assert_eq!(rig.try_post(operation, 0..limit + 1, None), Status::INVALID_PARAM, "{operation:?}");
            rig.post(operation, 0..limit, None);
            flush(&rig.ep);
            rig.expect_equal(0..limit);
        }
        expect_log(&["efa_0", &Rma::PutShort.limit(&rig.a).unwrap().to_string()]);
    });
}

#[test]
fn a_wrong_key_or_range_fails_only_its_endpoint() {
    Setup::new().wide().on_both_paths(|| {
        let rig = Rig::new(4096);
        let mut forged = rig.target.key();
        forged.packed[0] ^= 0x55;
        let beyond = Key { address: rig.remote.address + 4090, ..rig.target.key() };
        for (key, operation) in
            [&forged, &beyond].into_iter().flat_map(|key| Rma::ALL.map(|operation| (key, operation)))
        {
            let (ep, done, before) =
                (rig.a.connect(&rig.b.address()).unwrap(), Completion::default(), rig.a.errors().len());
            post(|| operation.try_post(&ep, &rig.local, &key.unpack(&rig.a), 0..16, Some(&done)));
            rig.ep.send(10);
            until("the endpoint fails", || rig.a.errors().len() > before);
            assert_eq!(rig.a.errors()[before..].iter().map(|error| error.0).collect::<Vec<_>>(), [ep.id()]);
            assert!(finish(&done).is_error() || matches!(operation, Rma::PutShort | Rma::PutBcopy));
        }
        expect_log(&["efa_0", "remote", "key"]);
        rig.b.catch_up(&rig.ep);
        expect_bytes(&rig.local.buffer().to_vec(), &pattern(1, 4096));
        expect_bytes(&rig.target.buffer().to_vec(), &pattern(2, 4096));
    });
}

#[test]
fn a_local_range_outside_its_region_is_refused() {
    Setup::new().on_both_paths(|| {
        let rig = Rig::new(4096);
        let stranger = Buffer::new(64);
        let iov = sys::uct_iov_t {
            buffer: stranger.as_ptr().cast(),
            length: 64,
            memh: rig.local.raw(),
            stride: 0,
            count: 1,
        };
        let (ep, address, rkey, none) =
            (rig.ep.raw(), rig.remote.address, rig.remote.rkey.raw(), std::ptr::null_mut());
        // SAFETY: a live endpoint, and mapped memory that the handle does not cover.
        let statuses = unsafe {
            let ops = &(*(*ep).iface).ops;
            [
                ops.ep_put_zcopy.unwrap()(ep, &iov, 1, address, rkey, none),
                ops.ep_get_zcopy.unwrap()(ep, &iov, 1, address, rkey, none),
                ops.ep_am_zcopy.unwrap()(ep, PLAIN, std::ptr::null(), 0, &iov, 1, 0, none),
            ]
        };
        assert_eq!(statuses, [Status::INVALID_PARAM; 3]);
        expect_log(&["efa_0", "regist"]);
        rig.ep.send(10);
        rig.b.catch_up(&rig.ep);
    });
}

#[test]
fn invalidation_revokes_one_registration_before_it_returns() {
    Setup::new().on_both_paths(|| {
        let rig = Rig::new(4096);
        let (mut twin, revoked) = (rig.b.md().register(rig.target.buffer()).unwrap(), Completion::default());
        let stale =
            Key { address: rig.remote.address, packed: twin.pack_revocable().unwrap() }.unpack(&rig.a);
        let (ep, done) = (rig.a.connected(&rig.b, 1), Completion::default());
        let hold = disturb(Fault::hold());
        post(|| Rma::PutZcopy.try_post(&ep, &rig.local, &stale, 0..4096, Some(&done)));
        settle();
        assert_eq!((twin.invalidate(&revoked), revoked.calls()), (Status::OK, 1));
        drop(hold);
        assert!(finish(&done).is_error());
        expect_log(&["key"]);
        expect_bytes(&rig.target.buffer().to_vec(), &pattern(2, 4096));
        rig.post(Rma::PutZcopy, 0..4096, None);
        flush(&rig.ep);
        rig.expect_equal(0..4096);
    });
}
