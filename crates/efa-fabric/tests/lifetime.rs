//! A fabric's files, from creation to its last user.

use std::{fs, os::unix::fs::DirBuilderExt, thread};

use efa_fabric::{Config, Error, Fabric, Fault, Profile};

fn name(test: &str) -> String {
    format!("test-{test}-{}", std::process::id())
}

#[test]
fn a_private_fabric_leaves_nothing() {
    let fabric = Fabric::create(&Config::new(2, 32, Profile::V4)).unwrap();
    let path = fabric.path().to_owned();
    let speed = fs::read_to_string(path.join("host1/class/infiniband/efa_31/device/current_link_speed"));
    assert_eq!(speed.unwrap(), "32.0 GT/s PCIe\n");
    drop(fabric);
    assert!(!path.exists());
}

#[test]
fn a_shared_fabric_goes_with_its_last_user() {
    let (name, config) = (name("shared"), Config::default());
    let (first, second) = (Fabric::share(&name, &config).unwrap(), Fabric::share(&name, &config).unwrap());
    assert!(matches!(Fabric::share(&name, &config.clone().manual()), Err(Error::Mismatch(_))));
    let path = first.path().to_owned();
    drop(first);
    assert!(path.join("host0/class/infiniband/efa_0/device/vendor").exists());
    drop(second);
    assert!(!path.exists());

    // What a killed user left is replaced.
    fs::DirBuilder::new().mode(0o700).create(&path).unwrap();
    fs::write(path.join("config.json"), "half").unwrap();
    drop(Fabric::share(&name, &config).unwrap());
    assert!(!path.exists());
}

#[test]
fn users_can_come_and_go_at_once() {
    let name = name("race");
    let visit = || {
        let fabric = Fabric::share(&name, &Config::default()).unwrap();
        let fault = fabric.add_fault(Fault::hold()).unwrap();
        // The same tables are reached by name for as long as this user stays.
        let again = Fabric::share(&name, &Config::default()).unwrap();
        let later = again.add_fault(Fault::hold()).unwrap();
        assert_ne!(fault, later);
        [fault, later].into_iter().for_each(|id| again.remove_fault(id));
        fabric.path().to_owned()
    };
    thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(|| (0..50).for_each(|_| drop(visit()))))));
    assert!(!visit().exists());
}

#[test]
fn bad_settings_are_named() {
    let message = |outcome: Result<Fabric, Error>| outcome.unwrap_err().to_string();
    assert!(
        message(Fabric::create(&Config::new(1, 33, Profile::V2)))
            .contains("NICs of a host is 33; use 0 to 32")
    );
    assert!(message(Fabric::create(&Config::new(0, 1, Profile::V2))).contains("number of hosts"));
    assert!(message(Fabric::share("../up", &Config::default())).contains("cannot name"));
    assert_eq!(" Send_Only".parse::<Profile>().unwrap(), Profile::SEND_ONLY);
    assert!("v9".parse::<Profile>().unwrap_err().to_string().contains("choose one of v1, "));
}
