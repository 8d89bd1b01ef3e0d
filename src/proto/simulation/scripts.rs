//! Directed cases, each a short script for two or three cores.

use std::rc::Rc;
use std::time::Duration;

use srd_counters::Cargo;

use super::fabric::{Fabric, Packet};
use super::model::Operation::{self, *};
use super::nic::Health;
use super::node::Node;
use super::scenario::{Scenario, WrongQkey};
use crate::proto::address::Gid;
use crate::proto::wire::{Header, Introduction, Kind};
use crate::proto::{Core, Host, Pool};

const SECOND: Duration = Duration::from_secs(1);

/// The first node, with an accepted endpoint to each of the others. Callbacks start nothing.
struct Script {
    fabric: Rc<Fabric>,
    node: Rc<Node>,
    endpoints: Vec<usize>,
}

impl Script {
    fn new(scenario: Scenario) -> Self {
        let fabric = Fabric::new(0, Scenario { churn: false, ..scenario });
        let (node, nodes) = (fabric.node(0), fabric.nodes());
        nodes.iter().for_each(|node| node.calm_down());
        let endpoints = nodes[1..].iter().map(|peer| node.connect(peer).unwrap()).collect();
        fabric.run(SECOND);
        Self { fabric, node, endpoints }
    }

    fn pair() -> Self {
        Self::new(Scenario::calm(256, 64))
    }

    fn start(&self, peer: usize, operation: Operation, count: usize) {
        (0..count).for_each(|_| self.node.submit(self.endpoints[peer], operation));
    }

    /// Sends messages, `pause` apart.
    fn send(&self, peer: usize, count: usize, pause: Duration) {
        for _ in 0..count {
            let index = self.fabric.model().next_message(self.endpoints[peer]);
            self.start(peer, Short(index), 1);
            self.fabric.clock.set(self.fabric.clock.get() + pause);
        }
    }

    fn joined(&self, cargo: Cargo) -> u64 {
        self.node.core(|core| core.counters().traffic(cargo).joined.get())
    }

    fn has_open_entry(&self) -> bool {
        self.node.core(|core| core.sender.has_open_entries())
    }

    /// Sends until a message waits for company.
    fn begin_burst(&self) {
        assert!((0..50).any(|_| (self.send(0, 1, Duration::ZERO), self.has_open_entry()).1));
    }

    fn has_failed(&self, peer: usize) -> bool {
        self.fabric.model().endpoints[self.endpoints[peer]].failed
    }

    /// Runs everybody to the end, and checks that all has arrived.
    fn finish(&self) {
        self.fabric.run(SECOND);
        self.fabric.assert_all_arrived();
        assert!(self.node.is_flushed());
    }
}

#[test]
fn messages_that_the_device_keeps_up_with_never_wait() {
    let script = Script::pair();
    for _ in 0..50 {
        script.send(0, 1, Duration::from_micros(2));
        assert!(!script.has_open_entry() && script.node.alarm().is_none());
    }
    script.finish();
}

#[test]
fn the_end_of_a_burst_leaves_with_the_alarm() {
    let script = Script::pair();
    script.begin_burst();
    let alarm = script.node.alarm().unwrap();
    assert!(alarm <= script.fabric.clock.get() + Duration::from_micros(140));
    while script.fabric.clock.get() < alarm {
        script.fabric.tick();
    }
    assert!(!script.has_open_entry());
    script.finish();
}

#[test]
fn progress_stops_the_alarm_after_a_lone_burst_and_keeps_it_between_frequent_ones() {
    let script = Script::pair();
    for round in 0..20 {
        script.begin_burst();
        script.fabric.run(Duration::from_micros(25));
        assert_eq!(script.node.alarm().is_some(), round > 0, "after burst {round}");
        assert!(script.node.alarm().is_none_or(|alarm| alarm > script.fabric.clock.get()));
    }
    script.finish();
    assert_eq!(script.node.alarm(), None);
}

