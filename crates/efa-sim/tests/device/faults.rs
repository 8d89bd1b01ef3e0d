//! Faults and limits.

use std::time::Duration;

use efa_fabric::{Config, Fault, Limits, NicId, Operation, Profile, QueuePair};
use efa_io::cq::status::*;

use crate::{harness::*, port::*};

#[test]
fn infinite_retry_waits_in_order_and_stalls_no_other_peer() {
    on_fabric(by_hand(Profile::V2), |inside| {
        let ((mut a, mut b, slow), mut c) = (pair(on(0), on(1)), Port::open(on(2)));
        (0..10).for_each(|index| a.post(slow.inline(b"").immediate(index)));
        c.receive(0, c.memory(8));
        a.post(a.connect(&c).inline(b""));
        assert_eq!((inside.run(), c.drain().len()), (1, 1));
        for index in 0..10 {
            b.receive(0, b.memory(8));
            assert_eq!((inside.run(), b.wait().immediate), (1, index));
        }
        assert_eq!(a.statuses(), [OK; 11]);
    });
}

#[test]
fn finite_retry_ends_undelivered() {
    on_fabric(by_hand(Profile::V2), |inside| {
        let (mut a, mut b, peer) = pair(on(0).with(|qp| qp.rnr_retry = 3), on(1));
        a.post(peer.inline(b""));
        inside.run();
        assert_eq!((a.statuses(), inside.fabric.counters().not_ready), (vec![REMOTE_NOT_READY], 4));

        b.receive(0, b.memory(8));
        inside.fabric.add_fault(Fault::not_ready().times(6)).unwrap();
        for (status, delivered) in [(REMOTE_NOT_READY, 0), (OK, 1)] {
            a.post(peer.inline(b""));
            inside.run();
            assert_eq!((a.statuses(), b.drain().len()), (vec![status], delivered));
        }
    });
}

#[test]
fn retry_cannot_be_set_without_the_capability() {
    on_fabric(by_hand(Profile { rnr_retry: false, ..Profile::V2 }), |_| {
        assert_eq!(Port::try_open(on(0).with(|qp| qp.rnr_retry = 0)).err(), Some(libc::EOPNOTSUPP));
    });
}

#[test]
fn each_status_can_be_injected_into_chosen_requests() {
    on_fabric(by_hand(Profile::V2), |inside| {
        let (mut a, b, peer) = pair(on(0), on(1));
        let (local, remote, fabric) = (a.memory(8), b.memory(8), &inside.fabric);
        fabric.add_fault(Fault::fail(1).to_nic(NicId::new(0, 2))).unwrap();
        fabric.add_fault(Fault::fail(1).from_qp(9)).unwrap();
        for status in 1..=20 {
            let fault =
                fabric.add_fault(Fault::fail(status).only(Operation::Write).after(1).times(1)).unwrap();
            (0..3).for_each(|_| {
                [peer.read(local, remote), peer.write(local, remote)].into_iter().for_each(|wqe| a.post(wqe))
            });
            inside.run();
            assert_eq!((a.statuses(), fabric.fault_hits(fault)), (vec![OK, OK, OK, status, OK, OK], 1));
        }
        let counters = fabric.counters();
        assert_eq!([counters.errors, counters.refused, counters.undelivered], [20, 1, 5]);
        local.set(b"arrives!");
        let fault = fabric.add_fault(Fault::fail_after_delivery(REMOTE_RESET).probability(0.5)).unwrap();
        (0..64).for_each(|_| a.post(peer.write(local, remote)));
        let before = fabric.counters();
        inside.run();
        let failed = a.statuses().iter().filter(|&&status| status == REMOTE_RESET).count() as u64;
        assert!((16..48).contains(&failed) && failed == fabric.fault_hits(fault));
        assert_eq!(((fabric.counters() - before).write_bytes, remote.get()), (512, local.get()));
    });
}

#[test]
fn held_requests_meet_the_world_as_it_is_on_release() {
    on_fabric(by_hand(Profile::V2), |inside| {
        let (mut a, b, peer) = pair(on(0), on(1));
        let (local, doomed, remote, revoked) = (a.memory(4), a.memory(4), b.memory(4), b.memory(4));
        let (other, hold) = (a.connect(&a), inside.fabric.add_fault(Fault::hold()).unwrap());
        for wqe in [
            peer.write(local, remote),
            peer.write(local, revoked),
            peer.write(doomed, remote),
            other.inline(b""),
        ] {
            a.post(wqe);
        }
        assert_eq!(inside.run(), 0);
        local.set(b"late");
        revoked.deregister();
        doomed.deregister();
        other.destroy();
        inside.fabric.remove_fault(hold);
        inside.run();
        assert_eq!(a.statuses(), [OK, REMOTE_BAD_KEY, LOCAL_BAD_KEY, FLUSHED]);
        assert_eq!((remote.get(), revoked.get()), (b"late".to_vec(), vec![0; 4]));
    });
}

