//! Each rule of the rings, broken.

use std::os::unix::process::ExitStatusExt;

use efa_fabric::{Config, Profile};
use efa_io::{cq::status::*, rq, sq};

use crate::{harness::*, port::*};

fn expect_refusals(inside: &Inside, port: &mut Port, cases: &[(Wqe, u8, &str)]) {
    for &(wqe, status, rule) in cases {
        let before = inside.fabric.violations().len();
        port.post(wqe);
        inside.run();
        inside.expect_violation(before, rule);
        assert_eq!(port.statuses(), [status], "{rule}");
    }
}

#[test]
fn a_malformed_entry_is_named_and_not_delivered() {
    on_fabric(forgiving(by_hand(Profile::V3)), |inside| {
        let (mut a, mut b, peer) = pair(on(0), on(1));
        let (local, remote, readable) = (a.memory(9000), b.memory(9000), a.try_memory(8, 0).unwrap());
        b.receive(0, remote);
        let (good, word) = (peer.inline(b"abc"), local.part(0, 8));
        expect_refusals(
            inside,
            &mut a,
            &[
                (good.with(|wqe| wqe.meta.ctrl2 |= sq::CTRL2_PHASE), LOCAL_QP_ERROR, "phase"),
                (good.with(|wqe| wqe.meta.ctrl1 = 0), LOCAL_QP_ERROR, "unwritten"),
                (good.with(|wqe| wqe.meta.ctrl2 = 0x0c), LOCAL_QP_ERROR, "completion"),
                (good.with(|wqe| wqe.meta.ctrl1 |= 0x40), LOCAL_QP_ERROR, "reserved"),
                (good.with(|wqe| wqe.meta.ctrl3 = 2), LOCAL_QP_ERROR, "reserved"),
                (good.with(|wqe| wqe.meta.reserved2[5] = 1), LOCAL_QP_ERROR, "reserved"),
                (good.with(|wqe| wqe.meta.req_id_high[0] = 1), LOCAL_QP_ERROR, "reserved"),
                (good.with(|wqe| wqe.body[3] = 1), LOCAL_QP_ERROR, "unused"),
                (good.with(|wqe| wqe.meta.length = 33), LOCAL_TOO_LONG, "33 inline bytes"),
                (good.with(|wqe| wqe.meta.ctrl1 |= 3), LOCAL_UNSUPPORTED, "operation 3"),
                (good.with(|wqe| wqe.meta.ah += 1), LOCAL_BAD_AH, "address handle"),
                (peer.send(&[word.local(); 3]), LOCAL_QP_ERROR, "3 local buffers"),
                (peer.send(&[local.part(0, 8929).local()]), LOCAL_TOO_LONG, "limit of 8928"),
                (peer.send(&[local.part(8999, 2).local()]), LOCAL_BAD_KEY, "outside"),
                (peer.send(&[remote.part(0, 8).local()]), LOCAL_BAD_KEY, "another protection domain"),
                (peer.send(&[sq::Buffer { key: 77, ..word.local() }]), LOCAL_BAD_KEY, "no region"),
                (peer.send(&[word.remote()]), LOCAL_QP_ERROR, "bit of a key"),
                (peer.read(readable, remote.part(0, 8)), LOCAL_BAD_KEY, "not writable"),
                (peer.write(word, remote), LOCAL_TOO_LONG, "remote length"),
                (peer.write_inline(b"", remote), LOCAL_UNSUPPORTED, "inline operation 2"),
            ],
        );
        assert!(b.poll().is_none());
    });
}

#[test]
fn a_send_only_device_has_no_rdma_and_no_wide_entries() {
    on_fabric(forgiving(by_hand(Profile::SEND_ONLY)), |inside| {
        assert_eq!(Port::try_open(on(0).with(|qp| qp.inline_size = 33)).err(), Some(libc::EINVAL));
        let (mut a, _b, peer) = pair(on(0), on(1));
        assert_eq!(a.try_memory(8, ALL_ACCESS).err(), Some(libc::EOPNOTSUPP));
        let word = a.try_memory(8, LOCAL_WRITE).unwrap();
        let cases = [peer.read(word, word), peer.write(word, word)]
            .map(|wqe| (wqe, LOCAL_UNSUPPORTED, "unsupported"));
        expect_refusals(inside, &mut a, &cases);
    });
}

#[test]
fn overruns_are_caught() {
    on_fabric(forgiving(by_hand(Profile::V2)), |inside| {
        let (mut a, _b, peer) = pair(on(0), on(1));
        (0..64).for_each(|_| a.post(peer.inline(b"waits for a receive")));
        inside.run();
        a.post(peer.inline(b"one too many"));
        inside.run();
        inside.expect_violation(0, "65 requests are posted with 64 credits");

        let (mut a, mut b, peer) = pair(on(0), on(1).with(|qp| qp.cq_depth = 16));
        let buffer = b.memory(8);
        for _ in 0..17 {
            b.receive(0, buffer);
            a.post(peer.inline(b""));
        }
        inside.run();
        inside.expect_violation(1, "overflowed");
        assert_eq!(b.drain().len(), 16);

        for (before, receives, flags, rule) in
            [(2, 65, rq::FIRST | rq::LAST, "65 receives"), (3, 1, rq::LAST, "first flag")]
        {
            let (mut a, mut b, peer) = pair(on(0), on(1));
            (0..receives).for_each(|_| b.post_descriptor(0, buffer, flags));
            a.post(peer.inline(b""));
            inside.run();
            inside.expect_violation(before, rule);
        }
    });
}

#[test]
fn trapped_doorbells_are_counted_and_limit_the_batch() {
    let config =
        Config { trap_doorbells: true, ..forgiving(by_hand(Profile { max_batch: 2, ..Profile::V3 })) };
    on_fabric(config, |inside| {
        for (before, inline_size, limit) in [(0, 32, 2), (1, 80, 1)] {
            let (mut a, b, peer) = pair(on(0).with(|qp| qp.inline_size = inline_size), on(1));
            assert_eq!(a.send_queue().max_batch, limit);
            let (wqe, counters) = (peer.write(a.memory(8), b.memory(8)), inside.fabric.counters());
            let mut batch = |size| {
                (1..size).for_each(|_| a.stage(wqe));
                a.post(wqe);
            };
            (0..5).for_each(|_| batch(limit));
            inside.run();
            assert_eq!(
                ((inside.fabric.counters() - counters).doorbells, inside.fabric.violations().len()),
                (5, before)
            );
            batch(limit + 1);
            inside.run();
            inside.expect_violation(before, "batch");
        }
    });
}

#[test]
fn by_default_a_violation_aborts_the_process() {
    on_fabric(by_hand(Profile::V2), |inside| {
        if inside.role() == "culprit" {
            let none = rustix::process::Rlimit { current: Some(0), maximum: Some(0) };
            rustix::process::setrlimit(rustix::process::Resource::Core, none).unwrap();
            let (mut a, _b, peer) = pair(on(0), on(1));
            a.post(peer.inline(b"").with(|wqe| wqe.meta.reserved = 1));
            inside.run();
            return;
        }
        let (status, output) = inside.spawn(0, "culprit").finish();
        assert_eq!(status.signal(), Some(libc::SIGABRT));
        assert!(
            output.contains("efa-sim: violation: efa_0 of host 0, queue pair 0: entry 0: a reserved bit"),
            "{output}"
        );
        inside.expect_violation(0, "reserved");
        assert_eq!(inside.fabric.counters().queue_pairs, 0);
    });
}