#[test]
fn between_regular_bursts_the_alarm_is_renewed_only_early_in_the_pause() {
    let (script, mut renewals) = (Script::pair(), 0);
    for round in 0..40 {
        script.begin_burst();
        let before = script.node.alarm();
        script.fabric.run(Duration::from_micros(5));
        let early = script.node.alarm();
        script.fabric.run(Duration::from_micros(25));
        assert!(round < 2 || script.node.alarm() == early, "late in pause {round}");
        renewals += usize::from(early != before);
    }
    assert!((8..=12).contains(&renewals), "{renewals} renewals");
    script.finish();
}

#[test]
fn whatever_must_follow_an_open_entry_seals_it() {
    for operation in [Flush, Cancel, Check, Add, GetPacked, PutZeroCopy, Scatter] {
        let script = Script::pair();
        script.begin_burst();
        script.start(0, operation, 1);
        assert!(!script.has_open_entry(), "after {operation:?}");
        script.finish();
    }
}

#[test]
fn each_kind_of_burst_joins_unless_that_is_off() {
    for (operation, cargo) in
        [(Put, Cargo::Put), (PutPacked, Cargo::Put), (PutZeroCopy, Cargo::Put), (GetZeroCopy, Cargo::Get)]
    {
        for join in [true, false] {
            let script = Script::new(Scenario { join, ..Scenario::calm(256, 64) });
            script.start(0, operation, 55);
            script.start(0, Flush, 1);
            script.finish();
            assert_eq!(script.joined(cargo) > 0, join, "{operation:?}");
        }
    }
}

#[test]
fn with_no_calls_packets_are_resent_and_atomics_carried_out() {
    let script = Script::new(Scenario::calm(256, 2));
    script.send(0, 30, Duration::from_micros(2));
    script.start(0, Add, 10);
    script.fabric.run_unattended(SECOND);
    assert!(script.node.core(|core| core.counters().retries.get() > 0 && !core.is_sending()));
    assert_eq!(script.fabric.node(1).word(script.endpoints[0]), 10);
    assert_eq!(script.fabric.model().totals.get("messages delivered"), 0);
    script.finish();
}

#[test]
fn split_messages_cannot_overrun_a_receiver_that_makes_no_call() {
    let script = Script::new(Scenario { receive_limit: Some(8), ..Scenario::calm(256, 8) });
    for _ in 0..40 {
        let index = script.fabric.model().next_message(script.endpoints[0]);
        script.start(0, Split(index), 1);
        for _ in 0..20 {
            script.fabric.tick();
            script.node.progress_if_woken();
        }
    }
    assert!(script.node.core(|core| core.is_sending()));
    assert!(script.fabric.node(1).core(|core| core.counters().received.get()) < 60);
    script.finish();
}

#[test]
fn a_failure_is_harmless_only_to_an_endpoint_with_nothing_under_way() {
    let script = Script::pair();
    script.node.connect(&script.fabric.node(1));
    script.fabric.remove(1);
    script.send(0, 1, Duration::ZERO);
    script.fabric.run_unattended(SECOND);
    let failures = std::iter::from_fn(|| script.node.core(|core| core.sender.pop_failure(&mut core.shared)));
    assert!(failures.map(|failure| failure.was_idle).eq([false, true]));
}

#[test]
fn a_denied_atomic_fails_only_its_endpoint() {
    let mut script = Script::pair();
    script.endpoints.push(script.node.connect(&script.fabric.node(1)).unwrap());
    script.start(1, FetchAdd, 3);
    script.start(0, AddBadKey, 1);
    script.start(1, FetchAdd, 3);
    script.finish();
    assert_eq!([0, 1].map(|peer| script.has_failed(peer)), [true, false]);
    assert_eq!(script.fabric.model().totals.get("atomics fetched"), 6);
}

