//! Several processes, and their deaths.

use std::{thread, time::Duration};

use efa_fabric::{Config, Device, Limits, Profile, QueuePair};
use efa_io::cq::status::*;
use rustix::process::{Pid, WaitOptions, waitpid};
use zerocopy::{FromBytes, IntoBytes};

use crate::{harness::*, port::*};

fn first_qp(inside: &Inside) -> QueuePair {
    inside.fabric.queue_pairs()[0]
}

#[test]
fn a_stopped_process_answers_and_a_dead_one_does_not() {
    on_fabric(Config::new(2, 1, Profile::V2).manual(), |inside| {
        let mut port = Port::open(on(0));
        let memory = port.memory(1 << 20);
        port.receive(0, memory.part(0, 16));
        if inside.role() == "target" {
            port.post(port.try_connect(first_qp(inside)).unwrap().inline(memory.remote().as_bytes()));
            inside.run();
            // SAFETY: `raise` has no preconditions.
            unsafe { libc::raise(libc::SIGSTOP) };
            return;
        }
        let target = inside.spawn(1, "target");
        assert_eq!(port.wait().length, 16);
        waitpid(Pid::from_raw(target.child.id() as i32), WaitOptions::UNTRACED).unwrap();
        let told = efa_io::sq::Buffer::read_from_bytes(&memory.part(0, 16).get()).unwrap();
        let mut remote = memory;
        (remote.address, remote.rkey) = (told.address, told.key);
        let (peer, copy) = (port.try_connect(inside.fabric.queue_pairs()[1]).unwrap(), port.memory(1 << 20));
        memory.set(&pattern(1 << 20, 6));
        let requests =
            [peer.write(memory, remote), peer.read(copy, remote), peer.inline(b"x"), peer.inline(b"")];
        requests.into_iter().for_each(|wqe| port.post(wqe));
        inside.run();
        assert_eq!(port.statuses(), [OK; 3]);
        assert!(copy.get() == memory.get());

        drop(target);
        requests.into_iter().for_each(|wqe| port.post(wqe));
        inside.run();
        assert_eq!(port.statuses(), [REMOTE_BAD_QP; 5]);
        let left = inside.fabric.host_counters(1);
        assert_eq!(
            [left.queue_pairs, left.completion_queues, left.address_handles, left.regions, left.pinned_bytes],
            [0; 5]
        );
    });
}

/// The victims spend most of their time with the fabric's lock, inside the survivor's rings.
#[test]
fn a_kill_at_any_instant_harms_nobody_else() {
    const DEPTH: u32 = 4096;
    let limits = Limits { queue_pairs: 2, ..Limits::default() };
    on_fabric(Config { limits, ..Config::new(2, 1, Profile::V2).manual() }, |inside| {
        if inside.role() == "victim" {
            let mut port = Port::open(on(0));
            let (peer, mut sent) = (port.try_connect(first_qp(inside)).unwrap(), 0u32);
            let mut credits = 64;
            loop {
                for _ in 0..credits {
                    port.post(peer.inline(sent.as_bytes()).immediate(sent));
                    sent += 1;
                }
                Device::current().unwrap().step();
                port.memory(8).deregister();
                credits = port.drain().len();
            }
        }
        let mut port =
            Port::open(on(0).with(|qp| (qp.vector, qp.rq_depth, qp.cq_depth) = (Some(0), DEPTH, 2 * DEPTH)));
        let (buffers, mut dice) = (port.memory(4 * DEPTH), fastrand::Rng::with_seed(1));
        (0..DEPTH).for_each(|id| port.receive(id as u16, buffers.part(4 * id, 4)));
        let mut next_buffer = 0;
        let mut collect = |port: &mut Port, next: &mut u32| {
            for entry in port.drain() {
                let buffer = buffers.part(4 * next_buffer, 4);
                assert_eq!(
                    (entry.req_id, entry.immediate, &buffer.get()[..]),
                    (next_buffer as u16, *next, next.as_bytes())
                );
                port.receive(entry.req_id, buffer);
                (next_buffer, *next) = ((next_buffer + 1) % DEPTH, *next + 1);
            }
        };
        for _ in 0..200 {
            let (victim, mut next) = (inside.spawn(1, "victim"), 0);
            while next == 0 {
                port.arm();
                assert!(port.take_event(60), "a wakeup was lost");
                collect(&mut port, &mut next);
            }
            port.arm();
            thread::sleep(Duration::from_micros(dice.u64(..1000)));
            drop(victim);
            // Any use of the fabric finishes what the victim left half done.
            Port::open(on(0));
            collect(&mut port, &mut next);
            while port.take_event(0) {}
        }
        let left = inside.fabric.counters();
        assert_eq!([left.queue_pairs, left.address_handles, left.regions], [1, 0, 1]);
    });
}

#[test]
fn a_forked_child_has_its_own_device_and_leaves_its_parent_alone() {
    on_fabric(Config::new(1, 2, Profile::V2), |inside| {
        let (mut a, mut b, peer) = pair(on(0), on(1));
        let buffer = b.memory(8);
        b.receive(0, buffer);
        // SAFETY: the only other threads are the device's and the idle one of the test harness.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let refused = a.try_memory(8, 0).err() == Some(libc::EACCES);
            let mut own = Port::open(on(0));
            own.post(own.connect(&b).inline(b"child"));
            drop(a);
            // The send was rung, so it leaves even though the process does not wait.
            std::process::exit((!refused).into());
        }
        assert_eq!(
            waitpid(Pid::from_raw(child), WaitOptions::empty()).unwrap().unwrap().1.exit_status(),
            Some(0)
        );
        assert_eq!((b.wait().length, buffer.part(0, 5).get()), (5, b"child".to_vec()));
        b.receive(0, buffer);
        a.post(peer.inline(b"parent"));
        assert_eq!((a.wait().status, b.wait().length, inside.fabric.counters().queue_pairs), (OK, 6, 2));
    });
}

#[test]
fn threads_open_use_and_close_queue_pairs_at_once() {
    on_fabric(Config::new(1, 2, Profile::V2).reorder(3), |inside| {
        let work = |seed: u64| {
            for round in 0..20 {
                let (mut a, b, peer) = pair(on(0), on(1));
                let (local, remote) = (a.memory(1 << 20), b.memory(1 << 20));
                local.set(&pattern(1 << 20, seed + round));
                a.post(peer.write(local, remote));
                assert!(a.wait().status == OK && remote.get() == local.get());
            }
        };
        thread::scope(|scope| (0..4).for_each(|index| drop(scope.spawn(move || work(100 * index)))));
        assert_eq!(inside.fabric.counters().write_bytes, 80 << 20);
    });
}
