//! Atomic operations, through UCT and UCP.

use crate::harness::mock_gpu::GpuMemory;
use crate::harness::*;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use ucx_client::uct::Ep;
use ucx_client::{Atomic, Operator};

const AMO: u32 = sys::UCP_FEATURE_AMO32 | sys::UCP_FEATURE_AMO64;
const ADD_ONE: Atomic = Atomic { operator: Operator::Add, operand: 1, bytes: 8 };

fn word(buffer: &Buffer, offset: usize, bytes: usize) -> u64 {
    buffer.read(offset..offset + bytes).iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte))
}

/// Runs every operation, of both widths and posted too where it can be, on the word at 8 of `target`.
/// `perform` returns once the operation is over, and leaves what it fetched in its buffer.
fn every_operation(target: &Buffer, perform: impl Fn(Atomic, Option<&Buffer>)) {
    let mut rng = rng();
    for (bytes, fetches) in [(4, false), (4, true), (8, false), (8, true)] {
        let mask = u64::MAX >> (64 - 8 * bytes);
        for kind in 0..if fetches { 7 } else { 4 } {
            let (old, operand) = (word(target, 8, bytes), rng.u64(..) & mask);
            let (operator, new) = [
                (Operator::Add, old.wrapping_add(operand)),
                (Operator::And, old & operand),
                (Operator::Or, old | operand),
                (Operator::Xor, old ^ operand),
                (Operator::Swap, operand),
                (Operator::SwapIf(old), operand),
                (Operator::SwapIf(old ^ 1 << (8 * bytes - 1)), old),
            ][kind];
            let (mut expected, result) = (target.to_vec(), Buffer::from_bytes(&[0xee; 16]));
            expected[8..8 + bytes].copy_from_slice(&new.to_le_bytes()[..bytes]);
            perform(Atomic { operator, operand, bytes }, fetches.then_some(&result));
            assert_eq!(target.to_vec(), expected, "{operator:?} of {bytes} bytes");
            assert!(!fetches || word(&result, 0, bytes) == old, "{operator:?} of {bytes} bytes");
            assert_eq!(result.read(bytes..16), vec![0xee; 16 - bytes]);
        }
    }
}

fn start(ep: &Ep, atomic: Atomic, remote: &Remote, offset: u64, result: Option<(&Buffer, &Completion)>) {
    post(|| ep.atomic(atomic, remote.address.wrapping_add(offset), &remote.rkey, result));
}

#[test]
fn every_operation_is_exact_through_uct() {
    Setup::new().on_both_paths(|| {
        let rig = Rig::cold(32);
        every_operation(rig.target.buffer(), |atomic, result| {
            let done = Completion::default();
            start(&rig.ep, atomic, &rig.remote, 8, result.map(|result| (result, &done)));
            if result.is_some() { assert_eq!(finish(&done), Status::OK) } else { flush(&rig.ep) }
        });
    });
}

#[test]
fn every_operation_is_exact_through_ucp_with_no_call_by_the_target() {
    Setup::hosts(2).on_both_paths(|| {
        let [a, b] = [(); 2].map(|()| App::with(FEATURES | AMO));
        let (ep, window) = (a.connect_to(&b.address().unwrap(), ErrorMode::None), b.map(&patterned(1, 32)));
        let (address, rkey) = (window.buffer().address() + 8, ep.unpack(&window.pack().unwrap()).unwrap());
        complete(ep.flush());
        b.driver.pause();
        every_operation(window.buffer(), |atomic, result| {
            complete(ep.atomic(atomic, address, &rkey, result));
            complete(ep.flush());
        });
        b.driver.resume();
        drop(rkey);
        complete(ep.close(false));
    });
}

