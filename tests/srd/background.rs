//! The background thread: what moves while an application makes no call, and what the thread must leave alone.

use crate::harness::*;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier, Mutex};
use std::{fs, thread};

/// Several times what the thread takes to notice that an interface has been left.
const A_WHILE: Duration = Duration::from_millis(60);

/// Waits as an application that computes does.
#[track_caller]
fn without_calls_until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < patience(), "timed out before {what}");
        thread::sleep(Duration::from_micros(200));
    }
}

#[track_caller]
fn recv_without_calls<T: Argument>(link: &Link) -> T {
    without_calls_until("the other process speaks", || link.is_ready());
    link.recv()
}

fn pause_for_up_to(milliseconds: u64, rng: &mut fastrand::Rng) {
    thread::sleep(Duration::from_micros(rng.u64(..1000 * milliseconds)));
}

/// The ids of this process's background threads.
fn background_threads() -> Vec<i32> {
    let tasks = fs::read_dir("/proc/self/task").unwrap().map(|task| task.unwrap());
    let is_ours = |task: &fs::DirEntry| {
        fs::read(task.path().join("comm")).is_ok_and(|name| name == b"srd-background\n")
    };
    tasks.filter(is_ours).map(|task| task.file_name().to_str().unwrap().parse().unwrap()).collect()
}

/// Adds 1 to the first word of `remote`.
fn try_increment(ep: &uct::Ep, remote: &Remote) -> Status {
    // SAFETY: a live endpoint, whose interface has a function in every slot.
    unsafe {
        let post = (*(*ep.raw()).iface).ops.ep_atomic64_post.unwrap();
        post(ep.raw(), sys::UCT_ATOMIC_OP_ADD, 1, remote.address, remote.rkey.raw())
    }
}

fn first_word(window: &Window) -> u64 {
    u64::from_ne_bytes(window.buffer().read(0..8).try_into().unwrap())
}

/// Only a background thread can answer the handshake that this put needs.
fn a_passive_target_in_this_process_answers() {
    let rig = Rig::cold(64);
    rig.b.driver.pause();
    rig.post(Rma::PutZcopy, 0..64, None);
    flush(&rig.ep);
    rig.expect_equal(0..64);
}

/// The body of a peer that adds to its parent's word, and sends to it, until it is told to stop. It then says how often.
fn pester() {
    let (link, node) = (Link::parent(), Node::new(0));
    let (ep, remote) = (node.sender(&link.recv_address(), 0), link.recv::<Key>().unpack(&node));
    while !link.is_ready() && node.errors().is_empty() {
        retry(|| try_increment(&ep, &remote));
        retry(|| ep.try_short());
        flush_with(&ep, 0);
    }
    link.recv::<()>();
    link.send(ep.sent());
}

/// A node with a word that a peer keeps adding to, so that the thread is busy.
struct Pestered {
    peer: Peer,
    window: Window,
    node: Node,
}

impl Pestered {
    fn new(host: usize) -> Self {
        let (peer, node) = (Process::on(host).spawn(pester), Node::new(0));
        let window = Window::new(&node, &Buffer::new(8));
        peer.send_address(node.address());
        peer.send(window.key());
        node.driver.pause();
        let this = Self { peer, window, node };
        this.expect_service();
        this
    }

    #[track_caller]
    fn expect_service(&self) {
        let before = first_word(&self.window);
        without_calls_until("the thread has served the peer", || first_word(&self.window) > before + 2);
    }

    /// Checks that nothing was lost.
    fn finish(self) {
        self.node.driver.resume();
        let rounds: u32 = {
            self.peer.send(());
            self.peer.recv()
        };
        until("the messages arrive", || self.node.received(0) == rounds);
        assert_eq!(first_word(&self.window), u64::from(rounds));
        self.peer.join();
    }
}

/// The body of a peer that is busy until it hears how many messages are on their way, and a while longer.
fn busy_receiver() {
    let (link, node) = (Link::parent(), Node::new(0));
    link.send_address(node.address());
    until("the first message arrives", || node.received(0) == 1);
    link.meet();
    let sent: u32 = recv_without_calls(&link);
    thread::sleep(A_WHILE);
    assert_eq!(node.received(0), 1, "a message was delivered outside progress");
    until("the messages arrive", || node.received(0) == sent);
    link.meet();
}

/// Lets `send` send to a busy receiver with these settings, and makes no call after that. Gives the retries since.
fn send_and_compute(settings: &[(&str, &str)], send: impl FnOnce(&Node, &Sender)) -> u64 {
    let receiver = settings.iter().fold(Process::on(1), |process, (name, value)| process.set(name, value));
    let (peer, node) = (receiver.spawn(busy_receiver), Node::new(0));
    let ep = node.sender(&peer.recv_address(), 0);
    post(|| ep.try_short());
    flush(&ep);
    peer.meet();
    send(&node, &ep);
    let before = node.counter("retries");
    peer.send(ep.sent());
    recv_without_calls::<()>(&peer);
    let retries = node.counter("retries") - before;
    flush(&ep);
    peer.send(());
    peer.join();
    retries
}

