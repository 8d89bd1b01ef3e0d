//! Cancel, destroy and close with operations in flight, also from inside callbacks.

use std::{sync::mpsc, thread};

use crate::harness::*;

type Slot = Rc<RefCell<Option<Sender>>>;

/// Drops `owner`, which has to wait for zero-copy requests until another thread ends their hold.
fn drop_and_expect_a_wait<T>(owner: T, hold: Disturbance) {
    let (release, released) = mpsc::channel();
    thread::spawn(move || {
        thread::sleep(Duration::from_millis(50));
        release.send(()).unwrap();
        drop(hold);
    });
    drop(owner);
    assert!(released.try_recv().is_ok(), "it went while the device had its memory");
}

#[test]
fn destroying_an_endpoint_waits_until_the_device_has_let_go() {
    for setup in [Setup::new(), Setup::new().free_running()] {
        setup.on_both_paths(|| {
            let Rig { ep, remote, local, target: _target, a: _a, b: _b } = Rig::new(64 << 10);
            let hold = disturb(Fault::hold());
            post(|| Rma::GetZcopy.try_post(&ep, &local, &remote, 0..64 << 10, None));
            drop_and_expect_a_wait(ep, hold);
            local.buffer().write(0, &pattern(9, 64 << 10));
            settle();
            expect_bytes(&local.buffer().to_vec(), &pattern(9, 64 << 10));
        });
    }
}

#[test]
fn after_a_cancel_nothing_touches_the_buffer() {
    Setup::new().on_both_paths(|| {
        let rig = Rig::new(64 << 10);
        let survivor = rig.a.connected(&rig.b, 1);
        let (operations, cancelled) = (Completion::default(), Completion::default());
        let hold = disturb(Fault::hold());
        for index in 0..16 {
            let kind = [Rma::GetZcopy, Rma::GetBcopy, Rma::PutZcopy][index % 3];
            rig.post(kind, index << 12..(index + 1) << 12, Some(&operations));
            post(|| rig.ep.try_send(Am::Zcopy, 500, Some(&operations)));
            survivor.send(1);
        }
        assert_eq!(rig.ep.flush(sys::UCT_FLUSH_FLAG_CANCEL, Some(&cancelled)), Status::IN_PROGRESS);
        settle();
        assert_eq!(cancelled.calls(), 0, "the device still holds the buffers");
        drop(hold);
        finish(&cancelled);
        assert_eq!((operations.outstanding(), operations.calls()), (0, 1));
        rig.local.buffer().write(0, &pattern(9, 64 << 10));
        let target = rig.target.buffer().to_vec();
        survivor.send(100);
        rig.b.catch_up(&survivor);
        expect_bytes(&rig.local.buffer().to_vec(), &pattern(9, 64 << 10));
        expect_bytes(&rig.target.buffer().to_vec(), &target);
    });
}

#[test]
fn a_cancel_finishes_at_a_stalled_receiver_and_leaves_no_hole() {
    Setup::new().on_both_paths(|| {
        let (a, b) = (Node::small(0), Node::small(1));
        let (doomed, survivor) = (Rc::new(a.connected(&b, 0)), a.connected(&b, 1));
        let sends = Completion::default();
        b.driver.pause();
        saturate(|| doomed.try_send(Am::Zcopy, 300, Some(&sends)));
        assert_eq!(doomed.pending_add(&doomed.short_request()), Status::OK);
        flush_with(&doomed, sys::UCT_FLUSH_FLAG_CANCEL);
        assert_eq!((sends.outstanding(), sends.status()), (0, Status::CANCELED));
        assert_eq!(doomed.pending_purge().len(), 1);
        drop(doomed);
        // Cancelled messages may be missing, so only the survivor's are checked.
        b.on_am(NUMBERED, |_| {});
        b.driver.resume();
        (0..200).for_each(|index| post(|| survivor.am_bcopy(PLAIN, &pattern(index, 100), 0)));
        (0..).zip(b.receive(200)).for_each(|(index, message)| expect_bytes(&message, &pattern(index, 100)));
    });
}

