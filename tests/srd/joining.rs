//! Operations of a burst share entries, and lose nothing of their meaning by that.

use std::ops::Range;

use crate::harness::*;

/// Operations in a burst, and the bytes of each.
const COUNT: usize = 128;
const LEN: usize = 16;
const ALL: Range<usize> = 0..COUNT * LEN;

#[derive(Clone, Copy, Debug)]
enum Kind {
    Message(Am),
    Transfer(Rma),
}

const JOINABLE: [Kind; 7] = [
    Kind::Message(Am::Short),
    Kind::Message(Am::ShortIov),
    Kind::Message(Am::Bcopy),
    Kind::Transfer(Rma::PutShort),
    Kind::Transfer(Rma::PutBcopy),
    Kind::Transfer(Rma::PutZcopy),
    Kind::Transfer(Rma::GetZcopy),
];
const ZERO_COPY: [Rma; 2] = [Rma::PutZcopy, Rma::GetZcopy];

fn piece(index: usize) -> Range<usize> {
    index * LEN..(index + 1) * LEN
}

#[track_caller]
fn accept(status: Status) {
    assert!(!status.is_error(), "the operation was refused: {status}");
}

/// Starts the operation with this index, and makes no other call.
fn start(rig: &Rig, kind: Kind, index: usize, done: Option<&Completion>) {
    accept(match kind {
        Kind::Message(kind) => rig.ep.try_send(kind, LEN, done),
        Kind::Transfer(kind) => rig.try_post(kind, piece(index), done),
    });
}

fn burst(rig: &Rig, kind: Kind) {
    (0..COUNT).for_each(|index| start(rig, kind, index, None));
}

/// A burst of transfers, each with a completion of its own.
fn tracked_burst(rig: &Rig, kind: Rma) -> Vec<Completion> {
    let done = Vec::from_iter((0..COUNT).map(|_| Completion::default()));
    done.iter().enumerate().for_each(|(index, done)| start(rig, Kind::Transfer(kind), index, Some(done)));
    done
}

/// Makes the two buffers differ again.
fn renew(rig: &Rig) {
    rig.local.buffer().write(0, &pattern(1, rig.local.buffer().size()));
    rig.target.buffer().write(0, &pattern(2, rig.target.buffer().size()));
}

/// Replaces an endpoint that has been cancelled or has failed.
fn reconnect(rig: &mut Rig) {
    rig.ep = rig.a.sender(&rig.b.address(), 0);
    rig.post(Rma::GetBcopy, 0..1, None);
    flush(&rig.ep);
    renew(rig);
}

fn expect_arrived(rig: &Rig, kind: Kind) {
    match kind {
        Kind::Message(_) => rig.b.catch_up(&rig.ep),
        Kind::Transfer(_) => rig.expect_equal(ALL),
    }
}

/// The entries that the sender has rung so far.
fn entries() -> usize {
    step_device();
    fabric().nic_counters(NicId::new(0, 0)).wqes as usize
}

/// Repeats an attempt until it has met the case that it is for. A burst that the kernel interrupts is
/// no burst, and under valgrind nothing is fast enough to be one.
#[track_caller]
fn until_met(what: &str, mut attempt: impl FnMut() -> bool) {
    until(what, || attempt() || *VALGRIND);
}

/// Repeats an attempt, with its checks, until the burst in it has shared entries.
#[track_caller]
fn until_joined(what: impl std::fmt::Debug, mut attempt: impl FnMut()) {
    until_met(&format!("a burst of {what:?} shares entries"), || {
        settle();
        let before = entries();
        attempt();
        entries() - before <= COUNT / 4
    });
}

#[test]
fn a_lone_operation_and_spaced_ones_leave_before_their_calls_return() {
    Setup::new().wide().on_both_paths(|| {
        let rig = Rig::new(ALL.end);
        for kind in JOINABLE {
            // The second time comes straight after a burst, when the plugin expects another.
            for _ in 0..2 {
                let before = entries();
                for index in 0..40 {
                    start(&rig, kind, index, None);
                    assert_eq!(entries() - before, index + 1, "{kind:?}");
                    let sent = Instant::now();
                    while sent.elapsed() < Duration::from_micros(3) {}
                }
                burst(&rig, kind);
                flush(&rig.ep);
            }
            expect_arrived(&rig, kind);
        }
    });
}

