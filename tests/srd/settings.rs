//! The settings, under both prefixes and as people type them.

use crate::harness::*;

/// Runs `body` with the settings under `UCX_SRD_`, and again under `UCX_IB_`.
fn under_both_prefixes(settings: &[(&str, &str)], body: fn()) {
    under_both_prefixes_on(&Setup::new(), settings, body);
}

fn under_both_prefixes_on(base: &Setup, settings: &[(&str, &str)], body: fn()) {
    for prefix in ["UCX_SRD_", "UCX_IB_"] {
        settings
            .iter()
            .fold(base.clone(), |setup, (name, value)| setup.set(&format!("{prefix}{name}"), value))
            .run(body);
    }
}

/// Each operation takes an entry, so that entries can be counted.
fn unjoined() -> Setup {
    Setup::new().set("UCX_SRD_JOIN", "n")
}

/// An interface does nothing but in its owner's calls.
fn unattended() -> Setup {
    Setup::new().set("UCX_SRD_BACKGROUND", "n")
}

fn try_open(settings: &[(&str, &str)]) -> ucx_client::Result<Node> {
    Node::open(&device(0), &IfaceParams::with(settings))
}

/// How many sends fit the queue of `a`, spread over enough peers that no peer's share is the limit.
fn depth(a: &Node) -> usize {
    let peers: Vec<_> = (0..16).map(|_| Node::small(1)).collect();
    let senders: Vec<_> = peers.iter().map(|peer| a.connected(peer, 0)).collect();
    senders.iter().map(|sender| fill(|| sender.try_short())).sum()
}

#[test]
fn the_inline_size_selects_the_entry_width() {
    unjoined().on_both_paths(|| {
        let b = Node::new(1);
        let cases = [
            ("auto", 32),
            ("0", 0),
            ("16", 16),
            ("32", 32),
            ("33", 33),
            ("64b", 64),
            ("80", 80),
            ("max", 80),
            ("MAX", 80),
        ];
        for (id, (value, inline)) in (0..).zip(cases) {
            let a = Node::with(0, &[("SRD_INLINE_SIZE", value)]);
            assert_eq!(
                (a.counter("inline_size"), a.counter("entry_size")),
                (inline, if inline > 32 { 128 } else { 64 })
            );
            let sender = a.connected(&b, id);
            let counted = traffic(|| {
                (8..=90).for_each(|len| post(|| sender.try_send(Am::Short, len, None)));
                b.catch_up(&sender);
            });
            assert_eq!(
                (counted.inline_wqes, counted.wide_wqes),
                (inline.saturating_sub(7), if inline > 32 { 83 } else { 0 }),
                "{value}"
            );
            drop(sender);
            settle();
        }
        assert_eq!(b.counter("inline_size"), 32);
    });
}

#[test]
fn an_inline_size_past_the_limit_fails_with_the_limit() {
    for (profile, limit) in [(Profile::V3, 80), (Profile::V2, 32), (Profile::V1, 32)] {
        Setup::new().profile(profile).run_with(limit, |limit: u64| {
            assert_eq!(Node::with(0, &[("SRD_INLINE_SIZE", "max")]).counter("inline_size"), limit);
            for value in [&(limit + 1).to_string(), "1k", "4G"] {
                assert!(try_open(&[("SRD_INLINE_SIZE", value)]).is_err(), "{value}");
                expect_log(&["efa_0", "INLINE_SIZE", &limit.to_string()]);
            }
            assert_eq!(fabric().counters().queue_pairs, 0);
        });
    }
}

#[test]
fn wide_entries_cap_the_queue_depth() {
    unjoined().set("UCX_SRD_TX_QUEUE_LEN", "4096").on_both_paths(|| {
        let (narrow, wide) = (depth(&Node::new(0)), depth(&Node::with(0, &[("SRD_INLINE_SIZE", "80")])));
        assert!(narrow > 2048 && (1025..=2048).contains(&wide), "{narrow} narrow and {wide} wide entries");
    });
}

#[test]
fn the_inline_size_and_the_data_path_take_any_letter_case() {
    under_both_prefixes(&[("INLINE_SIZE", "Max")], || assert_eq!(Node::new(0).counter("inline_size"), 80));
    for value in ["n", "N", "no", "No"] {
        Setup::new().set("UCX_SRD_DIRECT", value).run(|| drop(Rig::new(8)));
    }
}

#[test]
fn the_srd_prefix_wins() {
    let setup = Setup::new().set("UCX_IB_INLINE_SIZE", "16").set("UCX_SRD_INLINE_SIZE", "24");
    setup.run(|| assert_eq!(Node::new(0).counter("inline_size"), 24));
}

