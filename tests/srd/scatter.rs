//! Scatter-gather lists, and transfers in many pieces.

use crate::harness::*;
use ucx_client::uct::{Ep, Sgl};

const PIECE: usize = 100;

type Post = fn(&Ep, &Sgl, Option<&Completion>) -> Status;

/// The list operations that this UCX has, with their longest list.
fn operations(node: &Node) -> Vec<(Post, usize)> {
    let (put, get) = node.max_sgl();
    assert!(put > 0 && (get > 0) == (ucx_client::version().unwrap() >= (1, 23, 0)));
    [(Ep::put_sgl as Post, put), (Ep::get_sgl, get)].into_iter().filter(|(_, max)| *max > 0).collect()
}

/// A list of `count` adjacent pieces, backwards, under the key that `key_of` picks.
fn list<'a>(rig: &'a Rig, count: usize, key_of: impl Fn(usize) -> &'a Remote) -> Sgl {
    let mut list = Sgl::default();
    for index in (0..count).rev() {
        let (range, remote) = (index * PIECE..(index + 1) * PIECE, key_of(index));
        list.push(rig.local.iov(range.clone()), remote.address + range.start as u64, &remote.rkey);
    }
    list
}

fn scramble(rig: &Rig, key: u64) {
    rig.local.buffer().write(0, &pattern(100 + key, rig.local.buffer().size()));
}

#[test]
fn elements_share_doorbells_and_one_completion() {
    Setup::new().fabric(|config| config.trap_doorbells = !*VALGRIND).on_both_paths(|| {
        let rig = Rig::new(1 << 20);
        let twin = Window::new(&rig.b, rig.target.buffer());
        let keys = [&rig.remote, &twin.key().unpack(&rig.a)];
        for (operation, max) in operations(&rig.a) {
            for count in [1, 2, max - 1, max] {
                scramble(&rig, count as u64);
                let (list, done) = (list(&rig, count, |index| keys[index % 2]), Completion::default());
                let counted = traffic(|| {
                    assert_eq!(operation(&rig.ep, &list, Some(&done)), Status::IN_PROGRESS);
                    assert_eq!((finish(&done), done.calls()), (Status::OK, 1));
                });
                assert_eq!(counted.wqes, count as u64);
                assert!(
                    counted.doorbells <= count.div_ceil(this_profile().batch_limit(64) - 1) as u64,
                    "{counted:?}"
                );
                rig.expect_equal(0..count * PIECE);
            }
            assert_eq!(operation(&rig.ep, &list(&rig, max + 1, |_| keys[0]), None), Status::INVALID_PARAM);
            expect_log(&[&max.to_string()]);
        }
    });
}

#[test]
fn a_list_longer_than_the_free_slots_is_posted_once() {
    Setup::new().set("UCX_SRD_TX_QUEUE_LEN", "64").on_both_paths(|| {
        let rig = Rig::new(1 << 20);
        for (operation, max) in operations(&rig.a) {
            scramble(&rig, 0);
            let (list, done) = (list(&rig, max, |_| &rig.remote), Completion::default());
            let counted = traffic(|| {
                fill(|| rig.ep.try_short());
                assert_eq!(operation(&rig.ep, &list, Some(&done)), Status::NO_RESOURCE);
                for _ in 0..20 {
                    post(|| rig.ep.try_short());
                    post(|| operation(&rig.ep, &list, Some(&done)));
                }
                assert_eq!(finish(&done), Status::OK);
            });
            assert_eq!(counted.rdma_bytes(), (20 * max * PIECE) as u64);
            rig.expect_equal(0..max * PIECE);
        }
        rig.b.catch_up(&rig.ep);
    });
}

#[test]
fn a_refused_list_can_wait_in_the_pending_queue() {
    Setup::new().set("UCX_SRD_TX_QUEUE_LEN", "64").run(|| {
        let rig = Rig::new(1 << 20);
        for (operation, max) in operations(&rig.a) {
            let list = list(&rig, max, |_| &rig.remote);
            // UCP loops between the two calls without progress, so they must agree at any queue level.
            for level in 0..64 {
                (0..level).for_each(|_| _ = rig.ep.try_short());
                fill(|| operation(&rig.ep, &list, None));
                assert_eq!(
                    rig.ep.pending_add(&Pending::new(|| Status::OK)),
                    Status::OK,
                    "after {level} sends"
                );
                flush(&rig.ep);
            }
        }
    });
}

