//! Directed cases, each a short script for two or three cores.

use std::time::Duration;

use super::fabric::{Fabric, Packet};
use super::model::Operation;
use super::scenario::{Scenario, WrongQkey};
use crate::proto::Host;
use crate::proto::address::Gid;
use crate::proto::wire::{Header, Introduction, Kind};

#[test]
fn a_straggler_of_an_earlier_owner_ends_no_stream_that_lacks_an_address_handle() {
    let fabric = Fabric::new(0, Scenario { handles: 0, ..Scenario::calm(8, 8) });
    let (node, gid, first, (current, earlier)) = (fabric.node(0), Gid([2; 16]), Header::default(), (7, 8));
    for (qkey, header) in [(current, first), (earlier, first), (current, first.next())] {
        let bytes = Introduction { gid, qkey, conn_sn: 0, to: node.address.identity.qkey }.emit().to_vec();
        assert!(node.accept(&Packet { from: (gid, 5), immediate: header.with(Kind::Noop, 0).0, bytes }));
        assert!(node.progress_if_woken());
    }
    assert_eq!(node.core(|core| core.counters().dropped.get()), 0);
}

#[test]
fn contact_with_a_successor_fails_the_old_endpoint_even_if_the_device_hides_a_wrong_qkey() {
    let fabric =
        Fabric::new(0, Scenario { wrong_qkey: WrongQkey::Dropped, churn: false, ..Scenario::calm(8, 8) });
    let node = fabric.node(0);
    node.calm_down();
    let old = node.connect(&fabric.node(1)).unwrap();
    node.submit(old, Operation::Check);
    fabric.run(Duration::from_secs(1));
    fabric.restart(1);
    let new = node.connect(&fabric.node(1)).unwrap();
    node.submit(new, Operation::Check);
    fabric.run(Duration::from_secs(1));
    assert_eq!([old, new].map(|name| fabric.model().endpoints[name].failed), [true, false]);
}
