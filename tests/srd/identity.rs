//! A queue pair number that passes to a new owner.

use efa_fabric::{Choices, WrongQkey};

use crate::harness::*;

/// The setup on a NIC of each way with a wrong qkey.
fn each_way(setup: Setup) -> impl Iterator<Item = Setup> {
    WrongQkey::WAYS
        .iter()
        .map(move |&wrong_qkey| setup.clone().choose(Choices { wrong_qkey, ..usual_choices() }))
}

/// Closes an interface, and opens one that inherits its number.
fn successor(old: Node, nic: usize) -> Node {
    let number = old.queue_pair().number;
    drop(old);
    let new = Node::new(nic);
    assert_eq!(new.queue_pair().number, number);
    new
}

#[test]
fn nothing_for_the_old_owner_reaches_the_new_one() {
    for setup in each_way(Setup::new()) {
        setup.on_both_paths(|| {
            let (a, b) = (Node::new(0), Node::new(1));
            let (stale_address, old) = (b.address(), a.connected(&b, 0));
            let hold = disturb(Fault::hold().from_nic(NicId::new(0, 0)));
            old.send(10);
            let b = successor(b, 1);
            assert_ne!(b.address(), stale_address);
            let (late, new) = (a.sender(&stale_address, 2), a.sender(&b.address(), 1));
            new.send(10);
            late.try_short();
            drop(hold);
            expect_lost_peer(a.failure_of(&old));
            expect_lost_peer(a.failure_of(&late));
            new.send(100);
            b.catch_up(&new);
            assert_eq!((b.received(0), b.received(2), a.errors().len()), (0, 0, 2));
        });
    }
}

#[test]
fn rdma_for_the_old_owner_never_lands_in_the_new_ones_memory() {
    for setup in each_way(Setup::new()) {
        setup.on_both_paths(|| {
            let Rig { ep, remote, local, target, a, b } = Rig::new(4096);
            let (hold, done, memory) =
                (disturb(Fault::hold().only_rdma()), Completion::default(), target.buffer().clone());
            post(|| Rma::PutZcopy.try_post(&ep, &local, &remote, 0..4096, Some(&done)));
            drop(target);
            let b = successor(b, 1);
            let (_window, _new) = (Window::new(&b, &memory), a.connected(&b, 1));
            drop(hold);
            assert!(finish(&done).is_error() && a.failure_of(&ep).is_error());
            expect_bytes(&memory.to_vec(), &pattern(2, 4096));
            assert_eq!(a.errors().len(), 1);
        });
    }
}

#[test]
fn a_check_fails_when_the_number_has_a_new_owner() {
    for setup in each_way(Setup::new()) {
        setup.run(|| {
            let (a, b) = (Node::new(0), Node::new(1));
            let ep = a.connected(&b, 0);
            let _b = successor(b, 1);
            post(|| ep.check(None));
            expect_lost_peer(a.failure_of(&ep));
        });
    }
}

#[test]
fn late_packets_of_the_old_owner_do_not_pass_for_the_new_ones() {
    for setup in each_way(Setup::new()) {
        setup.on_both_paths(|| {
            let (b, a) = (Node::new(1), Node::new(0));
            let (to, from_qp) = (fabric().queue_pairs()[0], a.queue_pair().number);
            fabric().capture(true);
            let old = a.connected(&b, 0);
            old.send(40);
            b.catch_up(&old);
            let recorded = captured_sends(NicId::new(0, 0));
            drop(old);
            let a = successor(a, 0);
            let new = a.connected(&b, 1);
            for (immediate, payload) in recorded.iter().chain(&recorded) {
                inject(NicId::new(0, 0), from_qp, to, *immediate, payload);
                new.send(1);
                turn();
            }
            b.catch_up(&new);
            assert!(
                b.received(0) == 41 && b.counter("dropped") >= recorded.len() as u64 && a.errors().is_empty()
            );
        });
    }
}

#[test]
fn a_restarted_process_is_a_new_peer_in_both_directions() {
    for setup in each_way(Setup::hosts(2)) {
        setup.run(|| {
            let server = Node::new(0);
            let mut replies = Vec::new();
            for id in 0..6 {
                let client = Process::on(1).spawn_with(id, |id| {
                    let (link, node) = (Link::parent(), Node::new(0));
                    let sender = node.sender(&link.swap_addresses(node.address()), id);
                    sender.send(100);
                    until("the replies arrive", || node.received(id) == 100);
                    link.meet();
                    link.linger();
                });
                let reply = server.sender(&client.swap_addresses(server.address()), id);
                reply.send(100);
                until("the messages arrive", || server.received(id) == 100);
                client.meet();
                replies.push(reply);
                // The endpoint to the previous owner fails, and this one does not.
                if let [.., stale, _] = &replies[..] {
                    stale.try_short();
                    expect_lost_peer(server.failure_of(stale));
                }
                assert_eq!(server.errors().len(), usize::from(id));
                client.kill();
            }
        });
    }
}

#[test]
fn packets_count_while_the_device_does_not_recognise_their_sender() {
    Setup::new().choose(Choices { unknown_sender_one_in: 3, ..Choices::KIND }).on_both_paths(|| {
        let (a, b) = (Node::new(0), Node::new(1));
        let sender = a.connected(&b, 0);
        sender.send(500);
        b.catch_up(&sender);
        assert_eq!(b.counter("dropped"), 0);
    });
}
