//! Thousands of peers in one process.

use efa_fabric::{Config, Fault, Limits, NicId, Packet, Profile};
use efa_io::cq::status::*;
use efa_verbs::Nic;

use crate::{harness::*, port::*};

#[test]
fn thousands_of_peers_are_served_beside_hundreds_of_dead_and_stalled_ones() {
    const PEERS: usize = 4000;
    let limits = Limits { queue_pairs: 4096, ..Limits::default() };
    on_fabric(Config { limits, ..by_hand(Profile::V2) }, |inside| {
        let mut hub = Port::open(on(0).with(|qp| (qp.sq_depth, qp.cq_depth) = (4096, 8192)));
        let nic = Nic::open("efa_1").unwrap();
        let mut peers: Vec<_> = (0..PEERS).map(|_| Port::beside(&nic, on(1)).unwrap()).collect();
        let (first, buffer) = (hub.connect(&peers[0]), peers[0].memory(8));
        for (index, peer) in peers.iter_mut().enumerate() {
            match index {
                0..300 => _ = inside.fabric.add_fault(Fault::hold().to_qp(peer.identity.number)).unwrap(),
                300..800 => {}
                _ => peer.receive(0, buffer),
            }
            hub.post(first.inline(b"").with(|wqe| wqe.meta.dest_qp = peer.identity.number));
        }
        peers.truncate(PEERS - 200);
        inside.run();
        assert_eq!(hub.statuses(), [vec![OK; 3000], vec![REMOTE_BAD_QP; 200]].concat());
        assert!(peers[800..].iter_mut().all(|peer| peer.statuses() == [OK]));
    });
}

#[test]
fn each_of_thousands_of_senders_is_named_by_its_own_handle() {
    on_fabric(Config::new(4, 32, Profile::V2).manual(), |inside| {
        let nics: Vec<NicId> = inside.fabric.config().nics().collect();
        let mut ports: Vec<_> = (0..8).map(|_| Port::open(on(0))).collect();
        let connect =
            |port: &Port, nic| port.try_connect(efa_fabric::QueuePair { nic, ..port.identity }).unwrap();
        let handles: Vec<Vec<_>> =
            ports.iter().map(|port| nics.iter().map(|&nic| connect(port, nic)).collect()).collect();
        handles.iter().flat_map(|of_port| of_port.iter().step_by(3)).for_each(|peer| peer.destroy());
        for (port, handles) in ports.iter_mut().zip(handles) {
            let buffer = port.memory(8);
            for sender in 0..9 * nics.len() {
                let (index, from_qp) = (sender % nics.len(), (sender / nics.len()) as u16);
                port.receive(0, buffer);
                let packet =
                    Packet { from: nics[index], from_qp, to: port.identity, immediate: None, payload: b"" };
                assert_eq!(inside.fabric.inject(&packet), OK);
                let expected = if index % 3 == 0 { efa_io::cq::UNKNOWN_AH } else { handles[index].ah };
                assert_eq!(port.wait().ah, expected);
            }
        }
    });
}
