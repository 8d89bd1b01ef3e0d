//! What a real NIC offers or refuses, beyond its rings.

use crate::harness::*;
use efa_fabric::{Channels, Choices, Packet};
use efa_io::cq;
use efa_io::wqe::Narrow;
use std::{collections::BTreeSet, fs};
use uct_srd::efa::{Buffer as PoolBuffer, DataPath, Direct, Port, Verbs};
use uct_srd::proto::address::Gid;
use uct_srd::proto::{Nic, Pool, Registered};

const HUGE_PAGE: u64 = 2 << 20;

/// Bytes in the mappings that are whole, aligned huge pages, and that the kernel has been asked to back so.
fn huge_bytes() -> u64 {
    let (mut range, mut bytes) = (0..0, 0);
    for line in fs::read_to_string("/proc/self/smaps").unwrap().lines() {
        let bounds = line.split(' ').next().and_then(|first| first.split_once('-'));
        if let Some((Ok(start), Ok(end))) =
            bounds.map(|(a, b)| (u64::from_str_radix(a, 16), u64::from_str_radix(b, 16)))
        {
            range = start..end;
        } else if line.starts_with("VmFlags:")
            && line.contains(" hg")
            && (range.start | range.end) % HUGE_PAGE == 0
        {
            bytes += range.end - range.start;
        }
    }
    bytes
}

/// The bytes that `action` pins, and the translations that a NIC needs for them.
fn pinned_by<T>(action: impl FnOnce() -> T) -> (u64, u64, T) {
    let (before, huge_before) = (fabric().counters().pinned_bytes, huge_bytes());
    let result = action();
    let (pinned, huge) = (fabric().counters().pinned_bytes - before, huge_bytes() - huge_before);
    (pinned, huge / HUGE_PAGE + (pinned - huge) / 4096, result)
}

fn bare_port() -> Port<Direct<Narrow>> {
    // SAFETY: nothing is posted.
    unsafe { bare::port(&bare::device(0), &bare::options(16)) }.0
}

#[test]
fn an_idle_interface_takes_five_huge_pages_and_a_small_one_none() {
    Setup::new().run(|| {
        let device = device(0);
        let open = |settings| pinned_by(|| Node::open(&device, &IfaceParams::with(settings)).unwrap());
        let (pinned, translations, _node) = open(&[]);
        assert_eq!((pinned, translations), (5 * HUGE_PAGE, 5));
        let (pinned, _, _node) = open(&[("SRD_RX_QUEUE_LEN", "64")]);
        assert!(pinned < 1200 << 10, "{pinned} bytes");
    });
}

#[test]
fn buffers_never_overlap_and_rounding_adds_at_most_a_quarter() {
    Setup::new().preload(&[]).run(|| {
        let mut rng = rng();
        for _ in 0..20 {
            let (mut port, mut buffers) = (bare_port(), Vec::new());
            let (pinned, translations, ()) = pinned_by(|| {
                for _ in 0..rng.usize(1..8) {
                    let (pool, count) = (
                        [Pool::Send, Pool::Receive][rng.usize(..2)],
                        1 + rng.usize(..1 << rng.clone().u8(..11)),
                    );
                    let more = port.allocate(pool, count).unwrap();
                    assert_eq!(more.len(), count);
                    buffers.extend(
                        more.into_iter().map(|buffer| (if pool == Pool::Send { 0 } else { 64 }, buffer)),
                    );
                }
            });
            buffers.sort_by_key(|(_, buffer)| buffer.range().address);
            let mut end = 0;
            for (headroom, buffer) in &mut buffers {
                let range = buffer.range();
                assert!(range.address % 64 == 0 && range.address - *headroom >= end);
                end = range.address + u64::from(range.length);
                *buffer.bytes().last_mut().unwrap() = 1;
            }
            let needed = buffers.len() as u64 * 9024;
            assert!(pinned <= needed * 5 / 4 + (32 << 10), "{pinned} bytes for {needed}");
            // Small pages end once there is enough memory for a huge page's slack not to matter.
            assert!(translations <= pinned / HUGE_PAGE + 4 * HUGE_PAGE / 4096);
        }
    });
}

#[test]
fn a_chunk_goes_with_the_last_of_its_buffers() {
    Setup::new().preload(&[]).run(|| {
        let held = || (fabric().counters().regions, fabric().counters().pinned_bytes, huge_bytes());
        let (mut port, at_first) = (bare_port(), held());
        let mut first = port.allocate(Pool::Receive, 1024).unwrap();
        let idle = held();
        for _ in 0..3 {
            let grow = || (0..100).flat_map(|_| port.allocate(Pool::Send, 64).unwrap()).collect();
            let (pinned, translations, grown): (_, _, Vec<PoolBuffer>) = pinned_by(grow);
            assert_eq!(translations, pinned / HUGE_PAGE);
            assert!(translations <= 28);
            drop(grown);
            assert_eq!(held(), idle);
        }
        let mut last = first.pop().unwrap();
        drop((port, first));
        assert_eq!((held(), fabric().counters().queue_pairs), (idle, 0));
        last.bytes().fill(1);
        drop(last);
        assert_eq!(held(), at_first);
    });
}

