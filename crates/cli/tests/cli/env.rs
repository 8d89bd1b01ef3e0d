//! `ucx-srd env`, and the set-up in which a job fails without the plugin.

use std::{fs, process::Command};

use crate::{Installation, assert_has, expect, run::environment, text};

/// A script that runs on the software device, where only `env`'s output can load the plugin.
fn unwrapped(here: &Installation, script: &str) -> Command {
    let mut command = here.with_ucx("run --sim --builtin sh -c");
    command.arg(script);
    command
}

#[test]
fn a_shell_gets_what_run_sets() {
    for prefix in ["prefix", "it's a `$prefix`"] {
        let here = Installation::named(prefix);
        let settings = expect(&mut here.command("env --nics 1"), 0);
        fs::write(here.path("settings"), &settings).unwrap();
        let mut shell = Command::new("sh");
        shell.args(["-c", ". ./settings; exec $0"]).current_dir(here.path("")).env_clear();
        let (mut found, mut wanted) = (environment(&mut shell), environment(&mut here.command("run")));
        for variables in [&mut found, &mut wanted] {
            // How many rails `run` gives depends on this machine.
            variables.retain(|name, _| ["LD_", "OMPI_", "MPIR_"].iter().any(|start| name.starts_with(start)));
        }
        assert!(found.len() >= 6 && found == wanted, "{found:#?} {wanted:#?}");

        // In a shell that has them already, it prints the same.
        assert_eq!(expect(here.command("env --nics 1").envs(&found), 0), settings);
    }
}

#[test]
fn a_dockerfile_gets_quoted_instructions() {
    let here = Installation::named("pre\"$fix");
    let printed = expect(here.command("env Dockerfile --nics 32").env("OMPI_MCA_osc", "rdma"), 0);
    let plugin = text(&here.path("lib/libuct_srd.so")).replace("\"$", "\\\"\\$");
    assert_has(&printed, &format!("ENV LD_PRELOAD=\"{plugin}\"\n"));
    assert_has(&printed, "ENV UCX_MAX_RMA_RAILS=\"4\"\n");
    assert_has(&printed, "ENV OMPI_MCA_osc=\"rdma\"\n");
    assert!(printed.lines().all(|line| line.starts_with("ENV ")), "{printed}");
    assert_has(&expect(here.command("env dockerfile").env("OMPI_MCA_osc", "a\nRUN b"), 1), "one line");
}

#[test]
fn a_ucx_conf_alone_loads_the_plugin() {
    let here = Installation::new();
    std::os::unix::fs::symlink("libuct_srd.so", here.path("lib/libuct_srd.so.0")).unwrap();
    let listing = || expect(&mut unwrapped(&here, "ucx_info -d -t srd; ucx_info -c"), 0);
    assert!(!listing().contains("Component: srd"));
    // As UCX's own file does, this one ends in a section for some other CPU.
    let printed = expect(&mut here.command("env ucx.conf --nics 4"), 0);
    fs::write(here.path("ucx.conf"), format!("[other]\nCPU vendor=nobody\n{printed}")).unwrap();
    let listing = listing();
    assert!(listing.contains("Component: srd") && !listing.contains("UCX  WARN"), "{listing}");
    assert_has(&listing, "UCX_MAX_RNDV_RAILS=4");

    let deep = Installation::named(&"x".repeat(200));
    assert_has(&expect(&mut deep.command("env ucx.conf"), 1), "within 198 bytes");
}

#[test]
fn a_job_that_requires_the_plugin_fails_without_it() {
    let here = Installation::new();
    let between_hosts = |options: &str| {
        let settings =
            expect(&mut here.command(options), 0).replace("export LD_PRELOAD=", "LD_PRELOAD=$LD_PRELOAD:");
        // As in an image whose copy of the plugin has been left out.
        [settings.clone(), settings.replace("libuct_srd.so", "absent.so")].map(|settings| {
            let output = unwrapped(&here, &format!("{settings}timeout 60 ucx_info -e -u t -P inter 2>&1"))
                .output()
                .unwrap();
            String::from_utf8(output.stdout).unwrap()
        })
    };
    let ([with, without], [_, unnoticed]) = (between_hosts("env --require"), between_hosts("env"));
    assert_has(&with, ":srd/efa_0:1");
    assert_has(&unnoticed, ":srd/efa_0:1");
    assert!(without.contains("no active messages transport") && !without.contains("lane["), "{without}");

    for (name, value, code) in [
        ("UCX_TLS", "srd,sm,self", 0),
        ("UCX_TLS", "^ud,cuda,tcp", 0),
        ("UCX_TLS", "srd,tcp", 1),
        ("UCX_TLS", "^ud", 1),
        ("UCX_MODULES", "cma,cuda", 0),
        ("UCX_MODULES", "^efa", 1),
        ("UCX_MODULES", "all", 1),
        ("UCX_SRD_BUILTIN", "keep", 1),
    ] {
        assert_has(&expect(here.command("env --require").env(name, value), code), value);
    }
    assert_eq!(environment(&mut here.command("run --require"))["UCX_MODULES"], "^ib,efa,rdmacm");
}

#[test]
fn a_rail_limit_stays_under_its_other_name_too() {
    let here = Installation::new();
    fs::write(here.path("ucx.conf"), "UCX_MAX_RMA_LANES=2\n").unwrap();
    let printed = expect(here.with_ucx("env --nics 4").env("UCX_MAX_RNDV_LANES", "1"), 0);
    assert!(printed.contains("LD_PRELOAD") && !printed.contains("RAILS"), "{printed}");
}
