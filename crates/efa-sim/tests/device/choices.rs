//! Each way in which a NIC may read what no source settles.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use efa_fabric::{Channels, Choices, Config, DeadPeer, Deregistration, Fault, Profile, WrongQkey};
use efa_io::cq::{UNKNOWN_AH, status::*};
use efa_verbs::sys::{IBV_QPS_ERR, IBV_QPS_RTS, IBV_QPS_SQE};

use crate::{harness::*, port::*};

/// Runs `body` on each of several hosts, with the index of the choices that the host has.
macro_rules! on_each {
    ($choices:expr, |$inside:ident, $index:ident| $body:expr) => {{
        let profiles: Vec<_> =
            $choices.into_iter().map(|choices| Profile { choices, ..Profile::V3 }).collect();
        on_fabric(Config::with_profiles(profiles).manual(), |$inside| match $inside.role().parse::<usize>() {
            Ok($index) => $body,
            Err(_) => {
                for host in 0..$inside.fabric.config().hosts.len() {
                    $inside.spawn(host, &host.to_string()).succeed();
                }
            }
        })
    }};
}

fn choosing(choices: Choices) -> Config {
    by_hand(Profile::V3).choose(choices)
}

/// The statuses of a send and a write with a wrong qkey, and whether the send arrived.
fn wrong_qkey(inside: &Inside) -> (Vec<u8>, bool) {
    let (mut a, mut b, mut peer) = pair(on(0), on(0));
    peer.qkey += 1;
    b.receive(0, b.memory(8));
    a.post(peer.inline(b"stray"));
    a.post(peer.write(a.memory(8), b.memory(8)));
    inside.run();
    (a.statuses(), b.poll().is_some())
}

#[test]
fn a_wrong_qkey_is_refused_dropped_or_not_checked() {
    let choices = WrongQkey::WAYS.iter().map(|&wrong_qkey| Choices { wrong_qkey, ..Choices::KIND });
    on_each!(choices, |inside, way| {
        let (statuses, arrives, dropped) =
            [([REMOTE_BAD_QP; 2], false, 0), ([OK, REMOTE_BAD_QP], false, 1), ([OK; 2], true, 0)][way];
        assert_eq!(wrong_qkey(inside), (statuses.to_vec(), arrives));
        assert_eq!(inside.fabric.host_counters(way).dropped, dropped);
    });
}

#[test]
fn deregistration_fails_a_request_flushes_it_or_stops_the_queue_pair() {
    let choices =
        Deregistration::WAYS.iter().map(|&deregistration| Choices { deregistration, ..Choices::KIND });
    on_each!(choices, |inside, way| {
        let (mut a, b, peer) = pair(on(0), on(0));
        let (doomed, kept, remote) = (a.memory(8), a.memory(8), b.memory(8));
        a.receive(2, kept);
        a.memory(8).deregister();
        let hold = inside.fabric.add_fault(Fault::hold()).unwrap();
        a.post(peer.write(doomed, remote).id(0));
        a.post(peer.write(kept, remote).id(1));
        doomed.deregister();
        inside.fabric.remove_fault(hold);
        inside.run();
        let mut ends: Vec<_> = a.drain().iter().map(|entry| (entry.req_id, entry.status)).collect();
        ends.sort();
        let (statuses, state): (&[u8], _) = [
            (&[LOCAL_BAD_KEY, OK][..], IBV_QPS_RTS),
            (&[FLUSHED, OK], IBV_QPS_RTS),
            (&[FLUSHED; 2], IBV_QPS_SQE),
            (&[FLUSHED; 3], IBV_QPS_ERR),
        ][way];
        assert_eq!(ends, (0..).zip(statuses.iter().copied()).collect::<Vec<_>>());
        assert_eq!(a.queue_pair.state().unwrap(), state);
    });
}

#[test]
fn a_dead_peer_gets_each_status_after_the_delay() {
    const DELAY: Duration = Duration::from_millis(30);
    let choices = DeadPeer::WAYS.iter().map(|&dead_peer| Choices {
        dead_peer,
        dead_peer_delay: DELAY,
        ..Choices::KIND
    });
    on_each!(choices, |inside, way| {
        let ((mut a, _, dead), live) = (pair(on(0), on(0)), Port::open(on(0).with(|qp| qp.qkey = 1)));
        live.connect(&a);
        let (start, write) = (Instant::now(), a.connect(&live).write(a.memory(8), live.memory(8)));
        a.post(dead.inline(b""));
        a.post(write);
        let mut next = || wait_for("a completion", || (inside.step(), a.poll()).1).entry.status;
        assert_eq!([next(), next()], [OK, [REMOTE_BAD_QP, REMOTE_RESET, UNRESPONSIVE, UNREACHABLE][way]]);
        assert!(start.elapsed() >= DELAY);
    });
}

#[test]
fn a_live_peer_times_out_now_and_then_with_or_without_delivery() {
    let config =
        Config { timeout: Duration::ZERO, ..choosing(Choices { timeout_one_in: 4, ..Choices::KIND }) };
    on_fabric(config, |inside| {
        let (mut a, b, peer) = pair(on(0), on(1));
        let (local, remote) = (a.memory(1), b.memory(1));
        let outcome = |value| {
            local.set(&[value]);
            a.post(peer.write(local, remote));
            inside.run();
            (a.wait().status, remote.get() == [value])
        };
        let outcomes: Vec<_> = (1..100).map(outcome).skip_while(|&(status, _)| status != OK).collect();
        let expected = [(OK, true), (UNRESPONSIVE, false), (UNRESPONSIVE, true)];
        assert_eq!(BTreeSet::from_iter(outcomes), expected.into());
    });
}