#[test]
fn rounding_up_is_never_what_passes_the_limit_on_pinned_memory() {
    Setup::new().fabric(|config| config.limits.pinned_bytes = 5 * HUGE_PAGE - 4096).run(|| {
        let node = Node::new(0);
        node.connected(&node, 0);
    });
}

#[test]
fn only_writes_of_up_to_8_kb_get_the_packet_rate_hint_and_only_if_asked() {
    fn hinted() -> u64 {
        let rig = Rig::new(20_000);
        let counted = traffic(|| {
            for (operation, len) in
                [(Rma::PutShort, 8), (Rma::PutBcopy, 8192), (Rma::PutZcopy, 4096)].into_iter().chain([
                    (Rma::PutBcopy, 8193),
                    (Rma::PutZcopy, 20_000),
                    (Rma::GetZcopy, 8),
                    (Rma::GetBcopy, 100),
                ])
            {
                rig.post(operation, 0..len, None);
                rig.ep.send(1);
                flush(&rig.ep);
            }
        });
        rig.expect_equal(0..20_000);
        counted.hinted_wqes
    }
    Setup::new().on_both_paths(|| assert_eq!(hinted(), 0));
    for setup in [Setup::new(), Setup::new().wide()] {
        setup.set("UCX_SRD_PACKET_RATE_HINT", "y").on_both_paths(|| assert_eq!(hinted(), 3));
    }
}

fn service_level() -> u8 {
    let node = Node::small(0);
    node.connected(&node, 0);
    node.queue_pair().service_level
}

#[test]
fn service_level_8_is_used_if_asked_for_and_offered() {
    Setup::new().run(|| assert_eq!(service_level(), 0));
    Setup::new().set("UCX_IB_SL", "3").run(|| assert_eq!(service_level(), 0));
    Setup::new().set("UCX_IB_SL", "8").run(|| assert_eq!(service_level(), 8));
    let asked = Setup::new().set("UCX_SRD_SL", "8");
    asked.clone().on_both_paths(|| assert_eq!(service_level(), 8));
    asked.profile(Profile { low_latency: false, ..Profile::V3 }).run(|| {
        assert_eq!(service_level(), 0);
        assert_eq!(expect_log(&["efa_0", "service level 8", "UCX_SRD_SL"])[0].level, Level::Warn);
    });
}

#[test]
fn the_link_speed_is_exact_where_the_driver_tells_it() {
    for (gbps, speed_query, expected) in
        [(800, true, 800), (300, true, 300), (800, false, 400), (100, false, 100)]
    {
        let setup = Setup::new().preload(&[]).profile(Profile { gbps, speed_query, ..Profile::V4 });
        setup.run_with(expected, |gbps: u32| {
            assert_eq!(bare::device(0).info.bandwidth, f64::from(gbps) * 1e9 / 8.0)
        });
    }
}

fn names_each_sender<Q: DataPath>() {
    // SAFETY: each receive has a buffer of its own, whose bytes are never looked at.
    let (mut port, _) = unsafe { bare::port::<Q>(&bare::device(0), &bare::options(100)) };
    let (buffers, to) = (port.allocate(Pool::Receive, 100).unwrap(), fabric().queue_pairs()[0]);
    let (nic, mut rng) = (|host: u32| NicId { host: host as usize, index: 0 }, rng());
    let _known = port.resolve(Gid(nic(1).gid())).unwrap();
    for _ in 0..30 {
        let hosts = Vec::from_iter((0..rng.usize(1..=100)).map(|_| rng.u32(1..4)));
        bare::post_receives(&mut port, &buffers, 0..hosts.len() as u16);
        drain_device();
        for &host in &hosts {
            let packet = Packet { from: nic(host), from_qp: 1, to, immediate: Some(host), payload: &[1] };
            assert_eq!(fabric().inject(&packet), device_status::OK);
        }
        for _ in &hosts {
            let packet = bare::completion(port.queue());
            // A look ahead must not disturb the answer.
            port.queue().has_completion();
            assert!(packet.immediate == 1 || packet.ah == cq::UNKNOWN_AH);
            if packet.ah == cq::UNKNOWN_AH {
                assert_eq!(port.queue().unknown_sender(), Some(Gid(nic(packet.immediate).gid())));
            }
        }
    }
}

#[test]
fn both_data_paths_give_the_address_of_each_unknown_sender() {
    let setup =
        Setup::new().preload(&[]).fabric(|config| config.hosts = Config::new(4, 1, Profile::V3).hosts);
    setup.run(names_each_sender::<Direct<Narrow>>);
    setup.run(names_each_sender::<Verbs<Narrow>>);
    setup.profile(Profile::V1).run(names_each_sender::<Verbs<Narrow>>);
}

