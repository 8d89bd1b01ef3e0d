//! Programs that know nothing of this device.

use std::{
    fs,
    net::TcpListener,
    os::unix::{fs::MetadataExt, process::CommandExt},
    path::{Path, PathBuf},
    process::Command,
    sync::LazyLock,
};

use efa_fabric::{Config, Counters, Fabric, HOST_VARIABLE, Profile, topology};

use crate::harness::*;

static LOOPBACK: LazyLock<PathBuf> = LazyLock::new(|| compile("../../scripts/loopback.c"));

/// A program that came with UCX or rdma-core.
fn tool(fabric: &Fabric, host: usize, name: &str) -> Command {
    let path = format!("{}/bin:{}", env!("SRD_UCX_PREFIX"), std::env::var("PATH").unwrap());
    let mut command = Command::new(name);
    command.env_clear().env("PATH", path).env("UCX_TLS", "srd").env("LD_PRELOAD", &*LOOPBACK);
    enter(fabric, host, &mut command);
    command
}

/// Runs a server on host 0 and its client on host 1.
fn between_hosts(config: &Config, name: &str, arguments: &str) -> Counters {
    let fabric = Fabric::create(config).unwrap();
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let side = |host| {
        let mut command = tool(&fabric, host, name);
        command.args(arguments.split(' ')).args(["-p", &port.to_string()]);
        command
    };
    let mut server = Running::start(&mut side(0));
    let listening = format!(":{port:04X} 00000000:0000 0A");
    wait_for("the server", || {
        (fs::read_to_string("/proc/net/tcp").unwrap().contains(&listening) || server.child.has_ended())
            .then_some(())
    });
    Running::start(side(1).arg("127.0.0.1")).succeed();
    server.succeed();
    let counters = fabric.counters();
    assert_eq!((fabric.violations(), counters.queue_pairs, counters.regions), (vec![], 0, 0));
    counters
}

fn perftest(profile: Profile, test: &str) -> Counters {
    between_hosts(&Config::new(2, 1, profile).reorder(1), "ucx_perftest", &format!("-n 200 -w 10 -t {test}"))
}

#[test]
fn ibv_devinfo_shows_each_generation() {
    let profiles = Profile::NAMED.map(|(_, profile)| profile);
    let fabric = Fabric::create(&Config::with_profiles(profiles)).unwrap();
    for (host, profile) in profiles.iter().enumerate() {
        let output = Running::start(tool(&fabric, host, "ibv_devinfo").arg("-v")).succeed();
        let output = output.split_whitespace().collect::<Vec<_>>().join(" ");
        let (part, gid) = (format!("vendor_part_id: {}", profile.pci_id), format!("fe00:{host:02x}00"));
        for wanted in ["hca_id: efa_0", "PORT_ACTIVE", "max_msg_sz: 0x22e0", &part, &gid] {
            assert!(output.contains(wanted), "no `{wanted}` in {output}");
        }
    }
}

#[test]
fn a_host_that_does_not_exist_is_explained() {
    let fabric = Fabric::create(&Config::default()).unwrap();
    let (status, output) = Running::start(tool(&fabric, 0, "ibv_devinfo").env(HOST_VARIABLE, "2")).finish();
    assert!(!status.success() && output.contains("no fabric with a host 2"), "{output}");
}

#[test]
fn active_messages_and_tags_pass_on_every_profile() {
    for (_, profile) in Profile::NAMED {
        let counters = perftest(profile, "ucp_am_bw -s 1000");
        assert!(counters.send_bytes >= 200_000 && counters.reordered > 0, "{counters:?}");
        assert_eq!(counters.datagrams, 0);
    }
    assert!(perftest(Profile::V3, "tag_lat -s 8").inline_wqes >= 400);
    assert!(perftest(Profile::V3, "tag_bw -s 1000000").rdma_bytes() >= 200_000_000);
}

#[test]
fn put_and_get_are_rdma() {
    assert!(perftest(Profile::V3, "ucp_put_bw -s 100000").write_bytes >= 20_000_000);
    assert!(perftest(Profile::V1_READ, "ucp_get -s 100000").read_bytes >= 20_000_000);
}

#[test]
fn libefa_keeps_to_a_batch_of_one() {
    let config =
        Config { trap_doorbells: true, ..Config::new(2, 1, Profile { max_batch: 1, ..Profile::V2 }) };
    let counters = between_hosts(&config, "ucx_perftest", "-n 200 -w 10 -t tag_bw -s 100");
    assert!(counters.wqes >= 200 && counters.doorbells == counters.wqes, "{counters:?}");
}

#[test]
fn datagrams_and_events_work_on_the_first_generation() {
    let config = Config { trap_doorbells: true, ..Config::new(2, 1, Profile::V1) };
    let counters = between_hosts(&config, "ibv_ud_pingpong", "--events -g 0 -n 200 -s 1000");
    assert!(counters.send_bytes == 400_000 && counters.events >= 400, "{counters:?}");
    assert_eq!(counters.datagrams, 400);
}

#[test]
fn ucx_sees_32_nics_in_the_pci_tree() {
    let fabric = Fabric::create(&Config::new(1, 32, Profile::V3)).unwrap();
    let output =
        Running::start(tool(&fabric, 0, "ucx_info").arg("-T").env("UCX_LOG_LEVEL", "debug")).succeed();
    for index in 0..32 {
        let wanted = format!("efa_{index}: bdf_name {}", topology::nic_address(index));
        assert!(output.contains(&wanted), "no `{wanted}` in {output}");
    }
    let row = output
        .lines()
        .find(|line| line.replace(' ', "").starts_with("#|efa_5|") && line.contains('-'))
        .unwrap();
    assert_eq!(row.matches("inf").count(), topology::NICS_PER_SWITCH - 1, "{row}");
}

/// Only root can become another user. For anybody else, every test shows this.
#[test]
fn the_device_needs_no_privileges() {
    const NOBODY: u32 = 65534;
    let is_root = rustix::process::geteuid().is_root();
    let (fabric, home) = (Fabric::create(&Config::default()).unwrap(), tempfile::tempdir().unwrap());
    let library = home.path().join(efa_fabric::LIBRARY);
    fs::copy(srd_launch::library(efa_fabric::LIBRARY).unwrap(), &library).unwrap();
    // The checkout may be closed to that user, so a shell opens the device.
    let mut shell = Command::new("sh");
    shell
        .args(["-c", "test -c /dev/infiniband/uverbs0 && exec 3<>/dev/infiniband/uverbs0"])
        .env("LD_PRELOAD", library);
    if is_root {
        let owner = NOBODY.to_string();
        assert!(
            Command::new("chown")
                .args(["-R", &owner])
                .args([fabric.path(), home.path()])
                .status()
                .unwrap()
                .success()
        );
        shell.uid(NOBODY).gid(NOBODY).current_dir(Path::new("/"));
    }
    Running::start(enter(&fabric, 0, &mut shell)).succeed();
    assert_eq!(fs::metadata(fabric.path()).unwrap().mode() & 0o777, 0o700);
}