#[test]
fn a_queue_pair_stops_now_and_then_and_may_refuse_its_reset() {
    on_fabric(choosing(Choices { stop_one_in: 16, refuses_reset: true, ..Choices::KIND }), |inside| {
        let (mut a, b, peer) = pair(on(0), on(1));
        let write = peer.write(a.memory(8), b.memory(8));
        let status = |_| {
            a.post(write);
            inside.run();
            a.wait().status
        };
        let mut statuses: Vec<_> = (0..200).map(status).collect();
        statuses.dedup();
        assert_eq!((statuses, inside.fabric.counters().stops), (vec![OK, FLUSHED], 1));
        assert_eq!(a.reset().err(), Some(libc::EINVAL));
    });
}

#[test]
fn a_known_sender_is_called_unknown_and_then_has_its_gid() {
    on_fabric(choosing(Choices { unknown_sender_one_in: 2, ..Choices::KIND }), |inside| {
        let (mut a, mut b, peer) = pair(on(0), on(1));
        let (buffer, known) = (b.memory(8), b.connect(&a).ah);
        for _ in 0..64 {
            b.receive(0, buffer);
            a.post(peer.inline(b""));
        }
        inside.run();
        let senders = std::iter::from_fn(|| b.poll()).map(|got| (got.entry.ah, got.tail));
        assert_eq!(
            BTreeSet::from_iter(senders),
            [(known, [0; 16]), (UNKNOWN_AH, a.identity.nic.gid())].into()
        );
    });
}

#[test]
fn the_first_generation_offers_the_senders_gid() {
    on_fabric(by_hand(Profile::V1), |_| {
        assert!(Port::try_open(on(0).with(|qp| qp.sender_gid = true)).is_ok())
    });
}

#[test]
fn the_senders_gid_may_be_offered_and_then_refused() {
    on_fabric(choosing(Choices { refuses_senders: true, ..Choices::KIND }), |_| {
        let refusal = |sender_gid| Port::try_open(on(0).with(|qp| qp.sender_gid = sender_gid)).err();
        assert_eq!([true, false].map(refusal), [Some(libc::EINVAL), None]);
    });
}

fn refusal_of_a_channel() -> Option<i32> {
    Port::try_open(on(0).with(|qp| qp.vector = Some(0))).err()
}

#[test]
fn channels_work_or_are_missing_refused_or_leaked() {
    let choices = Channels::WAYS.iter().map(|&channels| Choices { channels, ..Choices::KIND });
    on_each!(choices, |inside, way| {
        let [first, later] = [Channels::SUPPLY, 10]
            .map(|count| (0..count).map(|_| refusal_of_a_channel()).collect::<BTreeSet<_>>());
        let reasons = [libc::EINVAL, libc::ENOMEM, libc::EOPNOTSUPP].map(Some);
        match Channels::WAYS[way] {
            Channels::Work => assert_eq!(&first | &later, [None].into()),
            Channels::Missing => assert_eq!(&first | &later, [Some(libc::EOPNOTSUPP)].into()),
            Channels::Refused => assert_eq!(&first | &later, reasons.into()),
            _ => assert_eq!((first, later), ([None].into(), [Some(libc::ENOMEM)].into())),
        }
        let _without_a_channel = Port::open(on(0));
        assert_eq!(inside.fabric.host_counters(way).completion_queues, 1);
    });
}

#[test]
fn a_slow_handle_command_blocks_its_caller_alone() {
    const TIME: Duration = Duration::from_millis(100);
    on_fabric(choosing(Choices { handle_time: TIME, ..Choices::KIND }), |inside| {
        let commands = || inside.fabric.counters().handle_commands;
        let (a, start) = (Port::open(on(0)), Instant::now());
        a.connect(&a).destroy();
        assert!(start.elapsed() >= 2 * TIME && commands() == 2);

        // A step waits for the driver, so it could not fall between these two if the command held it.
        let stepped_meanwhile = || {
            let (before, caller) = (commands(), std::thread::spawn(|| drop(pair(on(0), on(1)))));
            wait_for("the command", || (commands() > before).then_some(()));
            let start = Instant::now();
            inside.step();
            (start.elapsed() < TIME / 2, caller.join().unwrap()).0
        };
        assert!((0..5).any(|_| stepped_meanwhile()));
    });
}

#[test]
fn the_harsh_profile_draws_every_way_and_repeats_from_its_seed() {
    let profile =
        Profile { choices: Choices { dead_peer_delay: Duration::ZERO, ..Choices::HARSH }, ..Profile::V3 };
    assert_eq!("Harsh".parse::<Profile>().unwrap(), Profile::HARSH);
    let config = move |seed| Config { seed, ..by_hand(profile) };
    on_fabric(config(0), |inside| {
        if inside.role().is_empty() {
            let [first, again, other] = [1, 1, 2].map(|seed| {
                let output = inside.elsewhere(&config(seed)).spawn(0, "draw").succeed();
                output.lines().find(|line| line.contains("drawn")).unwrap().to_owned()
            });
            return assert!(first == again && first != other);
        }
        let draws: Vec<_> = (0..60).map(|_| (wrong_qkey(inside), refusal_of_a_channel())).collect();
        let sends = BTreeSet::from_iter(draws.iter().map(|((statuses, arrived), _)| (statuses[0], *arrived)));
        let dead = [REMOTE_RESET, REMOTE_BAD_QP, UNRESPONSIVE, UNREACHABLE].map(|status| (status, false));
        assert_eq!(sends, dead.into_iter().chain([(OK, false), (OK, true)]).collect());
        assert_eq!(BTreeSet::from_iter(draws.iter().map(|(_, refusal)| refusal)).len(), 4);
        println!("drawn: {draws:?}");
    });
}