#[test]
fn messages_reach_a_busy_receiver_while_their_sender_computes() {
    Setup::hosts(2).on_both_paths(|| {
        send_and_compute(&[], |_, ep| (0..1040).for_each(|_| post(|| ep.try_short())));
    });
}

#[test]
fn refused_packets_are_sent_again_while_their_sender_computes() {
    Setup::hosts(2).on_both_paths(|| {
        let short_queue = ("UCX_SRD_RX_QUEUE_LEN", "64");
        for settings in
            [[short_queue, ("UCX_SRD_BACKGROUND", "n")], [short_queue, ("UCX_SRD_RX_MAX_BUFS", "128")]]
        {
            let retries = send_and_compute(&settings, |node, ep| {
                // A receiver's thread may be slow to fill its inbox, so a pause alone is no refusal.
                until("packets are refused", || {
                    saturate(|| ep.try_any()) == 0 && node.counter("retries") > 0
                });
            });
            assert!(retries > 0, "{settings:?}");
        }
    });
}

#[test]
fn a_first_put_get_or_atomic_completes_at_a_target_that_makes_no_call() {
    Setup::hosts(2).on_both_paths(|| {
        let peer = Process::on(1).spawn(|| {
            let (link, node) = (Link::parent(), Node::new(0));
            let window = Window::new(
                &node,
                &Buffer::from_bytes(&[vec![0; 64], pattern(2, 192)[64..].into()].concat()),
            );
            link.send_address(node.address());
            link.send(window.key());
            without_calls_until("the word changes", || first_word(&window) == 1);
            expect_bytes(&window.buffer().read(64..128), &pattern(1, 192)[64..128]);
            recv_without_calls::<()>(&link);
        });
        let (address, key) = (peer.recv_address(), peer.recv::<Key>());
        // Each is the first that the target hears of a new interface.
        let first = |operation: &dyn Fn(&uct::Ep, &Window, &Remote) -> Status| {
            let node = Node::new(0);
            let (ep, remote) = (node.connect(&address).unwrap(), key.unpack(&node));
            let local = Window::new(&node, &patterned(1, 192));
            post(|| operation(&ep, &local, &remote));
            flush(&ep);
            local.buffer().to_vec()
        };
        first(&|ep, local, remote| Rma::PutZcopy.try_post(ep, local, remote, 64..128, None));
        let fetched = first(&|ep, local, remote| Rma::GetZcopy.try_post(ep, local, remote, 128..192, None));
        expect_bytes(&fetched[128..], &pattern(2, 192)[128..]);
        first(&|ep, _, remote| try_increment(ep, remote));
        peer.send(());
        peer.join();
    });
}

#[test]
fn an_owner_that_polls_hard_does_not_keep_the_thread_from_another_interface() {
    Setup::new().free_running().run(|| {
        let rig = Rig::new(64);
        let spin =
            |nodes: &[&Node]| (0..10_000).for_each(|_| nodes.iter().for_each(|node| _ = node.progress()));
        let start = Instant::now();
        while start.elapsed() < A_WHILE {
            spin(&[&rig.a, &rig.b]);
        }
        let before = first_word(&rig.target);
        assert_eq!(try_increment(&rig.ep, &rig.remote), Status::OK);
        while first_word(&rig.target) != before.wrapping_add(1) {
            spin(&[&rig.a]);
            assert!(start.elapsed() < patience(), "the thread has not come");
        }
    });
}

#[test]
fn callbacks_wait_for_the_owner_and_run_on_its_thread() {
    Setup::hosts(2).on_both_paths(|| {
        let calls = Arc::new(Mutex::new(Vec::new()));
        let recorder = |name: &'static str| {
            let calls = calls.clone();
            move || calls.lock().unwrap().push((name, thread::current().id()))
        };
        let (server, departed, pestered) =
            (Process::on(1).spawn(serve), Node::new(0).address(), Pestered::new(1));
        let (node, address) = (&pestered.node, server.recv_address());
        let (remote, local) = (server.recv::<Key>().unpack(node), Window::new(node, &patterned(1, 64)));
        let [message, completion, request, error] =
            ["message", "completion", "request", "error"].map(recorder);
        node.on_am(PLAIN, move |_| message());
        node.on_error(move |_, _| error());

        let done = Completion::with_callback(move |_| completion());
        let [to_self, to_nobody] = [node.address(), departed].map(|address| node.sender(&address, 1));
        assert!(!to_self.am_bcopy(PLAIN, b"hello", 0).is_error() && !to_nobody.try_short().is_error());
        assert_eq!(to_self.try_send(Am::Zcopy, 100, Some(&done)), Status::IN_PROGRESS);
        // This waits for a handshake, whose answer the thread takes.
        let ep = node.connect(&address).unwrap();
        assert_eq!(Rma::PutZcopy.try_post(&ep, &local, &remote, 0..64, None), Status::NO_RESOURCE);
        let was_queued = ep.pending_add(&Pending::new(move || (request(), Status::OK).1)) == Status::OK;

        turn_for(A_WHILE);
        pestered.expect_service();
        assert_eq!(*calls.lock().unwrap(), []);
        node.driver.resume();
        until("each callback has run", || calls.lock().unwrap().len() == 3 + usize::from(was_queued));
        assert!(calls.lock().unwrap().iter().all(|call| call.1 == thread::current().id()), "{calls:?}");
        drop((ep, to_self, to_nobody, local));
        take_complaints();
        pestered.finish();
    });
}