#[test]
fn the_send_queue_has_the_length_that_was_set() {
    under_both_prefixes_on(&unjoined(), &[("TX_QUEUE_LEN", "128")], || {
        assert!((65..=128).contains(&depth(&Node::new(0))))
    });
}

#[test]
fn the_receive_queue_has_the_length_that_was_set() {
    fn capacity() -> u64 {
        let Rig { ep, b, .. } = &Rig::cold(8);
        b.driver.pause();
        traffic(|| _ = saturate(|| ep.try_short())).received
    }
    unattended().run(|| assert_eq!(capacity(), 1024));
    under_both_prefixes_on(&unattended(), &[("RX_QUEUE_LEN", "128")], || assert_eq!(capacity(), 128));
}

#[test]
fn the_segment_size_bounds_a_packet() {
    under_both_prefixes(&[("SEG_SIZE", "2k")], || {
        assert!((1900..=2048).contains(&Node::new(0).attr().cap.am.max_bcopy))
    });
    Setup::new().run(|| {
        let max_bcopy = |value| Node::with(0, &[("SRD_SEG_SIZE", value)]).attr().cap.am.max_bcopy;
        for value in ["8k", "8K", "8kb", "8KB"] {
            assert_eq!(max_bcopy(value), max_bcopy("8192"), "{value}");
        }
        assert!((8192 + 64..=8928).contains(&Node::new(0).attr().cap.am.max_bcopy));
    });
}

#[test]
fn the_segment_size_bounds_only_what_is_sent() {
    Setup::new().run(|| {
        let (large, small) = (Node::new(0), Node::with(1, &[("SRD_SEG_SIZE", "1k")]));
        for (from, to) in [(&small, &large), (&large, &small)] {
            assert_eq!(from.reaches(&to.address(), false), Ok(()));
        }
        let sender = large.connected(&small, 0);
        post(|| sender.try_send(Am::Bcopy, 8000, None));
        small.catch_up(&sender);
        assert_eq!(small.connected(&large, 1).try_send(Am::Short, 2000, None), Status::INVALID_PARAM);
        assert!(expect_log(&["efa_1", "SEG_SIZE"]).iter().any(|line| line.level == Level::Error));
    });
}

/// UCP's pools for copies have no room for these, so they must come as descriptors.
#[test]
fn unexpected_messages_above_the_receivers_segment_size_survive_a_shortage_of_buffers() {
    Setup::new().run(|| {
        let small = [("SRD_SEG_SIZE", "512"), ("SRD_RX_QUEUE_LEN", "1")];
        let worker =
            |settings| App::of(ucp::Worker::new(&ucp::Context::new(FEATURES, settings).unwrap()).unwrap());
        let (a, b) = (worker(&[]), worker(&small));
        let (ep, source) = (a.connect_to(&b.address().unwrap(), ErrorMode::None), patterned(1, 200_000));
        let pieces = || (0..50).map(|index| index * 4000..(index + 1) * 4000);
        pieces().for_each(|range| complete(ep.tag_send(source.span(range), 1)));
        complete(ep.flush());
        let sink = Buffer::new(200_000);
        pieces().for_each(|range| complete(b.tag_recv(sink.span(range), 1, !0)));
        expect_bytes(&sink.to_vec(), &source.to_vec());
        outcome(&ep.close(false));
    });
}

#[test]
fn turning_a_kind_of_rdma_off_withdraws_it() {
    Setup::new().run(|| {
        let offered = |name| Rma::offered(&Node::with(0, &[(name, "n")]));
        assert_eq!(offered("SRD_RDMA_READ"), Rma::ALL[..3]);
        assert_eq!(offered("SRD_RDMA_WRITE"), Rma::ALL[3..]);
    });
}

#[test]
fn a_connect_timeout_gives_up_on_a_peer_that_never_progresses() {
    unattended().set("UCX_SRD_CONNECT_TIMEOUT", "100ms").run(|| {
        let (rig, start) = (Rig::cold(8), Instant::now());
        rig.b.driver.pause();
        expect_lost_peer(retry(|| rig.try_post(Rma::PutZcopy, 0..8, None)));
        expect_lost_peer(rig.a.failure_of(&rig.ep));
        assert!(start.elapsed() >= Duration::from_millis(100));
        expect_log(&["efa_0", "UCX_SRD_CONNECT_TIMEOUT"]);
    });
}