#[test]
fn senders_that_are_called_unknown_lose_nothing_on_any_generation() {
    let choices = Choices { unknown_sender_one_in: 2, ..Choices::KIND };
    for profile in [Profile::V1, Profile::V2, Profile::V4] {
        let setup = Setup::new().fabric(|config| config.hosts[0].nics = 3).profile(profile).choose(choices);
        setup.on_both_paths(|| {
            // On their own NICs the two senders have the same queue pair number.
            let nodes = [0, 1, 2].map(Node::small);
            let senders = [0, 1].map(|id| nodes[usize::from(id)].connected(&nodes[2], id));
            (0..50).for_each(|_| senders.iter().for_each(|sender| sender.send(20)));
            senders.iter().for_each(|sender| nodes[2].catch_up(sender));
            assert_eq!(nodes[2].counter("dropped"), 0);
        });
    }
}

#[test]
fn a_driver_or_device_that_reports_no_senders_serves_too() {
    fn talk() {
        let Rig { ep, b, .. } = &Rig::new(8);
        ep.send(500);
        b.catch_up(ep);
        assert!(b.queue_pair().vector.is_some(), "it keeps its channel");
    }
    let refusing = Choices { refuses_senders: true, ..Choices::KIND };
    Setup::new().profile(Profile { sgid: false, ..Profile::V2 }).choose(refusing).on_both_paths(talk);
    Setup::new().choose(refusing).on_both_paths(|| {
        talk();
        assert_eq!(expect_log(&["efa_0", "unknown senders"])[0].level, Level::Diag);
    });
}

/// Has a node without a completion channel sleep until a message comes.
fn wakes_without_a_channel(node: &Node) {
    assert_eq!(node.queue_pair().vector, None);
    let peer = Node::small(1);
    let sender = peer.connected(node, 0);
    until("it can sleep", || node.arm(sys::UCT_EVENT_RECV) == Status::OK);
    post(|| sender.try_short());
    drain_device();
    assert!(is_readable(node.event_fd().unwrap(), patience()));
    node.catch_up(&sender);
}

#[test]
fn a_refused_completion_channel_costs_only_a_message() {
    let refusing = |channels| Setup::new().choose(Choices { channels, ..Choices::KIND });
    let no_interrupts = Setup::new().profile(Profile { vectors: 0, ..Profile::V3 });
    for setup in [refusing(Channels::Missing), refusing(Channels::Refused), no_interrupts] {
        setup.on_both_paths(|| {
            (0..6).for_each(|_| wakes_without_a_channel(&Node::small(0)));
            assert_eq!(expect_log(&["efa_0", "no completion channel"])[0].level, Level::Diag);
            assert_eq!(fabric().counters().completion_queues, 0);
        });
    }
    refusing(Channels::Leaked).run(|| {
        let device = device(0);
        let open = || Node::open(&device, &IfaceParams::with(&[("SRD_RX_QUEUE_LEN", "16")])).unwrap();
        (0..Channels::SUPPLY).for_each(|_| assert!(open().queue_pair().vector.is_some()));
        wakes_without_a_channel(&open());
    });
}

#[test]
fn without_a_channel_an_idle_worker_wakes_ever_more_rarely() {
    Setup::new().set("UCX_SRD_COMPLETION_CHANNEL", "n").on_both_paths(|| {
        let node = Node::small(0);
        wakes_without_a_channel(&node);
        settle();
        assert!(take_complaints().is_empty());
        let (start, mut wakeups) = (Instant::now(), 0);
        while start.elapsed() < Duration::from_millis(200) {
            until("it can sleep", || node.arm(sys::UCT_EVENT_RECV) == Status::OK);
            assert!(is_readable(node.event_fd().unwrap(), patience()));
            wakeups += 1;
        }
        // The shortest naps would make it 4,000. A busy machine only makes it fewer.
        assert!(wakeups < 100, "{wakeups} wakeups");
    });
}

#[test]
fn channels_are_spread_over_the_interrupt_vectors() {
    Setup::new().choose(Choices { channels: Channels::Work, ..Choices::HARSH }).run(|| {
        let vector = |device: &uct::Device| {
            let node = Node::open(device, &IfaceParams::with(&[("SRD_RX_QUEUE_LEN", "16")])).unwrap();
            node.queue_pair().vector.unwrap()
        };
        let shared = device(0);
        assert_eq!(BTreeSet::from_iter((0..4).map(|_| vector(&shared))).len(), 4);
        // As separate processes would, each of these opens the device anew.
        assert!(BTreeSet::from_iter((0..20).map(|_| vector(&device(0)))).len() > 1);
    });
}