#[test]
fn a_sleeper_is_woken_for_what_the_thread_has_taken() {
    Setup::hosts(2).on_both_paths(|| {
        both_sides(Process::on(1), |link| {
            let (node, mut rng) = (Node::new(0), fastrand::Rng::with_seed(seed() + this_host() as u64));
            let ep = node.sender(&link.swap_addresses(node.address()), 0);
            let mut sleep_until = |condition: &dyn Fn() -> bool| {
                while !condition() {
                    if node.progress() == 0
                        && !condition()
                        && node.arm(sys::UCT_EVENT_SEND_COMP | sys::UCT_EVENT_RECV) == Status::OK
                    {
                        // Meanwhile the thread may take over, and empty the device's channel.
                        pause_for_up_to(40, &mut rng);
                        assert!(is_readable(node.event_fd().unwrap(), patience()), "a wakeup was lost");
                    }
                }
            };
            for round in 0..scaled(40) as u32 {
                if round as usize % 2 == this_host() {
                    let done = Completion::default();
                    assert_eq!(ep.try_send(Am::Zcopy, 100, Some(&done)), Status::IN_PROGRESS);
                    sleep_until(&|| done.outstanding() == 0);
                } else {
                    sleep_until(&|| node.received(0) > round / 2);
                }
            }
            link.meet();
        });
    });
}

/// Runs `body` in a forked child, which then calls `exit`.
#[track_caller]
fn in_a_fork(body: impl FnOnce()) {
    // SAFETY: the plugin, the software device and the C library hold their locks across a fork.
    let child = unsafe { libc::fork() };
    if child == 0 {
        // SAFETY: it only ends a child that hangs.
        unsafe { libc::alarm(2 * patience().as_secs() as u32) };
        body();
        std::process::exit(0);
    }
    let mut status = -1;
    // SAFETY: an output.
    unsafe { libc::waitpid(child, &mut status, 0) };
    assert_eq!(status, 0);
}

#[test]
fn a_forked_child_has_a_thread_only_for_its_own_interfaces_and_the_parent_goes_on() {
    Setup::new().free_running().on_both_paths(|| {
        let pestered = Pestered::new(1);
        for _ in 0..scaled(20) {
            in_a_fork(|| assert_eq!((background_threads(), pestered.node.progress()), (vec![], 0)));
            pestered.expect_service();
        }
        in_a_fork(a_passive_target_in_this_process_answers);
        pestered.expect_service();
        pestered.finish();
    });
}

#[test]
fn no_signal_lands_on_the_thread() {
    Setup::hosts(2).run(|| {
        let pestered = Pestered::new(1);
        let [thread] = background_threads()[..] else { panic!("there is not one thread") };
        // Each of these would end the process.
        for signal in [
            libc::SIGHUP,
            libc::SIGINT,
            libc::SIGUSR1,
            libc::SIGALRM,
            libc::SIGTERM,
            libc::SIGPROF,
            libc::SIGRTMAX(),
        ] {
            // SAFETY: it takes no pointer.
            assert_eq!(unsafe { libc::syscall(libc::SYS_tgkill, libc::getpid(), thread, signal) }, 0);
            pestered.expect_service();
        }
        // The thread that started it has its own mask back.
        let status = fs::read_to_string("/proc/thread-self/status").unwrap();
        assert!(status.contains("SigBlk:\t0000000000000000"), "{status}");
        pestered.finish();
    });
}