#[test]
fn accepted_messages_outlive_their_endpoint() {
    Setup::new().on_every_path(|| {
        let (a, b) = (Node::new(0), Node::small(1));
        for id in 0..10 {
            let sender = a.sender(&b.address(), id);
            (0..100).for_each(|_| post(|| sender.try_send(Am::Bcopy, 200, None)));
            drop(sender);
            until("all arrive", || b.received(id) == 100);
        }
        assert!(a.errors().is_empty());
    });
}

#[test]
fn no_callback_names_a_destroyed_endpoint() {
    Setup::new().on_both_paths(|| {
        let Rig { ep, remote, local, a, b, .. } = Rig::new(4096);
        let hold = disturb(Fault::hold());
        ep.send(10);
        post(|| Rma::GetBcopy.try_post(&ep, &local, &remote, 0..4096, None));
        post(|| ep.try_send(Am::Zcopy, 8000, None));
        let failure = disturb(Fault::fail(device_status::UNRESPONSIVE).only(Operation::Send));
        drop_and_expect_a_wait(ep, hold);
        settle();
        assert!(failure.hits() > 0 && a.errors().is_empty());
        expect_bytes(&local.buffer().to_vec(), &pattern(1, 4096));
        drop(failure);
        a.connected(&b, 1);
    });
}

/// Gives up the endpoint in the slot as UCP does, and puts a new one there.
fn replace(slot: &Slot, fresh: &Slot) {
    let Some(next) = fresh.take() else { return };
    let old = slot.replace(Some(next)).unwrap();
    old.pending_purge();
    old.flush(sys::UCT_FLUSH_FLAG_CANCEL, None);
    let peer = old.iface().address();
    drop(old.iface().connect(&peer).unwrap());
}

#[test]
fn any_callback_may_cancel_purge_create_and_destroy() {
    for callback in ["message", "completion", "flush", "pending", "error"] {
        Setup::new().run_with(callback.to_owned(), |callback| {
            let (a, b) = (Node::small(0), Node::new(1));
            let [slot, fresh] = [0, 1].map(|id| Slot::new(RefCell::new(Some(a.connected(&b, id)))));
            b.on_am(NUMBERED, |_| {});
            let back = b.connect(&a.address()).unwrap();
            let slots = (slot.clone(), fresh.clone());
            let act = move || replace(&slots.0, &slots.1);
            let (on_done, on_pending) = (act.clone(), act.clone());
            let done = Completion::with_callback(move |_| on_done());
            {
                let guard = slot.borrow();
                let ep = guard.as_ref().unwrap();
                ep.try_send(Am::Zcopy, 100, (callback == "completion").then_some(&done));
                ep.flush(0, (callback == "flush").then_some(&done));
                fill(|| ep.try_any());
                if callback == "pending" {
                    let request = Pending::new(move || {
                        on_pending();
                        Status::OK
                    });
                    assert_eq!(ep.pending_add(&request), Status::OK);
                }
                (0..5).for_each(|_| {
                    assert_eq!(ep.pending_add(&Pending::new(|| Status::NO_RESOURCE)), Status::OK)
                });
                if callback == "error" {
                    a.on_error(move |_, _| act());
                    assert_eq!(ep.invalidate(), Status::OK);
                } else {
                    a.on_am(PLAIN, move |_| act());
                }
            }
            if callback == "message" {
                post(|| back.am_short(PLAIN, 0, &[]));
            }
            until("the callback runs", || fresh.borrow().is_none());
            let survivor = slot.take().unwrap();
            post(|| survivor.am_bcopy(PLAIN, b"still here", 0));
            assert_eq!(b.receive(1), [b"still here"]);
            assert_eq!(a.errors().len(), usize::from(callback == "error"));
        });
    }
}

#[test]
fn closing_with_everything_in_flight_frees_the_device() {
    Setup::new().on_every_path(|| {
        let rig = Rig::new(4096);
        let hold = disturb(Fault::hold());
        Rma::offered(&rig.a).into_iter().for_each(|operation| rig.post(operation, 0..32, None));
        fill(|| rig.ep.try_any());
        settle();
        drop_and_expect_a_wait(rig, hold);
        drain_device();
        let left = fabric().counters();
        assert_eq!([left.queue_pairs, left.completion_queues, left.address_handles, left.regions], [0; 4]);
    });
}
