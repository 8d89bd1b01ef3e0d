//! Sends and RDMA that keep the rules.

use std::time::Duration;

use efa_fabric::{Config, Counters, Device, NicId, Packet, Profile};
use efa_io::{
    cq::{self, status::*},
    rq, sq,
};
use zerocopy::IntoBytes;

use crate::{harness::*, port::*};

#[test]
fn every_inline_length_arrives_across_counter_wraps() {
    on_fabric(by_hand(Profile::V3), |inside| {
        for inline_size in [32, 80] {
            let (mut a, mut b, peer) = pair(on(0).with(|qp| qp.inline_size = inline_size), on(1));
            assert_eq!(a.send_queue().entry_size, if inline_size == 32 { 64 } else { 128 });
            let (buffer, device) = (b.memory(80), Device::current().unwrap());
            for round in 0..70_000 {
                let payload = pattern(round % (inline_size + 1), round.into());
                b.receive(!round as u16, buffer);
                a.post(peer.inline(&payload).id(round as u16).immediate(round));
                assert_eq!(device.step(), 1);
                let (sent, got) = (a.wait(), b.wait());
                assert_eq!(
                    (sent.req_id, sent.status, sent.flags & cq::QUEUE_MASK),
                    (round as u16, OK, cq::QUEUE_SEND)
                );
                assert_eq!(
                    (got.req_id, got.immediate, got.src_qp),
                    (!round as u16, round, a.identity.number)
                );
                assert_eq!(buffer.part(0, got.length.into()).get(), payload);
            }
        }
        let counters = inside.fabric.counters();
        assert_eq!((counters.inline_wqes, counters.wide_wqes, counters.received), (140_000, 70_000, 140_000));
    });
}

#[test]
fn a_send_is_gathered_late_and_scattered() {
    on_fabric(by_hand(Profile::V2), |inside| {
        let (mut a, mut b, peer) = pair(on(0), on(1));
        let (source, target, payload) = (a.memory(8928), b.memory(9000), pattern(8928, 1));
        b.post_descriptor(5, target.part(0, 100), rq::FIRST);
        b.post_descriptor(5, target.part(172, 8828), rq::LAST);
        a.post(peer.send(&[source.part(0, 1000).local(), source.part(1000, 7928).local()]));
        source.set(&payload);
        inside.run();
        assert_eq!((a.statuses(), b.wait().length), (vec![OK], 8928));
        assert_eq!(target.get(), [&payload[..100], &[0; 72], &payload[100..]].concat());
    });
}

#[test]
fn rdma_moves_the_bytes_and_is_counted_per_nic() {
    on_fabric(by_hand(Profile::V3), |inside| {
        let (mut a, mut b, peer) = pair(on(0).with(|qp| qp.inline_size = 80), on(1));
        let (size, payload) = (3 << 20, pattern(3 << 20, 2));
        let (source, copy, remote) = (a.memory(size), a.memory(size), b.memory(size));
        source.set(&payload);
        let before = inside.fabric.nic_counters(NicId::new(0, 0));
        b.receive(9, remote.part(0, 0));
        a.post(peer.write(source, remote).immediate(77));
        a.post(peer.write_inline(&[0xee; 80], remote));
        a.post(peer.write(source.part(0, 0), remote.part(0, 0)));
        a.post(peer.read(copy, remote));
        inside.run();
        assert_eq!(a.statuses(), [OK; 4]);
        assert!(copy.get() == [&[0xee; 80], &payload[80..]].concat());
        let announced = b.poll().unwrap();
        assert_eq!((announced.entry.immediate, announced.entry.length, announced.tail[0]), (77, 0, 0x30));
        assert!(b.poll().is_none());
        let (read_bytes, write_bytes) = (size.into(), u64::from(size) + 80);
        let wanted = Counters {
            wqes: 4,
            inline_wqes: 1,
            wide_wqes: 4,
            reads: 1,
            writes: 3,
            doorbells: 1,
            read_bytes,
            write_bytes,
            ..Counters::default()
        };
        assert_eq!(inside.fabric.nic_counters(NicId::new(0, 0)) - before, wanted);
        assert_eq!(inside.fabric.nic_counters(NicId::new(0, 1)).wqes, 0);
    });
}

#[test]
fn the_peer_refuses_what_it_must() {
    on_fabric(by_hand(Profile::V2), |inside| {
        let (mut a, mut b) = (Port::open(on(0)), Port::open(on(1)));
        let (peer, local, remote) = (a.connect(&b), a.memory(64), b.memory(64));
        let mut outcome = |wqe| {
            a.post(wqe);
            inside.run();
            a.wait().status
        };
        assert_eq!(outcome(peer.write(local, remote)), REMOTE_UNKNOWN_PEER);
        b.try_connect(inside.fabric.queue_pairs()[0]).unwrap();
        assert_eq!(outcome(peer.write(local, remote)), OK);
        assert_eq!(outcome(peer.write(local, remote.part(1, 64))), REMOTE_BAD_KEY);
        assert_eq!(outcome(peer.write(local, local)), REMOTE_BAD_KEY);
        assert_eq!(outcome(peer.read(local, b.try_memory(64, LOCAL_WRITE).unwrap())), REMOTE_BAD_KEY);
        assert_eq!(outcome(peer.write(local, remote).with(|wqe| wqe.meta.qkey += 1)), REMOTE_BAD_QP);
        assert_eq!(outcome(peer.inline(b"x").with(|wqe| wqe.meta.dest_qp += 256)), REMOTE_BAD_QP);
        b.receive(0, remote.part(0, 3));
        assert_eq!(outcome(peer.inline(b"four")), REMOTE_TOO_SHORT);
        assert_eq!(b.statuses(), [LOCAL_TOO_LONG]);

        let twin = b.register(remote.address, 64, ALL_ACCESS, None).unwrap();
        remote.deregister();
        b.register(remote.address, 64, ALL_ACCESS, None).unwrap();
        assert_eq!(outcome(peer.write(local, remote)), REMOTE_BAD_KEY);
        assert_eq!(outcome(peer.write(local, twin)), OK);
    });
}