#[test]
fn a_flush_covers_them_and_a_fence_orders_them() {
    Setup::new().on_both_paths(|| {
        let (rig, done, result) = (Rig::new(64), Completion::default(), Buffer::new(8));
        let (target, count) = (rig.target.buffer(), scaled(3000) as u64);
        let first = word(target, 0, 8);
        (0..count).for_each(|_| start(&rig.ep, ADD_ONE, &rig.remote, 0, None));
        flush(&rig.ep);
        assert_eq!(word(target, 0, 8), first.wrapping_add(count));
        for _ in 0..scaled(100) {
            // A get after an atomic operation, and then an atomic operation after a put.
            let expected = word(target, 0, 8).wrapping_add(1);
            start(&rig.ep, ADD_ONE, &rig.remote, 0, None);
            assert_eq!(rig.ep.fence(), Status::OK);
            rig.post(Rma::GetZcopy, 0..8, None);
            flush(&rig.ep);
            assert_eq!(word(rig.local.buffer(), 0, 8), expected);
            rig.local.buffer().write(8, &expected.to_le_bytes());
            rig.post(Rma::PutZcopy, 8..16, None);
            assert_eq!(rig.ep.fence(), Status::OK);
            start(&rig.ep, ADD_ONE, &rig.remote, 8, Some((&result, &done)));
            assert_eq!((finish(&done), word(&result, 0, 8)), (Status::OK, expected));
        }
    });
}

#[test]
fn a_bad_one_fails_its_endpoint_alone_and_touches_nothing() {
    Setup::new().fabric(|config| config.gpu_by_address = true).on_both_paths(|| {
        let rig = Rig::new(64);
        let (constant, gpu) = (patterned(2, 64), GpuMemory::new(0, &pattern(2, 64)));
        // SAFETY: the buffer is a mapping of its own, which nothing writes from here on.
        assert_eq!(unsafe { libc::mprotect(constant.as_ptr().cast(), 64, libc::PROT_READ) }, 0);
        let register =
            |buffer, flags, dmabuf| Window(rig.b.md().register_with(buffer, flags, dmabuf).unwrap());
        let windows = [
            register(&constant, sys::UCT_MD_MEM_ACCESS_REMOTE_GET, None),
            register(&gpu.buffer, sys::UCT_MD_MEM_ACCESS_RMA, None),
            register(&gpu.buffer, sys::UCT_MD_MEM_ACCESS_RMA, Some((gpu.dmabuf(), 0))),
        ];
        let [read_only, by_address, by_dmabuf] = windows.each_ref().map(|window| window.key().unpack(&rig.a));
        let stale = Window::new(&rig.b, rig.target.buffer()).key().unpack(&rig.a);
        let cases = [
            (&stale, 0, "key is wrong or stale"),
            (&rig.remote, 64, "outside"),
            (&rig.remote, 8u64.wrapping_neg(), "outside"),
            (&rig.remote, 4, "align"),
            (&read_only, 0, "read-only"),
            (&by_address, 0, "GPU memory"),
            (&by_dmabuf, 0, "GPU memory"),
        ];
        for (remote, offset, cause) in cases {
            for fetches in [false, true] {
                let ep = rig.a.connect(&rig.b.address()).unwrap();
                let (result, done) = (patterned(3, 8), Completion::default());
                start(&ep, ADD_ONE, remote, offset, fetches.then_some((&result, &done)));
                assert!(rig.a.errors().iter().all(|error| error.0 != rig.ep.id()));
                let before = rig.a.errors().len();
                until("the endpoint fails", || rig.a.errors().len() > before);
                assert!(!fetches || finish(&done).is_error());
                expect_log(&["efa_0", cause]);
                expect_bytes(&result.to_vec(), &pattern(3, 8));
            }
        }
        for bytes in [rig.target.buffer().to_vec(), constant.to_vec(), gpu.to_vec()] {
            expect_bytes(&bytes, &pattern(2, 64));
        }
        let first = word(rig.target.buffer(), 56, 8);
        start(&rig.ep, ADD_ONE, &rig.remote, 56, None);
        flush(&rig.ep);
        assert_eq!(word(rig.target.buffer(), 56, 8), first.wrapping_add(1));
    });
}

#[test]
fn a_target_that_dies_before_it_answers_ends_them() {
    Setup::hosts(2).on_both_paths(|| {
        let (node, peer) = (Node::new(0), Process::on(1).spawn(serve));
        let (ep, key) = (node.connect(&peer.recv_address()).unwrap(), peer.recv::<Key>());
        let (remote, result, done) = (key.unpack(&node), Buffer::new(8), Completion::default());
        start(&ep, ADD_ONE, &remote, 0, Some((&result, &done)));
        assert_eq!(finish(&done), Status::OK);
        settle();
        // The operation arrives, so no completion of ours will tell of the death.
        let answers = disturb(Fault::hold().from_host(1));
        start(&ep, ADD_ONE, &remote, 0, Some((&result, &done)));
        until("the answer is on its way", || answers.hits() > 0);
        peer.kill();
        assert!(finish(&done).is_error());
        expect_lost_peer(node.failure_of(&ep));
        take_complaints();
    });
}