#[test]
fn a_peer_with_nothing_in_flight_can_send_past_a_hundred_silent_ones() {
    let script = Script::new(Scenario { nodes: 102, ..Scenario::calm(256, 8) });
    (1..=100).for_each(|peer| script.start(peer, GetPacked, 50));
    script.send(0, 1, Duration::ZERO);
    while script.node.progress_if_woken() {}
    assert!(script.fabric.model().endpoints[script.endpoints[0]].pending.is_empty());
    script.finish();
    script.fabric.run(5 * SECOND);
    assert!(script.node.core(|core| core.nic().pinned(Pool::Send)) <= 128);
}

#[test]
fn a_restarted_queue_pair_resends_its_packets_and_fails_its_rdma() {
    let script = Script::new(Scenario { nodes: 3, ..Scenario::calm(256, 64) });
    script.send(0, 20, Duration::ZERO);
    script.start(1, PutZeroCopy, 1);
    script.fabric.stop(0, Health::Stopped);
    script.finish();
    assert_eq!([0, 1].map(|peer| script.has_failed(peer)), [false, true]);
    assert_eq!(script.fabric.model().totals.get("messages delivered"), 20);
}

#[test]
fn a_broken_queue_pair_fails_every_endpoint_that_is_used() {
    let script = Script::new(Scenario { nodes: 3, ..Scenario::calm(256, 64) });
    script.send(0, 1, Duration::ZERO);
    script.fabric.stop(0, Health::Broken);
    script.fabric.run(SECOND);
    script.send(1, 1, Duration::ZERO);
    script.fabric.run(SECOND);
    assert!(script.has_failed(0) && script.has_failed(1));
}

#[test]
fn the_loss_of_a_peer_counts_only_once_its_endpoint_is_used() {
    let fabric = Fabric::new(0, Scenario { churn: false, ..Scenario::calm(8, 8) });
    let (node, peer) = (fabric.node(0), fabric.node(1));
    fabric.remove(1);
    let script = Script { endpoints: vec![node.connect(&peer).unwrap()], fabric, node };
    script.start(0, Flush, 1);
    script.finish();
    assert!(!script.has_failed(0));
    script.send(0, 1, Duration::ZERO);
    script.fabric.run(SECOND);
    assert!(script.has_failed(0));
}

#[test]
fn a_guarded_endpoint_learns_of_a_death_although_another_has_ended_its_guard() {
    let script = Script::pair();
    let other = script.node.connect(&script.fabric.node(1)).unwrap();
    script.send(0, 1, Duration::ZERO);
    for id in [script.endpoints[0], other].map(|name| script.node.id(name)) {
        script.node.core(|core| core.guard(id));
    }
    script.node.destroy(other);
    script.finish();
    script.fabric.remove(1);
    script.fabric.run(3 * SECOND);
    assert!(script.has_failed(0));
}

#[test]
fn a_lasting_shortage_of_address_handles_brings_ever_fewer_probes() {
    let script = Script::new(Scenario { nodes: 4, hosts: 4, handles: 3, ..Scenario::calm(64, 64) });
    let probes = || script.node.core(|core| core.counters().traffic(Cargo::Control).inline_entries.get());
    script.fabric.nodes()[1..].iter().for_each(|peer| _ = peer.connect(&script.node));
    script.fabric.run(SECOND);
    let before = probes();
    for _ in 0..1000 {
        script.node.core(Core::probe_all);
        script.fabric.run(SECOND / 100);
    }
    assert!((3..=3 * 12).contains(&(probes() - before)), "{} probes", probes() - before);
}

#[test]
fn a_straggler_of_an_earlier_owner_ends_no_stream_that_lacks_an_address_handle() {
    let fabric = Fabric::new(0, Scenario { handles: 0, ..Scenario::calm(8, 8) });
    let (node, gid, first, (current, earlier)) = (fabric.node(0), Gid([2; 16]), Header::default(), (7, 8));
    for (qkey, header) in [(current, first), (earlier, first), (current, first.next())] {
        let bytes =
            Introduction { gid, qkey, conn_sn: 0, to: node.address.identity.qkey, taken: 0 }.emit().to_vec();
        assert!(node.accept(&Packet { from: (gid, 5), immediate: header.with(Kind::Noop, 0).0, bytes }));
        assert!(node.progress_if_woken());
    }
    assert_eq!(node.core(|core| core.counters().dropped.get()), 0);
}

