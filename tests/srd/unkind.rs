//! A NIC that stops queue pairs, minds deregistration, and reports peers in any way that it may.

use efa_fabric::{Choices, DeadPeer, Deregistration};

use crate::harness::*;

/// Checks that two nodes can still send to each other.
fn expect_traffic_both_ways(a: &Node, b: &Node) {
    for (from, to) in [(a, b), (b, a)] {
        let sender = from.connected(to, 9);
        sender.send(100);
        to.catch_up(&sender);
    }
}

fn on_each_deregistration(body: fn()) {
    for &deregistration in Deregistration::WAYS {
        Setup::new().choose(Choices { deregistration, ..usual_choices() }).on_both_paths(body);
    }
}

#[test]
fn memory_that_is_released_after_its_endpoint_is_no_longer_in_flight() {
    on_each_deregistration(|| {
        let Rig { ep, remote, local, a, b, target: _target } = Rig::new(64 << 10);
        for index in 0..16 {
            let operation = [Rma::PutZcopy, Rma::GetZcopy][index % 2];
            post(|| operation.try_post(&ep, &local, &remote, index << 12..(index + 1) << 12, None));
        }
        drop((ep, local));
        settle();
        let counters = fabric().counters();
        assert_eq!((counters.stops, counters.errors - counters.refused), (0, 0));
        expect_traffic_both_ways(&a, &b);
    });
}

#[test]
fn memory_that_is_released_in_flight_costs_no_other_endpoint_anything() {
    on_each_deregistration(|| {
        let Rig { ep, remote, local, a, b, target: _target } = Rig::new(4096);
        let (sibling, done) = (a.connected(&b, 1), Completion::default());
        let hold = disturb(Fault::hold());
        post(|| Rma::PutZcopy.try_post(&ep, &local, &remote, 0..4096, Some(&done)));
        sibling.send(20);
        settle();
        drop((local, hold));
        let failed = finish(&done).is_error();
        b.catch_up(&sibling);
        settle();
        assert_eq!(
            a.errors().iter().map(|error| error.0).collect::<Vec<_>>(),
            Vec::from_iter(failed.then(|| ep.id()))
        );
        expect_traffic_both_ways(&a, &b);
        take_complaints();
    });
}

#[test]
fn a_stopped_sender_or_receiver_recovers_and_loses_no_message() {
    Setup::new().on_every_path(|| {
        let (a, b) = (Node::new(0), Node::new(1));
        let (receiving, sender) = (b.queue_pair(), a.connected(&b, 0));
        fabric().stop(receiving);
        until("the receiver recovers", || fabric().queue_pairs().iter().all(|qp| !qp.stopped));
        settle();
        let stop = disturb(Fault::stop().from_nic(NicId::new(0, 0)).after(20).times(1));
        sender.send(500);
        b.catch_up(&sender);
        assert_eq!((stop.hits(), fabric().counters().stops), (1, 2));
        assert_eq!(expect_log(&["which has been restarted"]).len(), 2);
        assert!(a.errors().is_empty() && b.errors().is_empty());
    });
}

#[test]
fn a_queue_pair_that_stays_stopped_fails_every_endpoint_aloud() {
    Setup::new().choose(Choices { refuses_reset: true, ..usual_choices() }).on_both_paths(|| {
        let (b, a) = (Node::new(1), Node::new(0));
        let (own, endpoints) = (a.queue_pair(), [0, 1].map(|id| a.connected(&b, id)));
        fabric().stop(own);
        endpoints.iter().for_each(|ep| assert!(a.failure_of(ep).is_error()));
        assert_eq!(expect_log(&["efa_0", "for good"])[0].level, Level::Error);
    });
}

#[test]
fn no_status_of_a_peer_that_has_answered_blames_the_security_group() {
    for &dead_peer in DeadPeer::WAYS {
        let choices = Choices { dead_peer, dead_peer_delay: Duration::from_millis(20), ..usual_choices() };
        Setup::new().choose(choices).on_both_paths(|| {
            let (a, b) = (Node::new(0), Node::new(1));
            let sender = a.connected(&b, 0);
            drop(b);
            assert_eq!(sender.try_short(), Status::OK);
            expect_lost_peer(a.failure_of(&sender));
            let line = &expect_log(&["efa_0", "EFA status"])[0];
            assert!(line.level == Level::Diag && !line.text.contains("security group"), "{line:?}");
        });
    }
}

#[test]
fn one_timeout_on_a_live_peer_leaves_its_address_handle_in_place() {
    Setup::new().on_both_paths(|| {
        let timeout = disturb(Fault::fail(device_status::UNRESPONSIVE).from_nic(NicId::new(0, 1)).times(1));
        let rig = Rig::cold(64);
        rig.post(Rma::PutZcopy, 0..64, None);
        flush(&rig.ep);
        rig.expect_equal(0..64);
        assert_eq!((timeout.hits(), fabric().nic_counters(NicId::new(0, 1)).handle_commands), (1, 1));
    });
}