#[test]
fn a_burst_shares_entries_and_its_flush_waits_for_all_of_it() {
    Setup::new().wide().on_both_paths(|| {
        let rig = Rig::new(ALL.end);
        for kind in JOINABLE {
            until_joined(kind, || {
                renew(&rig);
                let (hold, flushed) = (disturb(Fault::hold()), Completion::default());
                burst(&rig, kind);
                assert_eq!(rig.ep.flush(0, Some(&flushed)), Status::IN_PROGRESS);
                settle();
                assert!(flushed.calls() == 0 && rig.a.flush() != Status::OK);
                drop(hold);
                assert_eq!(finish(&flushed), Status::OK);
                expect_arrived(&rig, kind);
            });
        }
    });
}

#[test]
fn the_setting_gives_each_operation_an_entry() {
    Setup::new().wide().set("UCX_SRD_JOIN", "n").run(|| {
        let rig = Rig::new(ALL.end);
        for kind in JOINABLE.repeat(5) {
            renew(&rig);
            let before = entries();
            burst(&rig, kind);
            assert_eq!(entries() - before, COUNT, "{kind:?}");
            flush(&rig.ep);
            expect_arrived(&rig, kind);
        }
    });
}

#[test]
fn the_end_of_a_burst_arrives_with_no_further_call() {
    Setup::new().wide().on_both_paths(|| {
        let rig = Rig::new(ALL.end);
        for kind in JOINABLE {
            until_met("an entry is left open", || {
                renew(&rig);
                rig.a.driver.pause();
                burst(&rig, kind);
                let rung = entries();
                match kind {
                    Kind::Message(_) => rig.b.catch_up(&rig.ep),
                    Kind::Transfer(_) => until("the data lands", || {
                        rig.local.buffer().to_vec() == rig.target.buffer().to_vec()
                    }),
                }
                let was_open = entries() > rung;
                rig.a.driver.resume();
                flush(&rig.ep);
                was_open
            });
        }
    });
}

#[test]
fn a_call_that_may_be_the_last_posts_the_open_entry() {
    Setup::new().run(|| {
        let rig = Rig::new(LEN);
        // Progress, both flushes, both fences, arming, and the end of the endpoint.
        for call in 0..7 {
            let mut sender = None;
            until_joined(call, || {
                let (ep, before) = (sender.insert(rig.a.connect(&rig.b.address()).unwrap()), entries());
                (0..COUNT).for_each(|index| accept(ep.am_short(PLAIN, index as u64, &[])));
                match call {
                    0 => _ = rig.a.progress(),
                    1 => _ = ep.flush(0, None),
                    2 => _ = rig.a.flush(),
                    3 => _ = ep.fence(),
                    4 => _ = rig.a.fence(),
                    5 => {
                        while rig.a.arm(sys::UCT_EVENT_RECV) == Status::BUSY {
                            rig.a.progress();
                        }
                    }
                    _ => sender = None,
                }
                let rung = entries() - before;
                let expected = (0..COUNT as u64).map(|index| index.to_ne_bytes().to_vec());
                assert_eq!(rig.b.receive(COUNT), Vec::from_iter(expected));
                assert_eq!(entries() - before, rung, "an entry was left open by call {call}");
            });
        }
    });
}

#[test]
fn messages_of_every_kind_keep_their_order_to_peers_that_are_taken_in_turn() {
    Setup::new().on_both_paths(|| {
        let (a, peers) = (Node::new(0), [1; 8].map(|nic| Node::with(nic, &[("SRD_RX_QUEUE_LEN", "256")])));
        let senders = peers.each_ref().map(|peer| [0, 1].map(|id| a.connected(peer, id)));
        let mut rng = rng();
        until_met("the peers' messages share entries", || {
            let before = entries();
            for _ in 0..COUNT / 2 {
                for [main, other] in &senders {
                    // Now and then something comes between that cannot join.
                    accept(match rng.u8(..40) {
                        0 => main.try_send(Am::Zcopy, 100, None),
                        1 => main.try_send(Am::Bcopy, main.limit(Am::Bcopy), None),
                        2 => other.try_short(),
                        kind => main.try_send(Am::ALL[usize::from(kind % 3)], rng.usize(8..64), None),
                    });
                }
            }
            for (peer, senders) in peers.iter().zip(&senders) {
                senders.iter().for_each(|sender| peer.catch_up(sender));
            }
            settle();
            entries() - before < peers.len() * COUNT / 4
        });
    });
}

