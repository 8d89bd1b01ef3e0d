//! Hundreds of peers that are dead or stalled, or for which the device has no address handle.

use crate::harness::*;
use uct_srd::proto::address::Gid;
use uct_srd::proto::wire::{Header, Introduction, Kind};

const CROWD: NicId = NicId::new(0, 1);

fn roomy() -> Setup {
    Setup::new().fabric(|config| config.limits.queue_pairs = 1024)
}

/// Interfaces on one NIC, with the least that they need.
fn crowd(count: usize) -> Vec<Node> {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    let raised = rustix::process::Rlimit { current: limit.maximum, ..limit };
    rustix::process::setrlimit(rustix::process::Resource::Nofile, raised).unwrap();
    let settings = [("SRD_TX_QUEUE_LEN", "16"), ("SRD_RX_QUEUE_LEN", "16"), ("SRD_TX_BUFS_GROW", "4")];
    let (device, params) = (device(CROWD.index), IfaceParams::with(&settings));
    (0..scaled(count)).map(|_| Node::open(&device, &params).unwrap()).collect()
}

/// An endpoint to each of the crowd, which has answered.
fn connect_to_all(node: &Node, crowd: &[Node]) -> Vec<Sender> {
    let senders: Vec<_> = crowd.iter().map(|peer| node.sender(&peer.address(), 0)).collect();
    senders.iter().for_each(|sender| post(|| sender.try_short()));
    crowd.iter().zip(&senders).for_each(|(peer, sender)| peer.catch_up(sender));
    settle();
    senders
}

/// Offers each peer `count` messages, until none takes any more.
fn offer(senders: &[Sender], count: u32, kind: Am, len: usize) {
    let mut idle = 0;
    until("the senders are held back", || {
        let send = |sender: &Sender| {
            fill(
                || if sender.sent() > count { Status::NO_RESOURCE } else { sender.try_send(kind, len, None) },
            )
        };
        idle = if senders.iter().map(send).sum::<usize>() == 0 { idle + 1 } else { 0 };
        idle == 20
    });
}

#[test]
fn beside_two_hundred_dead_peers_a_healthy_one_waits_for_no_timeout() {
    roomy().on_both_paths(|| {
        let (a, healthy, doomed) = (Node::new(0), Node::new(0), crowd(200));
        let (to_healthy, senders) = (a.connected(&healthy, 0), connect_to_all(&a, &doomed));
        // The device says nothing of them for as long as this lasts.
        let silence = disturb(Fault::hold().to_nic(CROWD));
        drop(doomed);
        offer(&senders, 300, Am::Bcopy, 8000);
        assert!(
            senders.iter().all(|sender| sender.sent() > 1),
            "a peer with nothing in flight could not send"
        );

        let newcomer = Node::small(0);
        let to_newcomer = a.sender(&newcomer.address(), 0);
        for (sender, peer) in [(&to_healthy, &healthy), (&to_newcomer, &newcomer)] {
            sender.send(scaled(1000));
            flush(sender);
            peer.catch_up(sender);
        }
        assert!(a.errors().is_empty(), "the device has given up already");

        drop(silence);
        until("every dead peer is reported", || a.errors().len() >= senders.len());
        settle();
        assert_eq!(a.errors().len(), senders.len());
        assert!(senders.iter().all(|sender| a.errors().iter().any(|error| error.0 == sender.id())));
        to_healthy.send(100);
        healthy.catch_up(&to_healthy);
    });
}

#[test]
fn past_the_limit_of_silent_peers_a_healthy_one_waits_for_the_device_and_loses_nothing() {
    roomy().set("UCX_SRD_TX_QUEUE_LEN", "16").run(|| {
        let (a, healthy, doomed) = (Node::new(0), Node::new(0), crowd(200));
        let (to_healthy, senders) = (a.connected(&healthy, 0), connect_to_all(&a, &doomed));
        let silence = disturb(Fault::hold().to_nic(CROWD));
        drop(doomed);
        offer(&senders, 10, Am::Bcopy, 100);
        assert_eq!(to_healthy.try_short(), Status::NO_RESOURCE);
        drop(silence);
        to_healthy.send(100);
        healthy.catch_up(&to_healthy);
        assert!(!a.errors().is_empty() && a.errors().iter().all(|error| error.0 != to_healthy.id()));
    });
}

/// What holds the sender's buffers to a few.
#[derive(Clone, Copy, PartialEq, serde::Serialize, serde::Deserialize)]
enum Ceiling {
    Nothing,
    Setting,
    PinnedMemory,
}