#[test]
fn a_receive_names_its_sender_by_handle_or_gid() {
    on_fabric(by_hand(Profile::V4), |inside| {
        let (mut a, mut b) = (Port::open(on(0)), Port::open(on(1)));
        let (peer, buffer) = (a.connect(&b), b.memory(8));
        b.receive(0, buffer);
        a.post(peer.inline(b"").id(1).with(|wqe| wqe.meta.req_id_high = [2, 3, 4]));
        inside.run();
        let (sent, got) = (a.wait(), b.poll().unwrap());
        assert_eq!(
            (a.send_queue().caps & 1, [sent.req_id, sent.length, sent.ah, sent.src_qp]),
            (1, [1, 2, 3, 4])
        );
        assert_eq!((got.entry.ah, got.tail), (cq::UNKNOWN_AH, a.identity.nic.gid()));

        b.connect(&b);
        let back = b.connect(&a);
        assert_eq!(b.connect(&a).ah, back.ah);
        b.receive(0, buffer);
        let packet = Packet {
            from: a.identity.nic,
            from_qp: 999,
            to: b.identity,
            immediate: Some(5),
            payload: b"forged",
        };
        assert_eq!([inside.fabric.inject(&packet), inside.fabric.inject(&packet)], [OK, REMOTE_NOT_READY]);
        let got = b.wait();
        assert_eq!(
            (got.ah, got.src_qp, got.immediate, buffer.part(0, 6).get()),
            (back.ah, 999, 5, b"forged".to_vec())
        );
    });
}

/// The orders in which 32 sends arrive and complete, and whether a send overtook a write.
fn orders(inside: &Inside) -> (Vec<u32>, Vec<u32>, bool) {
    let (mut a, mut b, peer) = pair(on(0), on(1));
    let (source, target) = (a.memory(32), b.memory(32));
    source.set(&[1; 32]);
    for index in 0..32 {
        b.receive(0, target);
        a.post(peer.write(source.part(index, 1), target.part(index, 1)).id(100));
        a.post(peer.inline(b"").id(index as u16).immediate(index));
    }
    let (mut arrived, mut overtook) = (Vec::new(), false);
    for _ in 0..200 {
        Device::current().unwrap().step();
        for entry in b.drain() {
            overtook |= target.get()[entry.immediate as usize] == 0;
            arrived.push(entry.immediate);
        }
    }
    assert_eq!(inside.run(), 0);
    (arrived, a.drain().iter().map(|entry| entry.req_id.into()).filter(|&id| id < 100).collect(), overtook)
}

#[test]
fn without_reordering_everything_is_in_order() {
    on_fabric(by_hand(Profile::V2), |inside| {
        assert_eq!(orders(inside), ((0..32).collect(), (0..32).collect(), false));
        assert_eq!(inside.fabric.counters().reordered, 0);
    });
}

#[test]
fn reordering_loses_nothing_and_repeats_from_its_seed() {
    on_fabric(by_hand(Profile::V2).reorder(11), |inside| {
        let (mut arrived, mut completed, overtook) = orders(inside);
        let report = format!("{arrived:?} {completed:?}");
        if inside.role() == "again" {
            return println!("{report}");
        }
        assert!(inside.spawn(0, "again").succeed().contains(&report));
        assert!(
            overtook
                && !arrived.is_sorted()
                && arrived != completed
                && inside.fabric.counters().reordered > 0
        );
        arrived.sort();
        completed.sort();
        assert!(arrived.into_iter().eq(0..32) && completed.into_iter().eq(0..32));
    });
}

#[test]
fn the_rate_limit_follows_device_time() {
    on_fabric(Config { wqe_rate: Some(2_000_000), ..by_hand(Profile::V2) }, |inside| {
        let (mut a, b, peer) = pair(on(0), on(1));
        let (wqe, device) = (peer.write(a.memory(8), b.memory(8)), Device::current().unwrap());
        device.advance(Duration::from_secs(1));
        (0..64).for_each(|_| a.post(wqe));
        assert_eq!(inside.run(), 0);
        assert_eq!(device.advance(Duration::from_micros(5)), 10);
        assert_eq!((0..20).map(|_| device.advance(Duration::from_nanos(100))).sum::<usize>(), 4);
        assert_eq!(device.advance(Duration::from_secs(1)), 50);
    });
}

#[test]
fn capture_records_entries_as_read() {
    on_fabric(by_hand(Profile::V2), |inside| {
        let (mut a, mut b, peer) = pair(on(0), on(1));
        let (source, target) = (a.memory(100), b.memory(100));
        source.set(&pattern(100, 3));
        let wqe = peer.send(&[source.local()]).id(7);
        for on in [false, true, false] {
            inside.fabric.capture(on);
            b.receive(0, target);
            a.post(wqe);
            inside.run();
        }
        let [captured] = &inside.fabric.take_captured()[..] else { panic!("not one entry") };
        assert_eq!(captured.bytes, [wqe.meta.as_bytes(), &wqe.body[..sq::NARROW_INLINE]].concat());
        assert_eq!((captured.nic, &captured.payload), (a.identity.nic, &source.get()));
        assert!(inside.fabric.take_captured().is_empty());
    });
}
