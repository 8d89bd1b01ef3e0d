//! Completion channels and arming.

use std::{fs, thread, time::Duration};

use efa_fabric::{Config, Profile, THREAD_NAME};

use crate::{harness::*, port::*};

/// A receiver with a channel, and a way to send it one message.
fn sleeper(inside: &Inside) -> (Port, impl FnMut()) {
    let (mut a, mut b, peer) = pair(on(0), on(1).with(|qp| qp.vector = Some(0)));
    let buffer = b.memory(8);
    (0..64).for_each(|_| b.receive(0, buffer));
    (b, move || {
        a.post(peer.inline(b""));
        inside.run();
    })
}

#[test]
fn each_arming_gives_one_event() {
    on_fabric(by_hand(Profile { cq_doorbell: false, ..Profile::V2 }), |inside| {
        let (mut b, mut send) = sleeper(inside);
        for _ in 0..10 {
            send();
            assert_eq!((b.take_event(0), b.drain().len()), (false, 1));
            b.arm();
            inside.run();
            assert!(!b.take_event(0));
            send();
            send();
            assert_eq!((b.take_event(0), b.take_event(0), b.drain().len()), (true, false, 2));
        }
        // Armed with a completion unread. The event stays unread, which must not block the close.
        send();
        b.arm();
        inside.run();
        assert_eq!(inside.fabric.counters().events, 11);
    });
}

#[test]
fn a_trapped_arming_survives_a_later_count() {
    on_fabric(Config { trap_doorbells: true, ..by_hand(Profile::V2) }, |inside| {
        let (mut b, mut send) = sleeper(inside);
        send();
        b.arm();
        assert_eq!(b.drain().len(), 1);
        send();
        assert!(b.take_event(0));
    });
}

#[test]
fn sleeping_processes_wake_each_other() {
    on_fabric(Config::new(2, 1, Profile::V2).reorder(5), |inside| {
        let mut port = Port::open(on(0).with(|qp| qp.vector = Some(0)));
        let other = inside.role().is_empty().then(|| inside.spawn(1, "other"));
        let buffer = port.memory(8);
        wait_for("both to be ready", || (inside.fabric.counters().regions == 2).then_some(()));
        let theirs = inside.fabric.queue_pairs().into_iter().find(|qp| *qp != port.identity);
        let peer = port.try_connect(theirs.unwrap()).unwrap();
        let mut completions = 0;
        for round in 1..=1000 {
            port.receive(0, buffer);
            port.post(peer.inline(b""));
            while completions < 2 * round {
                if port.poll().is_some() {
                    completions += 1;
                } else {
                    port.arm();
                    assert!(port.take_event(60), "a wakeup was lost");
                }
            }
        }
        other.map(Running::succeed);
    });
}

#[test]
fn an_idle_device_naps() {
    on_fabric(Config::default(), |_| {
        let _port = Port::open(on(0));
        let is_device =
            |task: &std::path::PathBuf| fs::read_to_string(task.join("comm")).unwrap().trim() == THREAD_NAME;
        let task = wait_for("the thread", || {
            fs::read_dir("/proc/self/task").unwrap().map(|task| task.unwrap().path()).find(is_device)
        });
        let ticks = || -> u64 {
            let stat = fs::read_to_string(task.join("stat")).unwrap();
            stat.split(' ').skip(13).take(2).map(|field| field.parse::<u64>().unwrap()).sum()
        };
        let before = ticks();
        thread::sleep(Duration::from_secs(2));
        assert!(ticks() - before <= 5, "the thread used {} hundredths of a second", ticks() - before);
    });
}