#[test]
fn a_successor_gets_nothing_and_the_old_endpoint_fails_whatever_the_device_does() {
    for wrong_qkey in [WrongQkey::Refused, WrongQkey::Delivered, WrongQkey::Dropped] {
        let mut script = Script::new(Scenario { wrong_qkey, names_senders: true, ..Scenario::calm(64, 64) });
        script.fabric.restart(1);
        script.send(0, 3, Duration::ZERO);
        script.fabric.run(SECOND);
        assert_eq!(script.has_failed(0), wrong_qkey != WrongQkey::Dropped);
        script.endpoints.push(script.node.connect(&script.fabric.node(1)).unwrap());
        script.finish();
        assert_eq!([0, 1].map(|peer| script.has_failed(peer)), [true, false]);
    }
}

#[test]
fn whoever_waits_for_a_peer_learns_that_its_device_drops_everything() {
    for (operation, is_accepted) in [(Check, true), (FetchAdd, true), (Check, false), (PutZeroCopy, false)] {
        let mut script = Script::new(Scenario { wrong_qkey: WrongQkey::Dropped, ..Scenario::calm(64, 64) });
        let peer = script.fabric.node(1);
        if !is_accepted {
            script.node.destroy(script.endpoints[0]);
            script.fabric.run(SECOND);
        }
        script.fabric.restart(1);
        if !is_accepted {
            script.endpoints[0] = script.node.connect(&peer).unwrap();
        }
        script.start(0, operation, 1);
        script.fabric.run(20 * SECOND);
        assert!(script.has_failed(0), "{operation:?}");
        script.finish();
    }
}

#[test]
fn a_stopped_peer_is_waited_for_however_long_it_takes() {
    for receive_depth in [1, 64, 1024] {
        let script = Script::new(Scenario::calm(256, receive_depth));
        script.start(0, Check, 1);
        script.fabric.run_with(90 * SECOND, |node| node.life == script.node.life && node.progress_if_woken());
        assert!(script.node.core(|core| core.is_sending()));
        script.send(0, 10, Duration::ZERO);
        script.fabric.run(30 * SECOND);
        script.finish();
        assert!(!script.has_failed(0) && script.node.core(|core| core.next_deadline().is_none()));
    }
}

#[test]
fn a_peer_is_not_blamed_for_answers_that_find_no_buffer() {
    let script = Script::new(Scenario { nodes: 3, receive_limit: Some(8), ..Scenario::calm(256, 8) });
    let flooder = script.fabric.node(2);
    let back = flooder.connect(&script.node).unwrap();
    let serve =
        |node: &Node| if node.life == script.node.life { node.visit() } else { node.progress_if_woken() };
    for _ in 0..20 {
        let index = script.fabric.model().next_message(back);
        flooder.submit(back, Short(index));
        script.fabric.run_with(SECOND / 1000, serve);
    }
    assert!(script.node.core(|core| core.receiver.may_be_deaf()));
    script.start(0, Check, 1);
    script.fabric.run_with(60 * SECOND, serve);
    script.finish();
    assert!(!script.has_failed(0));
}

#[test]
fn a_successor_never_gives_a_sender_the_generation_of_its_stale_connection() {
    for qkey in 1..=u32::from(Header::GENERATIONS.end) {
        let scenario = Scenario { wrong_qkey: WrongQkey::Delivered, ..Scenario::calm(8, 8) };
        let mut script = Script::new(scenario);
        script.fabric.restart_with(1, qkey);
        script.endpoints.push(script.node.connect(&script.fabric.node(1)).unwrap());
        // The new stream opens, and its `Accept` has yet to be taken.
        script.node.progress_if_woken();
        script
            .fabric
            .run_with(SECOND / 1000, |node| node.life != script.node.life && node.progress_if_woken());
        script.send(0, 1, Duration::ZERO);
        script.finish();
        assert_eq!(script.fabric.model().totals.get("messages delivered"), 0);
    }
}
