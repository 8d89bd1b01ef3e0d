//! Hosts with 32 NICs.

use crate::harness::mock_gpu::{self, GpuMemory};
use crate::harness::*;
use efa_fabric::topology;
use std::collections::BTreeSet;

const SIZE: usize = 4 << 20;

fn many_nics() -> Setup {
    let setup = Setup::new().free_running().set("UCX_SRD_RX_QUEUE_LEN", "32");
    setup.fabric(|config| config.hosts.iter_mut().for_each(|host| host.nics = 32))
}

/// The NICs of a host that move data by RDMA during `action`.
fn busy_nics(host: usize, action: impl FnOnce()) -> BTreeSet<usize> {
    let moved = || {
        (0..32).map(|index| fabric().nic_counters(NicId::new(host, index)).rdma_bytes()).collect::<Vec<_>>()
    };
    let before = moved();
    action();
    (0..).zip(moved()).filter(|&(index, bytes)| bytes > before[index]).map(|(index, _)| index).collect()
}

#[test]
fn each_nic_reports_its_position_cpus_and_speed() {
    for profile in [Profile::V2, Profile::V4] {
        many_nics().profile(profile).fabric(|config| config.numa_nodes = 2).run(|| {
            let devices = uct::devices("srd").unwrap();
            assert_eq!(devices.len(), 32);
            for index in 0..32 {
                let device = devices.iter().find(|device| device.name == format!("efa_{index}:1")).unwrap();
                assert_eq!(device.pci_address(), topology::nic_address(index));
                let path = topology::sysfs_root(fabric().path(), 0)
                    .join(format!("class/infiniband/efa_{index}/device/local_cpus"));
                let mask = std::fs::read_to_string(path).unwrap();
                let lowest = u32::from_str_radix(mask.trim().rsplit(',').next().unwrap(), 16).unwrap();
                assert_eq!(device.md.attr().local_cpus.ucs_bits[0] as u32, lowest);
                let node = Node::open(device, &IfaceParams::default()).unwrap();
                let share = (node.attr().bandwidth.shared + node.attr().bandwidth.dedicated) * 8e-9
                    / f64::from(this_profile().gbps);
                assert!((0.8..=1.0).contains(&share), "{share} of the link's speed");
                node.connected(&node, 0);
            }
        });
    }
}

/// Checks how many NICs the plugin serves, and on how many domains a worker opens an interface and
/// registers a buffer.
fn expect_domains(setup: Setup, list: Option<&str>, settings: &[(&str, &str)], served: usize, domains: u64) {
    let settings =
        settings.iter().map(|&(name, value)| (name.into(), value.into())).collect::<Vec<(String, String)>>();
    setup.run_with(
        (list.map(String::from), settings, served, domains),
        |(list, settings, served, domains)| {
            choose_transports(list.as_deref());
            let settings: Vec<_> =
                settings.iter().map(|(name, value)| (name.as_str(), value.as_str())).collect();
            let app = App::of(ucp::Worker::new(&ucp::Context::new(FEATURES, &settings).unwrap()).unwrap());
            let (before, _mapped) = (fabric().counters(), app.map(&Buffer::new(4096)));
            let found =
                (served_interfaces().len(), before.queue_pairs, fabric().counters().regions - before.regions);
            assert_eq!(found, (served, domains, domains), "{list:?} {settings:?}");
        },
    );
}

#[test]
fn every_nic_has_one_domain_unless_the_user_asks_otherwise() {
    let many = || many_nics().set("UCX_IB_RX_QUEUE_LEN", "64");
    // NIXL raises the limit in its own code.
    let as_nixl = [("MAX_COMPONENT_MDS", "32")];
    expect_domains(Setup::hosts(2), None, &[], 1, 1);
    expect_domains(Setup::hosts(2), Some("srd,ud"), &[], 1, 2);
    expect_domains(many(), None, &[], 32, 32);
    expect_domains(many(), Some("^tcp"), &as_nixl, 32, 32);
    expect_domains(many().set("UCX_MAX_COMPONENT_MDS", "4"), None, &[], 4, 4);
    expect_domains(many(), Some("srd,ud_v"), &[], 16, 32);
    // More than 64 domains would overrun UCP's tables.
    let keeping = || many().set("UCX_SRD_BUILTIN", "keep");
    expect_domains(keeping(), None, &as_nixl, 16, 48);
    expect_domains(keeping(), None, &[("NET_DEVICES", "efa_30:1,efa_31:1")], 2, 4);
}