#[test]
fn one_bad_key_fails_the_list_once() {
    Setup::new().on_both_paths(|| {
        let rig = Rig::new(1 << 20);
        let stale = Window::new(&rig.b, rig.target.buffer()).key().unpack(&rig.a);
        let endpoints = [1, 2].map(|id| rig.a.connected(&rig.b, id));
        for ((operation, max), ep) in operations(&rig.a).into_iter().zip(&endpoints) {
            let list = list(&rig, max, |index| if index == max / 2 { &stale } else { &rig.remote });
            let done = Completion::default();
            post(|| operation(ep, &list, Some(&done)));
            assert!(finish(&done).is_error() && rig.a.failure_of(ep).is_error());
            assert_eq!(done.calls(), 1);
        }
        take_complaints();
        rig.ep.send(10);
        rig.b.catch_up(&rig.ep);
    });
}

#[test]
fn ucp_selects_the_native_list() {
    Setup::hosts(2).run(|| {
        both_sides(Process::on(1), |link| {
            let app = App::new();
            let ep = app.pair(link, ErrorMode::Peer);
            let (source, sink) =
                (app.map(&patterned(this_host() as u64, 4000 * PIECE)), app.map(&Buffer::new(4000 * PIECE)));
            let (address, rkey) = swap_keys(link, &ep, &sink);
            let mut list = ucp::Sgl::default();
            for start in (0..4000).map(|index| index * 7 % 4000 * PIECE) {
                list.push(source.span(start..start + PIECE), address + start as u64, &rkey);
            }

            complete(ep.put_sgl(&mut list));
            complete(ep.flush());
            link.meet();
            expect_bytes(&sink.buffer().to_vec(), &pattern(1 - this_host() as u64, 4000 * PIECE));
            assert_eq!(fabric().host_counters(this_host()).writes, 4000);
            drop(rkey);
            part(link, ep);
        });
    });
}

#[test]
fn twenty_thousand_pieces_take_one_entry_each_and_no_allocation() {
    const SLOT: usize = 128 << 10;
    const SLOTS: usize = 64;
    Setup::new().run(|| {
        let (a, b) = (App::new(), App::new());
        let ep = a.connect_to(&b.address().unwrap(), ErrorMode::Peer);
        let (local, target) = (a.map(&patterned(1, SLOT * SLOTS)), b.map(&patterned(2, SLOT * SLOTS)));
        let (address, rkey) = (target.buffer().address(), ep.unpack(&target.pack().unwrap()).unwrap());
        let mut requests = Vec::with_capacity(20_000);
        // Most pieces are small; the first in each slot fills it.
        let length =
            |index: usize| if index < SLOTS { SLOT } else { 4096 << (index * 5 % 64).saturating_sub(58) };
        let count = scaled(20_000);
        for (round, put) in [true, false, true, false].into_iter().enumerate() {
            local.buffer().write(0, &pattern(10 + round as u64, SLOT * SLOTS));
            let (mut allocated, doorbells) = (0, total_counter("doorbells"));
            let counted = traffic(|| {
                allocated = allocations(|| {
                    for index in 0..count {
                        let start = index * 29 % SLOTS * SLOT;
                        let (span, remote) =
                            (local.span(start..start + length(index)), address + start as u64);
                        requests.push(if put {
                            ep.put(span, remote, &rkey)
                        } else {
                            ep.get(span, remote, &rkey)
                        });
                    }
                    complete(ep.flush());
                });
            });
            assert!(requests.drain(..).all(|request| request.status() == Status::OK));
            expect_bytes(&target.buffer().to_vec(), &local.buffer().to_vec());
            assert_eq!(counted.rdma_bytes(), (0..count).map(length).sum::<usize>() as u64);
            if round >= 2 {
                assert_eq!((counted.reads + counted.writes, allocated), (count as u64, 0));
                assert!(
                    *VALGRIND || total_counter("doorbells") - doorbells < count as u64 / 2,
                    "pieces share no doorbells"
                );
            }
        }
    });
}

#[test]
fn lists_to_a_silent_peer_hold_up_no_other() {
    Setup::new().run(|| {
        let (stuck, c) = (Rig::new(1 << 20), Node::new(0));
        let (other, window) = (stuck.a.connected(&c, 1), Window::new(&c, &Buffer::new(1 << 20)));
        let (max, remote) = (stuck.a.max_sgl().0, window.key().unpack(&stuck.a));
        let hold = disturb(Fault::hold().to_nic(NicId::new(0, 1)));
        fill(|| stuck.ep.put_sgl(&list(&stuck, max, |_| &stuck.remote), None));
        for _ in 0..10 {
            let done = Completion::default();
            post(|| other.put_sgl(&list(&stuck, max, |_| &remote), Some(&done)));
            assert_eq!(finish(&done), Status::OK);
        }
        expect_bytes(&window.buffer().read(0..max * PIECE), &stuck.local.buffer().read(0..max * PIECE));
        drop(hold);
        flush(&stuck.ep);
        stuck.expect_equal(0..max * PIECE);
    });
}
