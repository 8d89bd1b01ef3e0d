//! Flush and fence.

use crate::harness::*;

const BLOCK: usize = 48;

#[test]
fn a_flush_waits_for_every_earlier_operation() {
    Setup::new().on_every_path(|| {
        let rig = Rig::new(4096);
        assert_eq!((rig.ep.flush(0, None), rig.a.flush()), (Status::OK, Status::OK));
        for flags in [sys::UCT_FLUSH_FLAG_LOCAL, sys::UCT_FLUSH_FLAG_REMOTE] {
            let (sends, flushed) = (Completion::default(), Completion::default());
            let hold = disturb(Fault::hold().times(1));
            post(|| rig.ep.try_send(Am::Zcopy, 100, Some(&sends)));
            until("the first is held", || hold.hits() == 1);
            (0..20).for_each(|_| post(|| rig.ep.try_send(Am::Zcopy, 100, Some(&sends))));
            assert_eq!(retry(|| rig.ep.flush(flags, Some(&flushed))), Status::IN_PROGRESS);
            settle();
            assert_eq!(flushed.calls(), 0);
            assert_ne!(rig.a.flush(), Status::OK);
            drop(hold);
            assert_eq!((finish(&flushed), flushed.calls(), sends.outstanding()), (Status::OK, 1, 0));
            until("the interface is idle", || rig.a.flush() == Status::OK);
        }
        rig.b.catch_up(&rig.ep);
    });
}

#[test]
fn a_flush_waits_neither_for_later_operations_nor_for_other_endpoints() {
    Setup::new().on_both_paths(|| {
        let rig = Rig::new(4096);
        let (other, flushed) = (rig.a.connected(&rig.b, 1), Completion::default());
        let _hold = disturb(Fault::hold().only(Operation::Read));
        post(|| Rma::GetZcopy.try_post(&other, &rig.local, &rig.remote, 0..8, None));
        rig.post(Rma::PutZcopy, 8..16, None);
        assert_eq!(rig.ep.flush(0, Some(&flushed)), Status::IN_PROGRESS);
        rig.post(Rma::GetZcopy, 16..24, None);
        assert_eq!(finish(&flushed), Status::OK);
        rig.expect_equal(8..16);
    });
}

#[test]
fn a_flushed_put_is_in_target_memory() {
    Setup::new().wide().on_both_paths(|| {
        let rig = Rig::new(60 * BLOCK);
        rig.b.driver.pause();
        for round in 0..40 {
            rig.local.buffer().write(0, &pattern(round, 60 * BLOCK));
            (0..60).for_each(|index| rig.post(Rma::ALL[index % 3], index * BLOCK..(index + 1) * BLOCK, None));
            if round % 2 == 0 {
                flush(&rig.ep);
            } else {
                until("the interface is idle", || rig.a.flush() == Status::OK);
            }
            rig.expect_equal(0..60 * BLOCK);
        }
    });
}

/// Puts, calls `fence`, and sends on the endpoint that `notifier` picks, while the put is held.
/// Returns whether the data was there when the message arrived.
fn data_precedes_message(put: Rma, other_endpoint: bool, fence: fn(&Rig) -> Status) -> bool {
    let rig = Rig::new(BLOCK);
    let other = rig.a.connected(&rig.b, 1);
    let notifier = if other_endpoint { &other } else { &rig.ep };
    let (target, seen) = (rig.target.buffer().clone(), Rc::new(RefCell::new(None)));
    let sink = seen.clone();
    rig.b.on_am(PLAIN, move |_| *sink.borrow_mut() = Some(target.to_vec()));
    let hold = disturb(Fault::hold().only(Operation::Write));
    rig.post(put, 0..BLOCK, None);
    assert_eq!(fence(&rig), Status::OK);
    let early = notifier.am_short(PLAIN, 0, &[]);
    settle();
    drop(hold);
    if early == Status::NO_RESOURCE {
        post(|| notifier.am_short(PLAIN, 0, &[]));
    }
    until("the message arrives", || seen.borrow().is_some());
    flush(&rig.ep);
    seen.take() == Some(rig.local.buffer().to_vec())
}

#[test]
fn a_fence_puts_the_data_before_the_message() {
    Setup::new().wide().on_both_paths(|| {
        assert!(!data_precedes_message(Rma::PutZcopy, false, |_| Status::OK), "the fabric does not reorder");
        for put in [Rma::PutShort, Rma::PutBcopy, Rma::PutZcopy] {
            assert!(data_precedes_message(put, false, |rig| rig.ep.fence()), "{put:?}");
            assert!(data_precedes_message(put, false, |rig| rig.a.fence()), "{put:?}");
        }
        assert!(
            !data_precedes_message(Rma::PutZcopy, true, |rig| rig.ep.fence()),
            "a fence stopped another endpoint"
        );
    });
}

#[test]
fn fences_order_puts_and_gets_of_the_same_bytes() {
    Setup::new().wide().on_both_paths(|| {
        let (rig, mut rng) = (Rig::new(BLOCK), rng());
        let rounds = scaled(500);
        let (sources, sinks) = (patterned(5, rounds * BLOCK), Buffer::new(rounds * BLOCK));
        let (sources, sinks) = (Window::new(&rig.a, &sources), Window::new(&rig.a, &sinks));
        let Remote { address, rkey } = &rig.remote;
        for range in (0..rounds).map(|round| round * BLOCK..(round + 1) * BLOCK) {
            let mut fence =
                || assert_eq!(if rng.bool() { rig.ep.fence() } else { rig.a.fence() }, Status::OK);
            (0..4).for_each(|_| rig.post(Rma::PutShort, 0..BLOCK, None));
            fence();
            post(|| rig.ep.put_zcopy(&[sources.iov(range.clone())], *address, rkey, None));
            fence();
            post(|| rig.ep.get_zcopy(&[sinks.iov(range.clone())], *address, rkey, None));
            fence();
        }
        flush(&rig.ep);
        expect_bytes(&sinks.buffer().to_vec(), &sources.buffer().to_vec());
    });
}

#[test]
fn a_fence_covers_requests_that_are_still_pending() {
    Setup::new().run(|| {
        for fence in [|rig: &Rig| rig.ep.fence(), |rig: &Rig| rig.a.fence()] {
            let rig = Rc::new(Rig::cold(2 * BLOCK));
            let put = |range: std::ops::Range<usize>| {
                assert_eq!(rig.try_post(Rma::PutZcopy, range.clone(), None), Status::NO_RESOURCE);
                let owner = Rc::downgrade(&rig);
                let request = Pending::new(move || {
                    match owner.upgrade().unwrap().try_post(Rma::PutZcopy, range.clone(), None) {
                        Status::IN_PROGRESS => Status::OK,
                        status => status,
                    }
                });
                assert_eq!(rig.ep.pending_add(&request), Status::OK);
                request
            };
            let hold = disturb(Fault::hold().only(Operation::Write).times(1));
            let _requests = (put(0..BLOCK), fence(&rig), put(BLOCK..2 * BLOCK));
            until("the first put is held", || hold.hits() == 1);
            settle();
            assert_ne!(rig.target.buffer().read(BLOCK..2 * BLOCK), rig.local.buffer().read(BLOCK..2 * BLOCK));
            drop(hold);
            flush(&rig.ep);
            rig.expect_equal(0..2 * BLOCK);
        }
    });
}
