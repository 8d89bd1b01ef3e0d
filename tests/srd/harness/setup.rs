//! A test's fabric and first process.

use super::process::Body;
use super::{Argument, Config, Counters, Fault, Process, Profile};
use efa_fabric::{Choices, Fabric, FaultId};
use std::{env, ffi::OsStr, path::PathBuf};

/// Seeds the fabric and every random choice of the tests.
pub fn seed() -> u64 {
    env::var("SRD_TEST_SEED").map_or(1, |text| text.parse().expect("SRD_TEST_SEED is a number"))
}

/// What the NIC does where a test makes no choice: the least kind thing under `SRD_TEST_HARSH`.
pub fn usual_choices() -> Choices {
    let harsh = env::var_os("SRD_TEST_HARSH").is_some_and(|value| !value.is_empty() && value != "0");
    if harsh { Choices::HARSH } else { Choices::KIND }
}

pub fn rng() -> fastrand::Rng {
    fastrand::Rng::with_seed(seed())
}

#[derive(Clone)]
pub struct Setup {
    config: Config,
    /// What the test has asked of every NIC, whatever its profile.
    choices: Option<Choices>,
    process: Process,
    label: String,
}

impl Setup {
    /// Two hosts with two NICs each, reordering. The device moves only in `turn`, so a run repeats.
    pub fn new() -> Self {
        let level = env::var("SRD_TEST_LOG_LEVEL").unwrap_or("diag".into());
        let process = Process::on(0).set("UCX_TLS", "srd").set("UCX_LOG_LEVEL", level);
        // Otherwise UCX spins for 0.4 s at start-up while it patches the C library.
        let mut process = process.set("UCX_MEM_BISTRO_GRACE_DURATION", "0");
        if *super::VALGRIND {
            // UCP has no registration cache there, and would copy everything.
            process = process.set("UCX_ZCOPY_THRESH", "4k").set("UCX_RNDV_THRESH", "64k");
        }
        Self {
            config: Config::new(2, 2, Profile::V3).reorder(seed()).manual(),
            choices: None,
            process,
            label: String::new(),
        }
    }

    /// Hosts with one NIC each, whose device runs by itself.
    pub fn hosts(count: usize) -> Self {
        Self::new().free_running().fabric(|config| config.hosts = Config::new(count, 1, Profile::V3).hosts)
    }

    pub fn free_running(self) -> Self {
        self.fabric(|config| config.stepping = efa_fabric::Stepping::Automatic)
    }

    pub fn fabric(mut self, change: impl FnOnce(&mut Config)) -> Self {
        change(&mut self.config);
        self
    }

    pub fn profile(mut self, profile: Profile) -> Self {
        self.label += &format!("{profile:x?} ");
        self.fabric(|config| config.hosts.iter_mut().for_each(|host| host.profile = profile))
    }

    pub fn choose(mut self, choices: Choices) -> Self {
        self.label += &format!("{choices:?} ");
        Self { choices: Some(choices), ..self }
    }

    pub fn set(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.label += &format!("{name}={} ", value.as_ref().display());
        Self { process: self.process.set(name, value), ..self }
    }

    pub fn preload(self, libraries: &[PathBuf]) -> Self {
        Self { process: self.process.preload(libraries), ..self }
    }

    pub fn wide(self) -> Self {
        self.set("UCX_SRD_INLINE_SIZE", "max")
    }

    pub fn verbs(self) -> Self {
        self.set("UCX_SRD_DIRECT", "n")
    }

    /// Runs `body` on the direct and the verbs data path.
    pub fn on_both_paths(self, body: fn()) {
        self.clone().run(body);
        self.verbs().run(body);
    }

    /// Runs `body` on each data path and entry width, and on the first device generation.
    pub fn on_every_path(self, body: fn()) {
        self.clone().profile(Profile::V2).on_both_paths(body);
        self.clone().profile(Profile::V4).wide().on_both_paths(body);
        self.profile(Profile::V1_READ).run(body);
    }

    /// Runs `body` in a process on host 0.
    pub fn run(&self, body: fn()) {
        self.output(body);
    }

    /// The same, returning what the processes printed.
    pub fn output(&self, body: fn()) -> String {
        self.try_run(Body::new(body), |body| body.get()()).unwrap_or_else(|failure| panic!("{failure}"))
    }

    pub fn run_with<A: Argument>(&self, argument: A, body: fn(A)) {
        self.try_run(argument, body).unwrap_or_else(|failure| panic!("{failure}"));
    }

    pub(super) fn try_run<A: Argument>(&self, argument: A, body: fn(A)) -> Result<String, String> {
        let is_kind = self.config.hosts.iter().all(|host| host.profile.choices == Choices::KIND);
        let choices = self.choices.or(is_kind.then(usual_choices));
        let config = choices.into_iter().fold(self.config.clone(), Config::choose);
        let fabric = Fabric::create(&config).unwrap();
        let log = tempfile::NamedTempFile::new().unwrap();
        let status = self.process.start(&fabric, Some(log.as_file()), argument, body).wait();
        let (output, violations) = (std::fs::read(log.path()).unwrap(), fabric.violations());
        if status.success() && violations.is_empty() {
            return Ok(String::from_utf8_lossy(&output).into_owned());
        }
        let tail = String::from_utf8_lossy(&output[output.len().saturating_sub(16 << 10)..]);
        Err(format!("{status} with seed {} {}\n{tail}{}", seed(), self.label, violations.join("\n")))
    }
}

/// The fabric that this process is on.
pub fn fabric() -> &'static Fabric {
    static FABRIC: std::sync::LazyLock<Fabric> = std::sync::LazyLock::new(|| Fabric::current().unwrap());
    &FABRIC
}

pub fn this_host() -> usize {
    env::var(efa_fabric::HOST_VARIABLE).unwrap().parse().unwrap()
}

pub fn this_profile() -> Profile {
    fabric().config().hosts[this_host()].profile
}

/// What the whole fabric does during `action`.
pub fn traffic(action: impl FnOnce()) -> Counters {
    let before = fabric().counters();
    action();
    fabric().counters() - before
}

/// A fault that lasts until it is dropped.
#[must_use]
pub struct Disturbance(FaultId);

pub fn disturb(fault: Fault) -> Disturbance {
    Disturbance(fabric().add_fault(fault).unwrap())
}

impl Disturbance {
    pub fn hits(&self) -> u64 {
        fabric().fault_hits(self.0)
    }
}

impl Drop for Disturbance {
    fn drop(&mut self) {
        fabric().remove_fault(self.0);
    }
}
