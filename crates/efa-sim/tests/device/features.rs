//! What a NIC offers beyond the rings' format: hints, service levels, vectors and its speed.

use efa_fabric::Profile;
use efa_io::cq::status::OK;
use efa_verbs::Nic;

use crate::{harness::*, port::*};

#[test]
fn the_hint_the_service_level_and_the_vector_are_recorded() {
    on_fabric(by_hand(Profile::V3), |inside| {
        let (mut a, b, peer) = pair(on(0).with(|qp| (qp.service_level, qp.vector) = (8, Some(3))), on(1));
        let write = peer.write(a.memory(8), b.memory(8));
        [write, write.with(|wqe| wqe.meta.ctrl3 = 1)].into_iter().for_each(|wqe| a.post(wqe));
        inside.run();
        assert_eq!((a.statuses(), inside.fabric.counters().hinted_wqes), (vec![OK; 2], 1));
        let listed = inside.fabric.queue_pairs().into_iter().map(|qp| (qp.service_level, qp.vector));
        assert!(listed.eq([(8, Some(3)), (0, None)]));
        for options in [on(0).with(|qp| qp.service_level = 1), on(0).with(|qp| qp.vector = Some(4))] {
            assert_eq!(Port::try_open(options).err(), Some(libc::EINVAL));
        }
    });
}

#[test]
fn a_nic_may_lack_each_of_them() {
    on_fabric(by_hand(Profile { low_latency: false, vectors: 0, ..Profile::V3 }), |_| {
        assert_eq!(Port::try_open(on(0).with(|qp| qp.service_level = 8)).err(), Some(libc::EINVAL));
        assert_eq!(Port::try_open(on(0).with(|qp| qp.vector = Some(0))).err(), Some(libc::EOPNOTSUPP));
        let refusal = Nic::open("efa_0").unwrap().speed().unwrap_err();
        assert_eq!(refusal.cause.raw_os_error(), Some(libc::EOPNOTSUPP));
    });
}

#[test]
fn the_speed_query_goes_past_what_a_port_can_show() {
    on_fabric(by_hand(Profile { gbps: 800, ..Profile::V4 }), |_| {
        assert_eq!(Nic::open("efa_0").unwrap().speed().unwrap(), 8000);
    });
}
