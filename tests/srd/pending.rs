//! Pending queues: order, fairness, purging and shared packets.

use crate::harness::*;

/// Queues requests that send a message each and then note their number.
fn queue(sender: &Rc<Sender>, numbers: std::ops::Range<u32>, ran: &Rc<RefCell<Vec<u32>>>) -> Vec<Pending> {
    let add = |number| {
        let (ep, ran) = (sender.clone(), ran.clone());
        let request = Pending::new(move || {
            let status = ep.try_any();
            if status.is_error() {
                return status;
            }
            ran.borrow_mut().push(number);
            Status::OK
        });
        assert_eq!(sender.pending_add(&request), Status::OK);
        request
    };
    numbers.map(add).collect()
}

#[test]
fn adding_is_busy_exactly_when_a_send_would_succeed() {
    Setup::new().on_every_path(|| {
        let (a, b) = (Node::small(0), Node::new(1));
        let (sender, mut rng) = (Rc::new(a.sender(&b.address(), 0)), rng());
        let (request, mut seen) = (sender.short_request(), [0, 0]);
        for _ in 0..scaled(20_000).max(2000) {
            let queued = sender.pending_add(&request);
            sender.pending_purge();
            let sent = sender.try_any();
            assert_eq!(
                queued,
                if sent == Status::NO_RESOURCE { Status::OK } else { Status::BUSY },
                "sent: {sent}"
            );
            seen[usize::from(queued == Status::OK)] += 1;
            match rng.u8(..100) {
                0 => assert_eq!(sender.fence(), Status::OK),
                1..10 => _ = turn(),
                _ => {}
            }
        }
        assert!(seen[0] > 0 && seen[1] > 0);
        b.catch_up(&sender);
    });
}

#[test]
fn requests_run_in_order_and_nothing_overtakes_them() {
    Setup::new().on_every_path(|| {
        let (a, b) = (Node::small(0), Node::new(1));
        let (sender, ran) = (Rc::new(a.connected(&b, 0)), Rc::new(RefCell::new(Vec::new())));
        let (ep, progress) = (sender.clone(), ran.clone());
        let try_to_overtake = move || {
            if progress.borrow().len() < 500 {
                assert_eq!(ep.try_short(), Status::NO_RESOURCE);
                assert_eq!(ep.flush(0, None), Status::NO_RESOURCE);
            }
        };
        let from_callback = try_to_overtake.clone();
        let done = Completion::with_callback(move |_| from_callback());
        post(|| sender.try_send(Am::Zcopy, 100, Some(&done)));
        fill(|| sender.try_short());
        queue(&sender, 0..500, &ran);
        until("the queue empties", || {
            try_to_overtake();
            ran.borrow().len() == 500
        });
        assert!(ran.borrow().iter().copied().eq(0..500));
        b.catch_up(&sender);
        assert_eq!(finish(&done), Status::OK);
    });
}

#[test]
fn a_request_in_progress_keeps_its_place() {
    Setup::new().on_both_paths(|| {
        let (a, b) = (Node::small(0), Node::new(1));
        let (sender, ran) = (Rc::new(a.connected(&b, 0)), Rc::default());
        let (ep, left) = (sender.clone(), Rc::new(Cell::new(300)));
        let parts = left.clone();
        let long = Pending::new(move || match ep.try_send(Am::Bcopy, 2000, None) {
            Status::OK if parts.replace(parts.get() - 1) > 1 => Status::IN_PROGRESS,
            status => status,
        });
        fill(|| sender.try_short());
        assert_eq!(sender.pending_add(&long), Status::OK);
        queue(&sender, 0..1, &ran);
        until("the second request runs", || !ran.borrow().is_empty());
        assert_eq!(left.get(), 0);
        b.catch_up(&sender);
    });
}

#[test]
fn endpoints_take_turns() {
    Setup::new().on_both_paths(|| {
        let (a, peers) = (Node::small(0), [Node::new(1), Node::new(1)]);
        let senders: Vec<_> =
            (0..4).map(|id| Rc::new(a.connected(&peers[usize::from(id % 2)], id))).collect();
        let ran = Rc::default();
        senders.iter().for_each(|sender| _ = fill(|| sender.try_short()));
        for (index, sender) in (0..).zip(&senders) {
            queue(sender, index * 2000..(index + 1) * 2000, &ran);
        }
        until("the queues empty", || ran.borrow().len() == 8000);
        for index in 0..4 {
            let early = ran.borrow()[..4000].iter().filter(|&&number| number / 2000 == index).count();
            assert!(early > 500, "endpoint {index} had {early} of the first 4000 turns");
            peers[index as usize % 2].catch_up(&senders[index as usize]);
        }
    });
}

#[test]
fn purging_returns_one_endpoints_requests_in_order_without_running_them() {
    Setup::new().on_both_paths(|| {
        let (a, b) = (Node::small(0), Node::new(1));
        let [purged, other] = [0, 1].map(|id| Rc::new(a.connected(&b, id)));
        let ran = Rc::default();
        fill(|| purged.try_short());
        let requests = queue(&purged, 0..50, &ran);
        queue(&other, 50..100, &ran);
        assert!(purged.pending_purge() == requests);
        purged.send(10);
        until("the other queue empties", || ran.borrow().len() >= 50);
        assert!(ran.borrow().iter().copied().eq(50..100));
        b.catch_up(&purged);
        b.catch_up(&other);
    });
}

#[test]
fn small_messages_share_entries_under_a_backlog() {
    Setup::new().on_every_path(|| {
        let (a, b) = (Node::small(0), Node::new(1));
        let sender = Rc::new(a.connected(&b, 0));
        let hold = disturb(Fault::hold());
        fill(|| sender.try_short());
        drain_device();
        (0..4000).for_each(|_| assert_eq!(sender.pending_add(&sender.short_request()), Status::OK));
        let total = sender.sent() + 4000;
        let counted = traffic(|| {
            drop(hold);
            until("all arrive", || b.received(0) == total);
        });
        assert!(counted.wqes <= 4000 / 8, "{} entries for 4000 messages", counted.wqes);
    });
}

#[test]
fn a_lone_request_does_not_wait_for_company() {
    Setup::new().on_both_paths(|| {
        let (a, b) = (Node::small(0), Node::new(1));
        let sender = Rc::new(a.connected(&b, 0));
        fill(|| sender.try_short());
        let total = sender.sent() + 1;
        assert_eq!(sender.pending_add(&sender.short_request()), Status::OK);
        until("the request runs", || sender.sent() == total);
        a.driver.pause();
        b.catch_up(&sender);
    });
}