#[test]
fn each_joined_transfer_completes_once_and_only_when_its_bytes_have_moved() {
    Setup::new().on_both_paths(|| {
        let rig = Rig::new(ALL.end);
        for kind in ZERO_COPY {
            until_joined(kind, || {
                renew(&rig);
                let done = tracked_burst(&rig, kind);
                until("all complete", || {
                    let ended = (0..COUNT).filter(|&index| done[index].calls() > 0);
                    ended.inspect(|&index| rig.expect_equal(piece(index))).count() == COUNT
                });
                settle();
                assert!(done.iter().all(|done| (done.calls(), done.status()) == (1, Status::OK)));
            });
        }
    });
}

#[test]
fn a_transfer_that_does_not_continue_the_burst_goes_where_it_was_told() {
    Setup::new().run(|| {
        let rig = Rig::new(2 * ALL.end);
        let (last, elsewhere) = (piece(COUNT), piece(COUNT + 7));
        // The same addresses under keys that cover nothing before them.
        let own_key = |node, window: &Window| Window::new(node, &window.buffer().part(last.clone()));
        let (local, target) = (own_key(&rig.a, &rig.local), own_key(&rig.b, &rig.target));
        let (rkey, other_rkey) = (&rig.remote.rkey, target.key().unpack(&rig.a).rkey);
        // Keys for the burst that end where it does.
        let first = |node, window: &Window| Window::new(node, &window.buffer().part(ALL));
        let (first_local, first_target) = (first(&rig.a, &rig.local), first(&rig.b, &rig.target));
        let first_remote = first_target.key().unpack(&rig.a);

        for case in ["source", "target", "direction", "local key", "remote key"] {
            until_joined(case, || {
                renew(&rig);
                let (mut ours, mut theirs) = (rig.local.buffer().to_vec(), rig.target.buffer().to_vec());
                let from = if case == "source" { elsewhere.clone() } else { last.clone() };
                let to = if case == "target" { elsewhere.clone() } else { last.clone() };
                let region = if case == "local key" { &first_local } else { &rig.local };
                let remote = if case == "remote key" { &first_remote } else { &rig.remote };
                let iov = [if case == "local key" { local.iov(0..LEN) } else { rig.local.iov(from.clone()) }];
                let (address, rkey) = (
                    rig.remote.address + to.start as u64,
                    if case == "remote key" { &other_rkey } else { rkey },
                );

                (0..COUNT)
                    .for_each(|at| accept(Rma::PutZcopy.try_post(&rig.ep, region, remote, piece(at), None)));
                theirs[ALL].copy_from_slice(&ours[ALL]);
                if case == "direction" {
                    accept(rig.ep.get_zcopy(&iov, address, rkey, None));
                    ours[from].copy_from_slice(&theirs[to]);
                } else {
                    accept(rig.ep.put_zcopy(&iov, address, rkey, None));
                    theirs[to].copy_from_slice(&ours[from]);
                }
                flush(&rig.ep);
                expect_bytes(&rig.local.buffer().to_vec(), &ours);
                expect_bytes(&rig.target.buffer().to_vec(), &theirs);
            });
        }
    });
}

#[test]
fn nothing_joins_a_burst_across_a_fence() {
    Setup::new().wide().on_both_paths(|| {
        let rig = Rig::new(ALL.end + LEN);
        for fence in [|rig: &Rig| rig.ep.fence(), |rig: &Rig| rig.a.fence()] {
            for put in [Rma::PutShort, Rma::PutBcopy, Rma::PutZcopy] {
                until_joined(put, || {
                    renew(&rig);
                    let hold = disturb(Fault::hold().only(Operation::Write).times(1));
                    burst(&rig, Kind::Transfer(put));
                    assert_eq!(fence(&rig), Status::OK);
                    for _ in 0..2 {
                        assert_eq!(rig.try_post(put, piece(COUNT), None), Status::NO_RESOURCE);
                        assert_eq!(rig.ep.try_short(), Status::NO_RESOURCE);
                        settle();
                    }
                    drop(hold);
                    rig.post(put, piece(COUNT), None);
                    rig.expect_equal(ALL);
                    flush(&rig.ep);
                    rig.expect_equal(piece(COUNT));
                });
            }
        }
    });
}

