//! Runs a test's body in a process of its own, on a fabric of its own.

use std::{
    env, fs,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Command, ExitStatus},
    thread,
    time::{Duration, Instant},
};

use efa_fabric::{Config, Device, FABRIC_VARIABLE, Fabric, OnViolation, Profile};
use srd_launch::Srd;

const PATIENCE: Duration = Duration::from_secs(120);
const ROLE: &str = "EFA_SIM_TEST_ROLE";

/// Puts `command` on a host of the fabric.
pub fn enter<'c>(fabric: &Fabric, host: usize, command: &'c mut Command) -> &'c mut Command {
    srd_launch::load_into(command, Srd::Inherited, Some((fabric, host))).unwrap();
    command
}

/// Compiles a C file of this repository into a shared library.
pub fn compile(source: &str) -> PathBuf {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join(source);
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let library = directory.join(source.with_extension("efa-sim.so").file_name().unwrap());
    let fresh = tempfile::NamedTempFile::new_in(directory).unwrap().into_temp_path();
    let mut cc = Command::new("cc");
    assert!(cc.args(["-shared", "-fPIC", "-o"]).arg(&fresh).arg(source).status().unwrap().success());
    fs::rename(&fresh, &library).unwrap();
    library
}

pub fn wait_for<T>(what: &str, mut poll: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(value) = poll() {
            return value;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        thread::sleep(Duration::from_micros(200));
    }
}

/// A child that is killed when it is dropped.
pub struct Running {
    pub child: srd_launch::Running,
}

impl Running {
    /// Under root, the child keeps no privilege but access to files.
    pub fn start(command: &mut Command) -> Self {
        const LAST_FILE_CAPABILITY: libc::c_ulong = 2;
        // SAFETY: the closure only makes system calls.
        unsafe {
            command.pre_exec(|| {
                for capability in LAST_FILE_CAPABILITY + 1..64 {
                    libc::prctl(libc::PR_CAPBSET_DROP, capability);
                }
                Ok(())
            })
        };
        Self { child: srd_launch::Running::captured(command).unwrap() }
    }

    pub fn finish(mut self) -> (ExitStatus, String) {
        wait_for("a child to exit", || self.child.has_ended().then_some(()));
        self.child.finish().unwrap()
    }

    pub fn succeed(self) -> String {
        let (status, text) = self.finish();
        assert!(status.success(), "{status}\n{text}");
        text
    }
}

/// The fabric, from inside one of a test's processes.
pub struct Inside {
    pub fabric: Fabric,
    test: &'static str,
}

impl Inside {
    /// Empty in the first process.
    pub fn role(&self) -> String {
        env::var(ROLE).unwrap_or_default()
    }

    /// Runs this test's body once more, in another process.
    pub fn spawn(&self, host: usize, role: &str) -> Running {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args([self.test, "--exact", "--nocapture"]).env(ROLE, role);
        command.env("LD_LIBRARY_PATH", env!("SRD_LIBRARY_PATH"));
        Running::start(enter(&self.fabric, host, command.env_remove("LD_PRELOAD")))
    }

    /// Another fabric on which to run this test's body.
    pub fn elsewhere(&self, config: &Config) -> Self {
        Self { fabric: Fabric::create(config).unwrap(), test: self.test }
    }

    pub fn step(&self) -> usize {
        Device::current().unwrap().step()
    }

    /// Steps until whatever can complete has completed.
    pub fn run(&self) -> usize {
        (0..200).map(|_| self.step()).sum()
    }

    /// Checks that exactly one more rule has been broken than `before`.
    #[track_caller]
    pub fn expect_violation(&self, before: usize, rule: &str) {
        let violations = self.fabric.violations();
        assert!(
            violations.len() == before + 1 && violations[before].contains(rule),
            "{rule}: {violations:#?}"
        );
    }
}

/// `body` is a closure written in the test function, whose name it carries.
pub fn on_fabric<F: FnOnce(&Inside)>(config: Config, body: F) {
    let test = std::any::type_name::<F>().trim_start_matches("device::").trim_end_matches("::{{closure}}");
    if env::var_os(FABRIC_VARIABLE).is_some() && env::var_os(ROLE).is_some() {
        return body(&Inside { fabric: Fabric::current().unwrap(), test });
    }
    let outside = Inside { fabric: Fabric::create(&config).unwrap(), test };
    let output = outside.spawn(0, "").succeed();
    assert!(output.contains("1 passed"), "{output}");
}

/// One host with three NICs, stepped by hand.
pub fn by_hand(profile: Profile) -> Config {
    Config::new(1, 3, profile).manual()
}

pub fn forgiving(config: Config) -> Config {
    Config { on_violation: OnViolation::Continue, ..config }
}
