//! Receivers that stop polling, and the smallest queues.

use crate::harness::*;

#[test]
#[serial_test::serial(both_cores)]
fn seven_senders_wait_five_seconds_for_a_stalled_receiver() {
    Setup::hosts(8).run(|| {
        let count = scaled(3000).max(600);
        let (stalled, healthy) =
            (Node::with(0, &[("SRD_RX_QUEUE_LEN", "16"), ("SRD_RX_MAX_BUFS", "16")]), Node::new(0));
        stalled.driver.pause();
        let flood = |(id, count): (u16, usize)| {
            let (link, node) = (Link::parent(), Node::new(0));
            let (to_stalled, to_healthy) =
                (node.sender(&link.recv_address(), id), node.sender(&link.recv_address(), id));
            saturate(|| to_stalled.try_any());
            to_healthy.send(count);
            let footprint = Footprint::now();
            // Sleeping between attempts leaves the cores to the other tests.
            while !link.is_ready() {
                fill(|| to_stalled.try_any());
                turn();
                std::thread::sleep(Duration::from_millis(2));
            }
            footprint.expect_level();
            link.recv::<()>();
            to_stalled.send(count);
            link.send(to_stalled.sent());
            link.linger();
            assert!(node.errors().is_empty() && node.counter("retries") > 0);
        };
        let senders: Vec<_> =
            (1..8).map(|id| Process::on(id.into()).spawn_with((id, count), flood)).collect();
        for sender in &senders {
            sender.send_address(stalled.address());
            sender.send_address(healthy.address());
        }
        let start = Instant::now();
        until("the other peer has everything", || (1..8).all(|id| healthy.received(id) == count as u32));
        std::thread::sleep(Duration::from_secs(5).saturating_sub(start.elapsed()));
        stalled.driver.resume();
        senders.iter().for_each(|sender| sender.send(()));
        for (id, sender) in (1..).zip(&senders) {
            let sent: u32 = sender.recv();
            until("the backlog arrives", || stalled.received(id) == sent);
        }
        senders.into_iter().for_each(Peer::join);
    });
}

#[test]
fn several_stalled_receivers_stall_nobody_else() {
    let body = || {
        let (a, healthy) = (Node::new(0), Node::new(1));
        // With the background thread, a receiver takes megabytes before it stalls, so only one has it.
        let open = |background| Node::with(1, &[("SRD_RX_QUEUE_LEN", "64"), ("SRD_BACKGROUND", background)]);
        let stalled = ["y", "n", "n", "n", "n", "n"].map(open);
        let senders: Vec<_> = stalled.iter().map(|node| a.connected(node, 0)).collect();
        for (node, sender) in stalled.iter().zip(&senders) {
            node.driver.pause();
            saturate(|| sender.try_any());
        }
        let to_healthy = a.sender(&healthy.address(), 0);
        for _ in 0..scaled(100) {
            senders.iter().for_each(|sender| _ = fill(|| sender.try_any()));
            to_healthy.send(20);
            flush(&to_healthy);
        }
        healthy.catch_up(&to_healthy);
        for (node, sender) in stalled.iter().zip(&senders) {
            node.driver.resume();
            sender.send(100);
            node.catch_up(sender);
        }
        assert!(a.errors().is_empty());
    };
    Setup::new().on_both_paths(body);
    // These devices retry for ever.
    Setup::new().profile(Profile { rnr_retry: false, ..Profile::V3 }).run(body);
    Setup::new().profile(Profile::V1).run(body);
}

#[test]
fn random_refusals_of_data_and_control_lose_nothing() {
    Setup::new().on_both_paths(|| {
        let fault =
            disturb(Fault::fail(device_status::REMOTE_NOT_READY).only(Operation::Send).probability(0.3));
        for _ in 0..4 {
            let (rig, done) = (Rig::cold(64), Completion::default());
            rig.post(Rma::PutZcopy, 0..64, Some(&done));
            (0..100).for_each(|len| post(|| rig.ep.try_send(Am::Zcopy, 8 + len, Some(&done))));
            rig.ep.send(scaled(500));
            flush(&rig.ep);
            rig.b.catch_up(&rig.ep);
            rig.expect_equal(0..64);
            assert!(done.outstanding() == 0 && rig.a.errors().is_empty() && rig.a.counter("retries") > 0);
        }
        assert!(fault.hits() > 0);
    });
}

#[test]
fn one_held_packet_bounds_what_the_receiver_must_keep() {
    Setup::new().on_both_paths(|| {
        let Rig { ep, b, .. } = &Rig::new(8);
        let hold = disturb(Fault::hold().times(1));
        ep.send(1);
        until("it is held", || hold.hits() == 1);
        let packets = traffic(|| _ = saturate(|| ep.try_short())).received;
        assert!((1..1024).contains(&packets), "{packets} packets went past the held one");
        assert_eq!(b.received(0), 1);
        drop(hold);
        b.catch_up(ep);
    });
}

#[test]
fn the_smallest_queues_never_overrun() {
    Setup::new().on_every_path(|| {
        let open = |len: u32| {
            let len = len.to_string();
            Node::open(
                &device(0),
                &IfaceParams::with(&[("SRD_TX_QUEUE_LEN", &len), ("SRD_RX_QUEUE_LEN", &len)]),
            )
            .ok()
        };
        let nodes: Vec<_> = (0..3).map(|_| (1..=64).find_map(open).unwrap()).collect();
        take_complaints();
        let routes = || (0..9).map(|id| (id, &nodes[usize::from(id / 3)], &nodes[usize::from(id % 3)]));
        let senders: Vec<_> = routes().map(|(id, from, to)| from.sender(&to.address(), id)).collect();
        for _ in 0..scaled(50) {
            // Every send and receive completes while nobody polls. The device reports any overflow.
            senders.iter().for_each(|sender| _ = fill(|| sender.try_any()));
            drain_device();
            senders.iter().for_each(|sender| sender.send(1));
        }
        routes().zip(&senders).for_each(|((_, _, to), sender)| to.catch_up(sender));
    });
}