#[test]
fn a_cancel_ends_each_joined_transfer_once_and_after_the_device() {
    Setup::new().on_both_paths(|| {
        let mut rig = Rig::new(ALL.end);
        for kind in ZERO_COPY {
            until_joined(kind, || {
                reconnect(&mut rig);
                let (hold, cancelled) = (disturb(Fault::hold()), Completion::default());
                let done = tracked_burst(&rig, kind);
                assert_eq!(rig.ep.flush(sys::UCT_FLUSH_FLAG_CANCEL, Some(&cancelled)), Status::IN_PROGRESS);
                settle();
                assert_eq!(
                    (cancelled.calls(), done[0].calls()),
                    (0, 0),
                    "the device still holds the buffers"
                );
                drop(hold);
                finish(&cancelled);
                for (index, done) in done.iter().enumerate() {
                    assert_eq!(done.calls(), 1);
                    match done.status() {
                        Status::OK => rig.expect_equal(piece(index)),
                        status => assert_eq!(status, Status::CANCELED),
                    }
                }
                renew(&rig);
                settle();
                expect_bytes(&rig.local.buffer().to_vec(), &pattern(1, ALL.end));
                expect_bytes(&rig.target.buffer().to_vec(), &pattern(2, ALL.end));
            });
        }
    });
}

#[test]
fn a_burst_that_runs_past_its_region_fails_its_endpoint_and_reports_no_false_success() {
    Setup::new().on_both_paths(|| {
        let mut rig = Rig::new(ALL.end);
        let survivor = rig.a.connected(&rig.b, 1);
        let short = Window::new(&rig.b, &rig.target.buffer().part(0..ALL.end - 1));
        rig.remote = short.key().unpack(&rig.a);
        for kind in ZERO_COPY {
            until_joined(kind, || {
                reconnect(&mut rig);
                let (failures, done) = (rig.a.errors().len(), tracked_burst(&rig, kind));
                assert!(finish(&done[COUNT - 1]).is_error());
                for (index, done) in done.iter().enumerate() {
                    if finish(done) == Status::OK {
                        rig.expect_equal(piece(index));
                    }
                }
                settle();
                assert!(done.iter().all(|done| done.calls() == 1));
                assert_eq!(
                    Vec::from_iter(rig.a.errors()[failures..].iter().map(|error| error.0)),
                    [rig.ep.id()]
                );
                let last = ALL.end - 1..ALL.end;
                expect_bytes(&rig.target.buffer().read(last.clone()), &pattern(2, ALL.end)[last]);
            });
        }
        expect_log(&["efa_0", "remote", "key"]);
        survivor.send(10);
        rig.b.catch_up(&survivor);
    });
}

#[test]
fn a_lost_burst_of_messages_fails_its_flush_and_its_endpoint_once() {
    Setup::new().on_both_paths(|| {
        let a = Node::new(0);
        until_joined("messages", || {
            let b = Node::small(1);
            let (sender, flushed, failures) = (a.connected(&b, 0), Completion::default(), a.errors().len());
            let _loss = disturb(Fault::fail(device_status::UNRESPONSIVE).from_nic(NicId::new(0, 0)));
            (0..COUNT).for_each(|_| accept(sender.try_short()));
            assert_eq!(sender.flush(0, Some(&flushed)), Status::IN_PROGRESS);
            expect_lost_peer(finish(&flushed));
            settle();
            assert_eq!(Vec::from_iter(a.errors()[failures..].iter().map(|error| error.0)), [sender.id()]);
            assert_eq!((flushed.calls(), b.received(0)), (1, 1));
        });
        take_complaints();
    });
}
