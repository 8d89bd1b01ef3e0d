//! Threads, several workers and fork.

use crate::harness::*;
use std::{sync::mpsc, thread};

/// Lends a handle of a multi-threaded worker to other threads.
struct Shared<'a, T>(&'a T);

// SAFETY: UCP locks a worker in its multi-threaded mode, and the threads neither clone nor drop the handle.
unsafe impl<T> Sync for Shared<'_, T> {}

/// Sends and receives messages of many sizes on one tag, progressing `worker` itself.
fn converse(worker: &ucp::Worker, ep: &ucp::Ep, tag: u64) {
    for round in 0..scaled(400) {
        let (len, key) = (if round % 20 == 0 { 200_000 } else { round * 23 }, tag << 16 | round as u64);
        let sink = Buffer::new(len);
        let requests = [worker.tag_recv(sink.all(), tag, !0), ep.tag_send(patterned(key, len).all(), tag)];
        until("the exchange ends", || worker.progress() == 0 && requests.iter().all(ucp::Request::is_done));
        assert!(requests.iter().all(|request| request.status() == Status::OK));
        expect_bytes(&sink.to_vec(), &pattern(key, len));
    }
}

#[test]
#[serial_test::serial(both_cores)]
fn threads_share_a_multi_threaded_worker() {
    Setup::hosts(2).on_both_paths(|| {
        both_sides(Process::on(1), |link| {
            let context = ucp::Context::new(FEATURES, &[]).unwrap();
            let app = App::of(ucp::Worker::with_thread_mode(&context, sys::UCS_THREAD_MODE_MULTI).unwrap());
            let ep = app.pair(link, ErrorMode::Peer);
            let shared = &(Shared(&*app), Shared(&ep));
            thread::scope(|scope| {
                (0..3).for_each(|tag| drop(scope.spawn(move || converse(shared.0.0, shared.1.0, tag))))
            });
            part(link, ep);
        });
    });
}

#[test]
fn each_thread_may_have_its_own_interface_on_one_domain() {
    Setup::hosts(1).on_both_paths(|| {
        let (device, barrier) = (std::sync::Mutex::new(SendDevice(device(0))), std::sync::Barrier::new(4));
        let (addresses, finished) = (std::sync::Mutex::new(Vec::new()), std::sync::atomic::AtomicU32::new(0));
        let run = |id: u16| {
            let node = Node::open(&device.lock().unwrap().0, &IfaceParams::default()).unwrap();
            addresses.lock().unwrap().push(node.address());
            barrier.wait();
            let peers = addresses.lock().unwrap().clone();
            let count = scaled(300) as u32;
            for round in 0..count {
                // Endpoints come and go, so the domain's address handles are shared and contended.
                let ep = node.connect(&peers[round as usize % 4]).unwrap();
                post(|| ep.am_bcopy(PLAIN, &[id as u8; 100], 0));
                flush(&ep);
            }
            finished.fetch_add(1, std::sync::atomic::Ordering::SeqCst);
            until("every thread has sent", || finished.load(std::sync::atomic::Ordering::SeqCst) == 4);
            settle();
            let inbox = node.inbox();
            assert!(node.errors().is_empty() && inbox.iter().all(|message| *message == [message[0]; 100]));
            barrier.wait();
            let _turn = device.lock().unwrap();
            drop(node);
            inbox.len() as u32
        };
        let received: u32 = thread::scope(|scope| {
            [0, 1, 2, 3].map(|id| scope.spawn(move || run(id))).map(|t| t.join().unwrap()).iter().sum()
        });
        assert_eq!(received, 4 * scaled(300) as u32);
    });
}

struct SendDevice(uct::Device);

// SAFETY: UCT's domains serve several threads, and the handle is cloned and dropped only under a lock.
unsafe impl Send for SendDevice {}

#[test]
fn workers_of_different_contexts_talk_across_threads() {
    Setup::hosts(1).run(|| {
        let ((to_first, first), (to_second, second)) = (mpsc::channel(), mpsc::channel());
        let side = |outgoing: mpsc::Sender<Vec<u8>>, incoming: mpsc::Receiver<Vec<u8>>| {
            let app = App::new();
            outgoing.send(app.address().unwrap()).unwrap();
            let ep = app.connect_to(&incoming.recv().unwrap(), ErrorMode::None);
            converse(&app, &ep, 1);
            complete(ep.close(false));
            outgoing.send(Vec::new()).unwrap();
            until("the other thread has closed", || incoming.try_recv().is_ok());
        };
        thread::scope(|scope| {
            scope.spawn(|| side(to_second, first));
            side(to_first, second);
        });
    });
}

#[test]
fn a_fork_harms_neither_the_child_nor_transfers_in_flight() {
    Setup::new().on_both_paths(|| {
        let rig = Rig::new(1 << 20);
        let hold = disturb(Fault::hold());
        rig.post(Rma::GetZcopy, 0..1 << 19, None);
        rig.post(Rma::PutZcopy, 1 << 19..1 << 20, None);
        rig.ep.send(50);
        // SAFETY: this is the only thread that runs.
        let child = unsafe { libc::fork() };
        if child == 0 {
            // The child cannot use its parent's interfaces, but may clean them up, as Python does.
            assert!(rig.ep.try_short().is_error());
            assert_eq!((rig.a.progress(), rig.b.progress()), (0, 0));
            drop(rig);
            if *VALGRIND {
                // The parent's device objects rightly stay allocated, which a leak check would report.
                let error = std::os::unix::process::CommandExt::exec(&mut std::process::Command::new("true"));
                panic!("{error}");
            }
            std::process::exit(0);
        }
        let mut status = -1;
        // SAFETY: an output.
        unsafe { libc::waitpid(child, &mut status, 0) };
        assert_eq!(status, 0);
        drop(hold);
        rig.ep.send(500);
        flush(&rig.ep);
        rig.b.catch_up(&rig.ep);
        rig.expect_equal(0..1 << 20);
        expect_bytes(&rig.local.buffer().read(0..1 << 19), &pattern(2, 1 << 19));
    });
}
