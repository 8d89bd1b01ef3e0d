//! Malformed, replayed and foreign packets and addresses.

use efa_fabric::{Choices, WrongQkey};

use crate::harness::*;

const HOME: NicId = NicId::new(0, 0);

/// A rig after 41 messages, the packets that carried them, and both queue pairs.
fn recorded() -> (Rig, Vec<Sent>, [efa_fabric::QueuePair; 2]) {
    fabric().capture(true);
    let rig = Rig::new(64);
    rig.ep.send(40);
    rig.b.catch_up(&rig.ep);
    settle();
    fabric().capture(false);
    (rig, captured_sends(HOME), fabric().queue_pairs().try_into().unwrap())
}

#[test]
fn replayed_packets_are_dropped_and_counted() {
    Setup::new().on_every_path(|| {
        let (rig, packets, [a, b]) = recorded();
        for (immediate, payload) in &packets {
            inject(HOME, a.number, b, *immediate, payload);
        }
        settle();
        assert_eq!(rig.b.counter("dropped"), packets.len() as u64);
        rig.ep.send(scaled(5000));
        rig.b.catch_up(&rig.ep);
        assert!(take_complaints().len() < 20);
    });
}

#[test]
fn packets_of_a_connection_mean_nothing_from_another_sender() {
    Setup::new().on_both_paths(|| {
        let (rig, _, [a, b]) = recorded();
        fabric().capture(true);
        let hold = disturb(Fault::hold());
        rig.ep.send(20);
        settle();
        let upcoming = captured_sends(HOME);
        let strangers = [(HOME, a.number + 7), (NicId::new(1, 0), a.number)];
        for &(from, qp) in &strangers {
            upcoming.iter().for_each(|(immediate, payload)| inject(from, qp, b, *immediate, payload));
        }
        settle();
        assert_eq!(
            (rig.b.received(0), rig.b.counter("dropped")),
            (41, (upcoming.len() * strangers.len()) as u64)
        );
        drop(hold);
        rig.b.catch_up(&rig.ep);
        take_complaints();
    });
}

#[test]
fn noise_from_strangers_disturbs_nothing_and_grows_nothing() {
    Setup::new().on_both_paths(|| {
        let ((rig, _, [_, b]), mut rng) = (recorded(), rng());
        let mut noise = |count| {
            for index in 0..count {
                let from = NicId::new(rng.usize(..2), rng.usize(..2));
                let payload =
                    pattern(index as u64, if rng.bool() { rng.usize(..64) } else { rng.usize(..=8928) });
                inject(from, rng.u16(100..), b, (rng.u8(..8) > 0).then(|| rng.u32(..)), &payload);
                rig.ep.send(usize::from(index % 16 == 0));
            }
            rig.b.catch_up(&rig.ep);
            settle();
        };
        noise(scaled(3000));
        let footprint = Footprint::now();
        noise(scaled(20_000));
        footprint.expect_level();
        assert_eq!(rig.b.counter("dropped"), (scaled(3000) + scaled(20_000)) as u64);
        assert!(rig.b.inbox().is_empty() && rig.a.errors().is_empty() && take_complaints().len() < 100);
    });
}

#[test]
fn damaged_packets_of_one_peer_never_harm_another() {
    Setup::new().on_both_paths(|| {
        let ((rig, packets, [a, b]), mut rng) = (recorded(), rng());
        // The fabric vouches for the sender, so what the damaged peer says may be delivered as anything.
        (0..32).filter(|&id| id != PLAIN).for_each(|id| rig.b.on_am(id, |_| {}));
        let bystander = Node::new(0);
        let (ep, next) = (bystander.connect(&rig.b.address()).unwrap(), Rc::new(Cell::new(0u64)));
        let (expected, mark) = (next.clone(), pattern(77, 16));
        rig.b.on_am(PLAIN, move |message| {
            if let Some(number) = message.data().strip_suffix(&pattern(77, 16)[..]) {
                assert_eq!(number, expected.replace(expected.get() + 1).to_le_bytes());
            }
        });
        let rounds = scaled(20_000) as u64;
        for round in 0..rounds {
            let (immediate, mut payload) =
                packets[if rng.bool() { 0 } else { rng.usize(..packets.len()) }].clone();
            let mut immediate = immediate.unwrap();
            let tail = payload.len().saturating_sub(40)..payload.len();
            match rng.u8(..4) {
                0 => payload.truncate(rng.usize(..=payload.len())),
                1 => payload[rng.usize(tail)] ^= 1 << rng.u8(..8),
                2 => immediate ^= 1 << rng.u8(..32),
                _ => immediate = rng.u32(..),
            }
            inject(HOME, a.number, b, Some(immediate), &payload);
            post(|| ep.am_short(PLAIN, round, &mark));
        }
        until("the bystander's messages arrive", || next.get() == rounds);
        assert!(bystander.errors().is_empty() && rig.b.counter("dropped") > 0);
        assert!(fabric().counters().pinned_bytes < 256 << 20 && take_complaints().len() < 200);
    });
}

#[test]
fn bad_addresses_fail_cleanly_a_thousand_times() {
    Setup::new().run(|| {
        let (rig, refused) = (Rig::new(8), Node::new(0));
        let _refusal = disturb(Fault::refuse_handles().to_nic(HOME));
        let good = rig.b.address();
        let zeroed = Address { device: vec![0; good.device.len()], iface: vec![0; good.iface.len()] };
        let short_device = Address { device: good.device[..9].to_vec(), ..good.clone() };
        let short_iface = Address { iface: good.iface[..2].to_vec(), ..good.clone() };
        let footprint = Footprint::now();
        for address in [&zeroed, &short_device, &short_iface, &refused.address()] {
            (0..1000).for_each(|_| assert!(rig.a.connect(address).is_err()));
            assert!(*address == refused.address() || !rig.a.reaches(address, false).unwrap_err().is_empty());
            assert!(expect_log(&["efa_0", "address"]).len() <= 20, "{address:?} floods the log");
            rig.ep.send(10);
        }
        footprint.expect_level();
        rig.b.catch_up(&rig.ep);
        assert_eq!(rig.a.counter("address_handles"), 1);
    });
}

#[test]
fn an_address_with_any_byte_damaged_is_refused_fails_or_works() {
    // A NIC that acknowledged a wrong qkey would leave a damaged one unnoticed.
    let choices = Choices { wrong_qkey: WrongQkey::Unchecked, ..usual_choices() };
    Setup::new().choose(choices).fabric(|config| config.timeout = Duration::from_millis(5)).run(|| {
        let (a, b) = (Node::small(0), Node::new(1));
        let (good, mut refusals) = (b.address(), Vec::new());
        for index in 0..good.device.len() + good.iface.len() {
            let mut address = good.clone();
            *address.device.iter_mut().chain(&mut address.iface).nth(index).unwrap() ^= 0x42;
            refusals.extend(a.reaches(&address, false).err());
            let Ok(ep) = a.connect(&address) else { continue };
            let failures = a.errors().len();
            post(|| ep.am_bcopy(PLAIN, &[index as u8], 0));
            until("it fails or arrives", || a.errors().len() > failures || b.inbox() == [[index as u8]]);
            drop(ep);
            settle();
        }
        assert!(refusals.iter().any(|reason| reason.contains("version")), "{refusals:?}");
        a.connected(&b, 0);
        take_complaints();
    });
}