fn five_hundred_stall(ceiling: Ceiling) {
    const MESSAGES: u32 = 183;
    let a = Node::with(0, &[("SRD_TX_MAX_BUFS", if ceiling == Ceiling::Setting { "128" } else { "inf" })]);
    let (healthy, stalled) = (Node::new(0), crowd(500));
    let (to_healthy, senders) = (a.connected(&healthy, 0), connect_to_all(&a, &stalled));
    let pinned = || fabric().nic_counters(NicId::new(0, 0)).pinned_bytes;
    let before = pinned();
    if ceiling == Ceiling::PinnedMemory {
        fabric().set_limits(Limits { pinned_bytes: before, ..fabric().config().limits });
    }

    let stall = disturb(Fault::not_ready().to_nic(CROWD));
    stalled.iter().for_each(|node| node.driver.pause());
    offer(&senders, MESSAGES, Am::Bcopy, 48);
    let mut most = pinned();
    for _ in 0..scaled(20) {
        to_healthy.send(50);
        flush(&to_healthy);
        most = most.max(pinned());
    }
    healthy.catch_up(&to_healthy);
    assert!(a.counter("retries") > 0 && stalled.iter().all(|node| node.received(0) == 1));
    // Only what is in the device needs a buffer, so the send queue bounds them.
    let bound = a.counter("tx_queue_len") * (10 << 10);
    assert!(most - before <= bound, "{} bytes were pinned for 48-byte messages", most - before);

    fabric().set_limits(fabric().config().limits);
    drop(stall);
    stalled.iter().for_each(|node| node.driver.resume());
    stalled.iter().zip(&senders).for_each(|(node, sender)| node.catch_up(sender));
    until("the buffers are given back", || pinned() - before <= bound / 2);
    assert!(a.errors().is_empty());
    if ceiling == Ceiling::PinnedMemory {
        assert!(take_complaints().len() < 10);
    }
}

#[test]
fn five_hundred_stalled_receivers_pin_little_and_hold_up_nobody() {
    for ceiling in [Ceiling::Nothing, Ceiling::Setting, Ceiling::PinnedMemory] {
        roomy().run_with(ceiling, five_hundred_stall);
    }
}

#[test]
fn nine_thousand_senders_without_a_handle_lose_no_message() {
    Setup::new().fabric(|config| config.limits.address_handles = 1).on_both_paths(|| {
        let receiver = Node::new(0);
        let to = receiver.queue_pair();
        let _takes_the_handle = receiver.connected(&receiver, 0);
        // No machine has room for so many interfaces, so the test writes their packets.
        let (senders, mut header) = (scaled(9000) as u16, Header(0).with(Kind::Message, PLAIN));
        for round in 0..2 {
            for qp in 0..senders {
                let from = Introduction {
                    gid: Gid(CROWD.gid()),
                    qkey: 7 + u32::from(qp),
                    conn_sn: 1,
                    to: to.qkey,
                    taken: 0,
                };
                inject(
                    CROWD,
                    qp,
                    to,
                    Some(header.0),
                    &[&from.emit()[..], &qp.to_le_bytes(), &[round]].concat(),
                );
            }
            let expected: Vec<_> =
                (0..senders).map(|qp| [&qp.to_le_bytes()[..], &[round]].concat()).collect();
            assert!(receiver.receive(senders.into()) == expected);
            header = header.next();
        }
        assert_eq!(receiver.counter("dropped"), 0);
        assert!(expect_log(&["efa_0", "address handle"]).len() < 20);
    });
}

#[test]
fn probes_back_off_while_address_handles_are_short() {
    let setup = roomy().fabric(|config| (config.limits.address_handles, config.hosts[0].nics) = (1, 3));
    setup.run(|| {
        let (receiver, known, late) = (Node::new(0), crowd(500), Node::small(2));
        let senders: Vec<_> =
            (0..).zip(&known).map(|(id, node)| node.sender(&receiver.address(), id)).collect();
        senders.iter().for_each(|sender| post(|| sender.try_short()));
        senders.iter().for_each(|sender| receiver.catch_up(sender));
        settle();

        let (without_handle, before) = (late.sender(&receiver.address(), 1000), receiver.counter("wqes"));
        let start = Instant::now();
        while start.elapsed() < Duration::from_secs(3) {
            without_handle.send(1);
            receiver.catch_up(&without_handle);
        }
        // Pauses that double from 10 ms allow 9 rounds, and a busy machine can make them start again.
        let rounds = (receiver.counter("wqes") - before) / known.len() as u64;
        assert!((1..40).contains(&rounds), "each sender was probed {rounds} times");
        assert!(late.errors().is_empty() && receiver.errors().is_empty());
        expect_log(&["efa_0", "address handle"]);
    });
}

/// A cost for each endpoint that grew with their number would take far longer than `until` waits.
#[test]
fn backlogged_endpoints_are_fenced_and_destroyed_at_a_flat_cost() {
    Setup::new().run(|| {
        let (Rig { ep, a, b, .. }, count) = (&Rig::new(8), scaled(300_000));
        let stall = disturb(Fault::not_ready());
        saturate(|| ep.try_short());
        let address = b.address();
        let backlogged = |_| {
            let (ep, request) = (a.connect(&address).unwrap(), Pending::new(|| Status::NO_RESOURCE));
            assert_eq!(
                (ep.am_short(PLAIN, 0, &[]), ep.pending_add(&request)),
                (Status::NO_RESOURCE, Status::OK)
            );
            (ep, request)
        };
        let mut endpoints: Vec<_> = (0..count).map(backlogged).collect();
        rng().shuffle(&mut endpoints);
        until("all are destroyed", || {
            for (ep, _request) in endpoints.split_off(endpoints.len().saturating_sub(1000)) {
                assert_eq!((a.fence(), ep.pending_purge().len()), (Status::OK, 1));
            }
            endpoints.is_empty()
        });
        drop(stall);
        ep.send(100);
        b.catch_up(ep);
        assert!(a.errors().is_empty());
    });
}