#[test]
fn the_poll_limits_bound_one_progress_call() {
    under_both_prefixes_on(&unattended(), &[("TX_MAX_POLL", "3"), ("RX_MAX_POLL", "3")], || {
        let Rig { ep, a, b, .. } = &Rig::new(8);
        let done = Completion::default();
        for _ in 0..40 {
            post(|| ep.try_send(Am::Zcopy, 100, Some(&done)));
            drain_device();
        }
        a.progress();
        b.progress();
        // Sends and receives share one completion queue.
        assert!((1..=6).contains(&(40 - done.outstanding())) && (1..=6).contains(&(b.received(0) - 1)));
        b.catch_up(ep);
        finish(&done);
    });
}

#[test]
fn the_send_buffer_limit_holds_and_loses_nothing() {
    under_both_prefixes_on(&unjoined(), &[("TX_MAX_BUFS", "32"), ("TX_BUFS_GROW", "8")], || {
        let rig = Rig::new(8);
        let ep = Rc::new(rig.a.connected(&rig.b, 1));
        assert!((16..=32).contains(&fill(|| ep.try_send(Am::Bcopy, 1000, None))));
        assert_eq!(rig.ep.try_short(), Status::OK, "an inline message needs no buffer");
        assert_eq!(ep.pending_add(&ep.short_request()), Status::OK);
        ep.send(500);
        rig.b.catch_up(&ep);
    });
}

#[test]
fn a_burst_shares_entries_unless_joining_or_the_thread_is_off() {
    fn entries() -> u64 {
        let Rig { ep, b, .. } = &Rig::new(8);
        let burst = || {
            (0..200).for_each(|_| post(|| ep.try_short()));
            b.catch_up(ep);
        };
        // A busy machine can slow one burst down to where the device keeps up.
        (0..20).map(|_| traffic(burst).received).min().unwrap()
    }
    Setup::new().run(|| assert!(entries() < 100));
    unjoined().run(|| assert_eq!(entries(), 200));
    unattended().run(|| assert_eq!(entries(), 200));
}

#[test]
fn without_the_background_thread_there_are_no_atomics() {
    fn thread_and_atomics() -> (bool, bool) {
        let node = Node::small(0);
        let has_thread = || {
            let mut tasks = std::fs::read_dir("/proc/self/task").unwrap().flatten();
            tasks.any(|task| {
                std::fs::read(task.path().join("comm")).is_ok_and(|name| name == b"srd-background\n")
            })
        };
        let has_atomics = node.attr().cap.atomic64.fop_flags != 0;
        // A thread takes its name only once it runs.
        until("the thread has started", || !has_atomics || has_thread());
        turn_for(Duration::from_millis(20));
        (has_thread(), has_atomics)
    }
    Setup::new().run(|| assert_eq!(thread_and_atomics(), (true, true)));
    Setup::new().set("UCX_SRD_BACKGROUND", "No").run(|| assert_eq!(thread_and_atomics(), (false, false)));
}

#[test]
fn each_path_has_its_endpoint() {
    under_both_prefixes(&[("NUM_PATHS", "3")], || {
        let (a, b) = (Node::new(0), Node::new(1));
        assert_eq!(a.attr().dev_num_paths, 3);
        for path in 0..3 {
            let ep = a.connect_path(&b.address(), path).unwrap();
            post(|| ep.am_bcopy(PLAIN, &[path as u8], 0));
            assert_eq!(b.receive(1), [[path as u8]]);
        }
    });
}

#[test]
fn an_odd_value_works_or_is_refused_by_name() {
    Setup::new().run(|| {
        let names = [
            "INLINE_SIZE",
            "TX_QUEUE_LEN",
            "RX_QUEUE_LEN",
            "SEG_SIZE",
            "TX_MAX_POLL",
            "RX_MAX_POLL",
            "TX_MAX_BUFS",
            "TX_BUFS_GROW",
            "RX_MAX_BUFS",
            "NUM_PATHS",
        ];
        for name in names {
            for value in ["0", "1", "3", "1000", "-1", "inf", "auto", "4000000000", "", "lots"] {
                println!("{name}={value}");
                let short =
                    [("SRD_TX_QUEUE_LEN", "64"), ("SRD_RX_QUEUE_LEN", "64"), (&format!("SRD_{name}"), value)];
                match try_open(&short) {
                    Ok(node) => {
                        let sender = node.sender(&node.address(), 0);
                        sender.send(100);
                        node.catch_up(&sender);
                        take_complaints();
                    }
                    Err(_) => drop(expect_log(&[name])),
                }
            }
        }
    });
}