#[test]
fn a_process_may_exit_while_the_thread_is_at_work() {
    Setup::hosts(2).on_both_paths(|| {
        let node = Node::new(0);
        for round in 0..scaled(5) as u64 {
            let peer = Process::on(1).spawn_with(round, |round| {
                let (link, node) = (Link::parent(), Node::new(0));
                let window = Window::new(&node, &Buffer::new(8));
                link.send_address(node.address());
                link.send(window.key());
                without_calls_until("the thread is at work", || first_word(&window) > 100 * round);
                std::process::exit(0);
            });
            let (ep, remote) =
                (node.connect(&peer.recv_address()).unwrap(), peer.recv::<Key>().unpack(&node));
            until("the peer has gone", || {
                (try_increment(&ep, &remote), node.errors().len() as u64 > round).1
            });
            peer.join();
        }
        take_complaints();
    });
}

#[test]
fn the_thread_outlives_a_dlclose_of_the_plugin() {
    Setup::new().free_running().preload(&[]).run(|| {
        ucx_client::load().unwrap();
        // SAFETY: this is what UCX does for a library on its plugin path.
        let library = unsafe {
            let library = libloading::Library::new(plugin()).unwrap();
            assert_eq!(
                library.get::<extern "C" fn() -> Status>(b"ucs_module_global_init").unwrap()(),
                Status::OK
            );
            library
        };
        let _node = Node::new(0);
        library.close().unwrap();
        a_passive_target_in_this_process_answers();
    });
}

#[test]
fn one_thread_lasts_from_the_first_interface_to_the_last() {
    Setup::new().free_running().run(|| {
        let _domain = device(0);
        for _ in 0..3 {
            assert_eq!(background_threads().len(), 0);
            let first = Node::new(0);
            without_calls_until("the thread has started", || !background_threads().is_empty());
            let (thread, second) = (background_threads(), Node::new(1));
            drop(first);
            a_passive_target_in_this_process_answers();
            assert_eq!((thread.len(), background_threads()), (1, thread));
            drop(second);
            without_calls_until("the thread has ended", || background_threads().is_empty());
        }
    });
}

#[test]
fn with_the_setting_off_there_is_no_thread_and_a_target_answers_from_progress() {
    Setup::new().free_running().set("UCX_SRD_BACKGROUND", "n").on_both_paths(|| {
        let rig = Rig::cold(64);
        rig.b.driver.pause();
        assert_eq!(rig.try_post(Rma::PutZcopy, 0..64, None), Status::NO_RESOURCE);
        turn_for(A_WHILE);
        assert_eq!(
            (rig.try_post(Rma::PutZcopy, 0..64, None), background_threads()),
            (Status::NO_RESOURCE, vec![])
        );
        rig.b.driver.resume();
        rig.post(Rma::PutZcopy, 0..64, None);
        flush(&rig.ep);
        rig.expect_equal(0..64);
    });
}

#[test]
#[serial_test::serial(both_cores)]
fn threads_that_call_and_pause_by_turns_lose_nothing() {
    const THREADS: usize = 4;
    Setup::hosts(1).on_both_paths(|| {
        let (places, totals) = (Mutex::new(Vec::new()), Mutex::new([[0; THREADS]; THREADS]));
        let (barrier, finished, increments) =
            (Barrier::new(THREADS), AtomicUsize::new(0), AtomicUsize::new(0));
        let run = || {
            let (id, node, window) = {
                let (mut places, node) = (places.lock().unwrap(), Node::small(0));
                let window = Window::new(&node, &Buffer::new(8));
                places.push((node.address(), window.key()));
                (places.len() - 1, node, window)
            };
            barrier.wait();
            let connect =
                |(address, key): &(Address, Key)| (node.sender(address, id as u16), key.unpack(&node));
            let peers: Vec<_> = places.lock().unwrap().iter().map(connect).collect();
            let mut rng = fastrand::Rng::with_seed(seed() + id as u64);
            for _ in 0..scaled(100) {
                let ((ep, remote), count) = (&peers[rng.usize(..THREADS)], rng.usize(..30));
                ep.send(rng.usize(..100));
                (0..count).for_each(|_| post(|| try_increment(ep, remote)));
                increments.fetch_add(count, SeqCst);
                match rng.u8(..4) {
                    0 => flush(ep),
                    1 => _ = turn(),
                    _ => {}
                }
                pause_for_up_to(if rng.bool() { 20 } else { 1 }, &mut rng);
            }
            for (to, (ep, _)) in peers.iter().enumerate() {
                flush(ep);
                totals.lock().unwrap()[to][id] = ep.sent();
            }
            finished.fetch_add(1, SeqCst);
            until("every thread has sent", || finished.load(SeqCst) == THREADS);
            let expected = totals.lock().unwrap()[id];
            until("the messages arrive", || {
                std::array::from_fn(|from| node.received(from as u16)) == expected
            });
            assert_eq!(node.errors(), []);
            barrier.wait();
            first_word(&window) as usize
        };
        let sum: usize = thread::scope(|scope| {
            [(); THREADS].map(|()| scope.spawn(run)).map(|it| it.join().unwrap()).iter().sum()
        });
        assert_eq!(sum, increments.load(SeqCst));
    });
}