#[test]
fn a_partition_cuts_one_way_and_both_ends_time_out() {
    on_fabric(Config { timeout: Duration::from_millis(5), ..Config::new(1, 2, Profile::V2) }, |inside| {
        let (mut a, mut b, forth) = pair(on(0), on(1));
        let (back, cut) = (b.connect(&a), Fault::partition().from_nic(a.identity.nic).to_nic(b.identity.nic));
        let (here, there) = (a.memory(1), b.memory(1));
        for (value, expected) in [(1, UNREACHABLE), (2, OK), (3, UNRESPONSIVE)] {
            let fault = (expected != OK).then(|| inside.fabric.add_fault(cut).unwrap());
            here.set(&[value]);
            a.post(forth.write(here, there));
            assert_eq!((a.wait().status, there.get() == [value]), (expected, expected == OK));
            there.set(&[9]);
            b.post(back.write(there, here));
            assert_eq!((b.wait().status, here.get()), (expected, vec![9]));
            fault.into_iter().for_each(|fault| inside.fabric.remove_fault(fault));
        }
    });
}

#[test]
fn a_reused_number_is_guarded_only_by_its_qkey() {
    on_fabric(by_hand(Profile::V2), |inside| {
        let (mut a, b, peer) = pair(on(0), on(1));
        drop(b);
        for (qkey, status) in [(1, REMOTE_BAD_QP), (peer.qkey, OK)] {
            let mut heir = Port::open(on(1).with(|qp| qp.qkey = qkey));
            assert_eq!(heir.identity.number, peer.qp);
            heir.receive(0, heir.memory(8));
            a.post(peer.inline(b""));
            inside.run();
            assert_eq!(a.statuses(), [status]);
        }
    });
}

#[test]
fn numbers_can_be_kept_from_reuse() {
    on_fabric(Config { reuse_qp_numbers: false, ..by_hand(Profile::V2) }, |_| {
        let _holds_slot_0 = Port::open(on(0));
        let numbers: Vec<_> = (0..300).map(|_| Port::open(on(0)).identity.number).collect();
        assert!(numbers.into_iter().eq((1..302).filter(|&number| number != 256)));
    });
}

#[test]
fn limits_refuse_one_call_and_leak_nothing() {
    let limits = Limits { queue_pairs: 3, address_handles: 2, pinned_bytes: 16 << 12, ..Limits::default() };
    on_fabric(Config { limits, ..by_hand(Profile::V2) }, |inside| {
        let mut ports: Vec<_> = (0..3).map(|_| Port::open(on(0))).collect();
        assert_eq!(Port::try_open(on(0)).err(), Some(libc::ENOMEM));
        ports.truncate(1);
        let a = Port::open(on(0));

        let connect = |host, index| a.try_connect(QueuePair { nic: NicId::new(host, index), ..a.identity });
        let first = connect(0, 0).unwrap();
        assert!(connect(0, 1).is_ok() && connect(0, 1).is_ok());
        assert_eq!([connect(0, 2).err(), connect(1, 0).err()], [Some(libc::ENOMEM), Some(libc::EINVAL)]);
        first.destroy();
        inside.fabric.add_fault(Fault::refuse_handles().times(1)).unwrap();
        assert_eq!([connect(0, 2).err(), connect(0, 2).err()], [Some(libc::EINVAL), None]);

        let pages = |count: u32| a.try_memory(count << 12, ALL_ACCESS).err();
        assert_eq!([pages(17), pages(10), pages(7)], [Some(libc::ENOMEM), None, Some(libc::ENOMEM)]);
        inside.fabric.set_limits(Limits { pinned_pages: 20, ..Limits::default() });
        assert_eq!([pages(11), pages(10)], [Some(libc::ENOMEM), None]);
        let live = inside.fabric.counters();
        assert_eq!(
            [live.queue_pairs, live.address_handles, live.regions, live.pinned_bytes],
            [2, 2, 2, 20 << 12]
        );

        drop((a, ports));
        let live = inside.fabric.counters();
        assert_eq!(
            [live.queue_pairs, live.completion_queues, live.address_handles, live.regions, live.pinned_bytes],
            [0; 5]
        );
    });
}