#[test]
fn they_are_offered_only_with_the_background_thread() {
    for background in ["y", "n"] {
        Setup::new().set("UCX_SRD_BACKGROUND", background).run_with(background == "y", |offered| {
            let cap = Node::new(0).attr().cap;
            let masks = [
                cap.atomic32.op_flags,
                cap.atomic32.fop_flags,
                cap.atomic64.op_flags,
                cap.atomic64.fop_flags,
            ];
            assert_eq!(masks.map(u64::count_ones), if offered { [4, 6, 4, 6] } else { [0; 4] });
            assert_eq!(cap.flags & sys::UCT_IFACE_FLAG_ATOMIC_CPU != 0, offered);
        });
    }
}

const ADDS: usize = 3000;

/// Adds to the parent's counter, and says how many entries of the plugin that took.
fn add_to_the_parents_counter(features: u32) {
    let (link, app) = (Link::parent(), App::with(features));
    let ep = app.connect(&link.recv::<Vec<u8>>(), ErrorMode::None).unwrap();
    let (key, result) = (link.recv::<Key>(), Buffer::new(8));
    let rkey = ep.unpack(&key.packed).unwrap();
    complete(ep.flush());
    let before = total_counter("wqes");
    link.meet();
    for index in 0..scaled(ADDS) {
        complete(ep.atomic(ADD_ONE, key.address, &rkey, (index % 64 == 0).then_some(&result)));
    }
    complete(ep.flush());
    link.send(total_counter("wqes") - before);
    drop(rkey);
    complete(ep.close(false));
}

#[test]
fn they_agree_with_the_targets_own_and_stay_in_shared_memory_within_a_host() {
    for features in [FEATURES | AMO, AMO] {
        Setup::hosts(2).run_with(features, |features| {
            choose_transports(None);
            let app = App::with(features);
            let window = app.context().allocate(4096).unwrap();
            // SAFETY: the word is aligned and mapped while `window` lives, and all use it atomically.
            let counter = unsafe { AtomicU64::from_ptr(window.address as *mut u64) };
            counter.store(0, Relaxed);
            let peers = [0, 1].map(|host| Process::on(host).spawn_with(features, add_to_the_parents_counter));
            for peer in &peers {
                peer.send(app.address().unwrap());
                peer.send(Key { address: window.address, packed: window.packed_key.clone() });
            }
            peers.iter().for_each(|peer| peer.meet());
            let mut own = 0;
            until("both have added", || {
                (0..1000).for_each(|_| _ = counter.fetch_add(1, Relaxed));
                own += 1000;
                peers.iter().all(|peer| peer.is_ready())
            });
            let [within, between] = peers.each_ref().map(|peer| peer.recv::<u64>());
            assert!(within < 4 && between >= scaled(ADDS) as u64 / 64, "{within} and {between} entries");
            assert_eq!(counter.load(Relaxed), own + 2 * scaled(ADDS) as u64);
            peers.into_iter().for_each(Peer::join);
        });
    }
}

#[test]
fn a_target_that_has_sent_nothing_is_polled_and_its_progress_runs_dry() {
    Setup::new().set("UCX_ADAPTIVE_PROGRESS", "y").on_both_paths(|| {
        let [a, b] = [(); 2].map(|()| App::with(FEATURES | AMO));
        let (ep, window) = (a.connect_to(&b.address().unwrap(), ErrorMode::None), b.map(&Buffer::new(8)));
        let (rkey, result) = (ep.unpack(&window.pack().unwrap()).unwrap(), Buffer::new(8));
        let counted = traffic(|| {
            for _ in 0..200 {
                complete(ep.atomic(ADD_ONE, window.buffer().address(), &rkey, Some(&result)));
                drain_device();
                // A lock's holder drains progress like this, while others spin on the lock.
                assert!((0..10).any(|_| b.progress() == 0), "progress reports work without end");
            }
        });
        assert_eq!(word(&result, 0, 8), 199);
        assert!(counted.events < 50, "each atomic takes an interrupt: {counted:?}");
    });
}