#[test]
fn one_transfer_stripes_over_several_nics() {
    many_nics().set("UCX_MAX_RNDV_RAILS", "4").set("UCX_MAX_RMA_RAILS", "4").run(|| {
        both_sides(Process::on(1), |link| {
            let app = App::new();
            assert_eq!(fabric().host_counters(this_host()).queue_pairs, 32);
            let (ep, sink) = (app.pair(link, ErrorMode::Peer), app.map(&Buffer::new(2 * SIZE)));
            let ((address, rkey), source) =
                (swap_keys(link, &ep, &sink), patterned(this_host() as u64, SIZE));
            let tagged = || {
                [app.tag_recv(sink.span(0..SIZE), 1, !0), ep.tag_send(source.all(), 1)]
                    .into_iter()
                    .for_each(complete)
            };
            let put = || {
                [ep.put(source.all(), address + SIZE as u64, &rkey), ep.flush()]
                    .into_iter()
                    .for_each(complete)
            };
            assert_eq!([busy_nics(this_host(), tagged).len(), busy_nics(this_host(), put).len()], [4, 4]);
            link.meet();
            expect_bytes(&sink.buffer().to_vec(), &pattern(1 - this_host() as u64, SIZE).repeat(2));
            drop(rkey);
            part(link, ep);
        });
    });
}

/// Puts the memory of one GPU into the parent's window, when told to.
fn put_from_gpu(gpu: usize) {
    mock_gpu::load();
    let (link, app, memory) = (Link::parent(), App::new(), GpuMemory::new(gpu, &pattern(gpu as u64, SIZE)));
    let (ep, mapped) = (app.pair(&link, ErrorMode::Peer), app.map(&memory.buffer));
    let key: Key = link.recv();
    let rkey = ep.unpack(&key.packed).unwrap();
    [ep.put(mapped.span(0..SIZE), key.address, &rkey), ep.flush()].into_iter().for_each(complete);
    drop(rkey);
    part(&link, ep);
}

#[test]
fn eight_processes_use_the_nics_beside_their_gpus() {
    for filtered in [false, true] {
        let setup = mock_gpu::enable(many_nics()).set("UCX_MODULES", "^ib,efa,rdmacm");
        setup.set("UCX_MAX_RMA_RAILS", "2").run_with(filtered, |filtered| {
            mock_gpu::load();
            let app = App::new();
            let window = app.map(&Buffer::new(SIZE));
            let start = |gpu: usize| {
                let filter = format!("efa_{}:1,efa_{}:1", 4 * gpu + 1, 4 * gpu + 3);
                Process::on(1)
                    .set("UCX_NET_DEVICES", if filtered { &filter } else { "all" })
                    .spawn_with(gpu, put_from_gpu)
            };
            for (gpu, peer) in (0..8).map(start).collect::<Vec<_>>().into_iter().enumerate() {
                let used = busy_nics(1, || {
                    let ep = app.pair(&peer, ErrorMode::Peer);
                    peer.send(Key { address: window.buffer().address(), packed: window.pack().unwrap() });
                    part(&peer, ep);
                });
                let allowed = |nic: &usize| nic / 4 == gpu && (!filtered || nic % 2 == 1);
                assert!(used.len() == 2 && used.iter().all(allowed), "GPU {gpu} used NICs {used:?}");
                expect_bytes(&window.buffer().to_vec(), &pattern(gpu as u64, SIZE));
                peer.join();
            }
        });
    }
}
