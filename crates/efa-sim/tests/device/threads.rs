//! Threads that use the rings while the application does not, and waits that only yield.

use std::{mem::MaybeUninit, ptr, thread};

use efa_fabric::{Config, Profile};
use efa_io::cq::status::OK;

use crate::{harness::*, port::*};

const ROUNDS: u32 = 300;

/// Blocks every signal, and answers each message from its sleep on the channel.
fn echo() {
    let mut all = MaybeUninit::uninit();
    let mut port = Port::open(on(1).with(|qp| qp.vector = Some(0)));
    // SAFETY: the set is filled before it is read.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        assert_eq!(libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), ptr::null_mut()), 0);
    }
    let first = efa_fabric::Fabric::current().unwrap().queue_pairs()[0];
    let (peer, buffer, mut completions) = (port.try_connect(first).unwrap(), port.memory(8), 0);
    port.receive(0, buffer);
    while completions < 2 * ROUNDS {
        match port.poll() {
            Some(got) if !got.entry.is_send() => {
                port.receive(0, buffer);
                port.post(peer.inline(b"").immediate(got.entry.immediate));
            }
            Some(_) => {}
            None => {
                port.arm();
                assert!(port.take_event(60), "a wakeup was lost");
                continue;
            }
        }
        completions += 1;
    }
}

fn ask_a_sleeping_thread(inside: &Inside, step: impl Fn()) {
    let mut port = Port::open(on(0));
    let (buffer, echo) = (port.memory(8), thread::spawn(echo));
    wait_for("the thread", || (inside.fabric.counters().regions == 2).then_some(()));
    let peer = port.try_connect(inside.fabric.queue_pairs()[1]).unwrap();
    for round in 0..ROUNDS {
        port.receive(0, buffer);
        port.post(peer.inline(b"").immediate(round));
        let answer = wait_for("the answer", || {
            step();
            port.drain().into_iter().find(|entry| !entry.is_send())
        });
        assert_eq!(answer.immediate, round);
    }
    wait_for("the thread's end", || (step(), echo.is_finished()).1.then_some(()));
    echo.join().unwrap();
}

#[test]
fn a_sleeping_thread_answers_on_a_device_that_runs_by_itself() {
    on_fabric(Config::new(1, 2, Profile::V3).reorder(1), |inside| ask_a_sleeping_thread(inside, || ()));
}

#[test]
fn a_sleeping_thread_answers_on_a_device_that_is_stepped_by_hand() {
    on_fabric(by_hand(Profile::V3), |inside| ask_a_sleeping_thread(inside, || _ = inside.step()));
}

#[test]
fn a_thread_that_blocks_every_signal_can_ring_a_trapped_doorbell() {
    let config = Config { trap_doorbells: true, ..Config::new(1, 2, Profile::V3) };
    on_fabric(config, |inside| ask_a_sleeping_thread(inside, || ()));
}

#[test]
fn a_wait_that_only_yields_moves_the_device_and_a_stepping_one_does_not() {
    on_fabric(Config { wqe_rate: Some(1000), ..by_hand(Profile::V2) }.reorder(1), |inside| {
        let (mut a, b, peer) = pair(on(0), on(1));
        let write = peer.write(a.memory(8), b.memory(8));
        (0..10).for_each(|_| a.post(write));
        for _ in 0..100 {
            assert_eq!(inside.step(), 0);
            thread::yield_now();
        }
        let mut statuses = Vec::new();
        for _ in 0..200 {
            thread::yield_now();
            statuses.extend(a.statuses());
        }
        assert_eq!((statuses, inside.step(), inside.step()), (vec![OK; 10], 10, 0));
    });
}
