//! The error state, and the ways out of it.

use efa_fabric::{Choices, Config, Deregistration, Fault, Profile};
use efa_io::cq::status::*;
use efa_verbs::sys::{IBV_QPS_ERR, IBV_QPS_RTS, IBV_QPS_SQE};

use crate::{harness::*, port::*};

#[test]
fn a_stopped_queue_pair_flushes_everything_until_it_is_reset() {
    on_fabric(by_hand(Profile::V2), |inside| {
        let (mut a, mut b, forth) = pair(on(0), on(1));
        let (back, here, there) = (b.connect(&a), a.memory(8), b.memory(8));
        a.receive(1, here);
        a.post(forth.inline(b"waits for a receive").id(2));
        inside.run();
        inside.fabric.stop(a.identity);
        inside.run();
        let ends = |port: &mut Port| -> Vec<_> {
            port.drain().iter().map(|entry| (entry.req_id, entry.is_send(), entry.status)).collect()
        };
        assert_eq!(ends(&mut a), [(1, false, FLUSHED), (2, true, FLUSHED)]);
        assert!(inside.fabric.queue_pairs()[0].stopped && a.queue_pair.state().unwrap() == IBV_QPS_ERR);

        a.receive(3, here);
        b.receive(0, there);
        b.post(back.inline(b"").id(4));
        inside.run();
        a.post(forth.inline(b"").id(5));
        inside.run();
        assert_eq!(ends(&mut a), [(3, false, FLUSHED), (5, true, FLUSHED)]);
        assert_eq!(ends(&mut b), [(4, true, REMOTE_BAD_QP)]);

        for from in [None, Some(IBV_QPS_ERR), Some(IBV_QPS_SQE)] {
            assert!(a.queue_pair.modify(from, IBV_QPS_RTS, 0).is_err());
        }
        a.reset().unwrap();
        a.receive(6, here);
        a.post(forth.inline(b"").id(7));
        b.post(back.inline(b""));
        inside.run();
        assert_eq!((ends(&mut a), b.statuses()), (vec![(7, true, OK), (6, false, OK)], vec![OK; 2]));
        assert_eq!(inside.fabric.queue_pairs()[0], a.identity);
    });
}

#[test]
fn a_sleeping_receiver_is_woken_by_its_flushed_receives() {
    on_fabric(Config::default(), |inside| {
        let mut port = Port::open(on(0).with(|qp| qp.vector = Some(0)));
        port.receive(0, port.memory(8));
        port.arm();
        inside.fabric.stop(port.identity);
        assert!(port.take_event(60));
        assert_eq!(port.statuses(), [FLUSHED]);
    });
}

#[test]
fn a_fault_stops_the_queue_pair_of_a_chosen_request() {
    on_fabric(by_hand(Profile::V2), |inside| {
        let (mut a, b, peer) = pair(on(0), on(1));
        let write = peer.write(a.memory(8), b.memory(8));
        inside.fabric.add_fault(Fault::stop().to_qp(peer.qp + 1)).unwrap();
        inside.fabric.add_fault(Fault::stop().to_qp(peer.qp).after(2).times(1)).unwrap();
        (0..4).for_each(|_| a.post(write));
        inside.run();
        assert_eq!(
            (a.statuses(), inside.fabric.counters().write_bytes),
            (vec![OK, OK, FLUSHED, FLUSHED], 16)
        );
    });
}

#[test]
fn asking_for_the_error_state_flushes_without_a_step() {
    on_fabric(Config { wqe_rate: Some(1), ..by_hand(Profile::V2) }, |_| {
        let (mut a, _b, peer) = pair(on(0), on(1));
        a.receive(0, a.memory(8));
        for flushed in [2, 1] {
            a.post(peer.inline(b""));
            a.queue_pair.modify(None, IBV_QPS_ERR, 0).unwrap();
            assert_eq!(a.statuses(), vec![FLUSHED; flushed]);
        }
    });
}

#[test]
fn sqe_keeps_receiving_and_is_left_by_naming_it() {
    let choices = Choices { deregistration: Deregistration::StopsSending, ..Choices::KIND };
    on_fabric(by_hand(Profile::V2).choose(choices), |inside| {
        let (mut a, mut b, forth) = pair(on(0), on(1));
        let (doomed, write) = (a.memory(8), forth.write(a.memory(8), b.memory(8)));
        a.post(forth.send(&[doomed.local()]));
        doomed.deregister();
        a.receive(0, a.memory(8));
        b.post(b.connect(&a).inline(b""));
        inside.run();
        assert_eq!(a.statuses(), [FLUSHED, OK]);
        assert!(a.queue_pair.modify(None, IBV_QPS_RTS, 0).is_err());
        a.queue_pair.modify(Some(IBV_QPS_SQE), IBV_QPS_RTS, 0).unwrap();
        a.post(write);
        inside.run();
        assert_eq!(a.statuses(), [OK]);
    });
}
