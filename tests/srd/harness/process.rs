//! Child processes. Each is this test binary again, told which function to run.

use super::{Link, expect_quiet_log, fabric};
use efa_fabric::Fabric;
use serde::{Serialize, de::DeserializeOwned};
use srd_launch::{Running, Srd};
use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::process::{Command, ExitStatus};
use std::sync::LazyLock;
use std::{env, fs::File, mem};

const BODY_VARIABLE: &str = "SRD_TEST_BODY";
const ENTRY_TEST: &str = "harness::process::a_child_that_panics_fails_its_test";

/// Whether the children run under valgrind.
pub static VALGRIND: LazyLock<bool> = LazyLock::new(|| env::var_os("SRD_TEST_VALGRIND").is_some());

/// A repeat count, cut down under valgrind.
pub fn scaled(count: usize) -> usize {
    if *VALGRIND { count.div_ceil(50) } else { count }
}

/// What can be passed to a child.
pub trait Argument: Serialize + DeserializeOwned {}
impl<T: Serialize + DeserializeOwned> Argument for T {}

pub fn plugin() -> PathBuf {
    srd_launch::library(srd_launch::PLUGIN).unwrap()
}

/// Where the children find UCX and rdma-core.
pub fn library_path() -> OsString {
    env::var_os("SRD_TEST_LIBRARY_PATH").unwrap_or(ucx_client::BUILD_LIBRARY_PATH.into())
}

/// How to start a process on the fabric.
#[derive(Clone)]
pub struct Process {
    host: usize,
    env: Vec<(OsString, OsString)>,
    preload: Vec<PathBuf>,
}

impl Process {
    /// A process with the plugin preloaded. It inherits the settings of the one that starts it.
    pub fn on(host: usize) -> Self {
        Self { host, env: Vec::new(), preload: vec![plugin()] }
    }

    pub fn set(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.env.push((name.into(), value.as_ref().into()));
        self
    }

    /// Preloads these instead of the plugin.
    pub fn preload(self, libraries: &[PathBuf]) -> Self {
        Self { preload: libraries.to_vec(), ..self }
    }

    /// Starts `body` in another process of this test. It reaches its parent by `Link::parent`.
    pub fn spawn(&self, body: fn()) -> Peer {
        self.spawn_with(Body::new(body), |body| body.get()())
    }

    pub fn spawn_with<A: Argument>(&self, argument: A, body: fn(A)) -> Peer {
        self.start(fabric(), None, argument, body)
    }

    /// Starts a process. One with its own `output` is the first of a test, and inherits no UCX setting.
    pub(super) fn start<A: Argument>(
        &self,
        fabric: &Fabric,
        output: Option<&File>,
        argument: A,
        body: fn(A),
    ) -> Peer {
        let mut command = Command::new(env::current_exe().unwrap());
        if *VALGRIND {
            command = Command::new("valgrind");
            command.args(["--quiet", "--error-exitcode=99", "--fair-sched=yes", "--leak-check=full"]);
            command.args(["--show-leak-kinds=definite", "--errors-for-leak-kinds=definite"]);
            command.args(["--soname-synonyms=somalloc=nouserintercepts", "--read-inline-info=no"]);
            command.arg(concat!("--suppressions=", env!("CARGO_MANIFEST_DIR"), "/tests/valgrind.supp"));
            command.arg(env::current_exe().unwrap());
        }
        if let Some(output) = output {
            for (name, _) in env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"UCX_")) {
                command.env_remove(name);
            }
            command.stdout(output.try_clone().unwrap()).stderr(output.try_clone().unwrap());
            command.env("LD_LIBRARY_PATH", library_path());
        }
        let task: Task = (Body::new(call::<A>), serde_json::to_string(&(Body::new(body), argument)).unwrap());
        command.args(["--exact", ENTRY_TEST, "--nocapture", "--quiet"]);
        command.env(BODY_VARIABLE, serde_json::to_string(&task).unwrap());
        command.env_remove("LD_PRELOAD").envs(self.env.iter().cloned());
        self.preload.iter().for_each(|library| srd_launch::preload(&mut command, library).unwrap());
        srd_launch::load_into(&mut command, Srd::Inherited, Some((fabric, self.host))).unwrap();
        let (child, link) = Running::linked(command).unwrap();
        Peer { child, link: Link(link) }
    }
}

/// A running child, killed when dropped.
pub struct Peer {
    child: Running,
    link: Link,
}

impl Peer {
    pub fn kill(self) {}

    /// Hangs up, and keeps this process's workers going until the child has passed.
    pub fn join(mut self) {
        self.link.0.hang_up();
        super::until("a peer exits", || self.child.has_ended());
        let status = self.wait();
        assert!(status.success(), "a peer failed: {status}");
    }

    pub(super) fn wait(self) -> ExitStatus {
        self.child.finish().unwrap().0
    }
}

impl std::ops::Deref for Peer {
    type Target = Link;

    fn deref(&self) -> &Link {
        &self.link
    }
}

/// A function's place in this binary, which is the same in every process.
fn offset(function: *const ()) -> usize {
    static ORIGIN: u8 = 0;
    (function as usize).wrapping_sub(&raw const ORIGIN as usize)
}

fn function_at(place: usize) -> *const () {
    place.wrapping_sub(offset(std::ptr::null())) as *const ()
}

/// A function of this binary, as an argument. `F` is a function pointer type.
#[derive(Serialize, serde::Deserialize)]
pub(super) struct Body<F>(usize, std::marker::PhantomData<F>);

impl<F: Copy> Body<F> {
    pub(super) fn new(function: F) -> Self {
        // SAFETY: a function pointer is an address.
        Self(offset(unsafe { mem::transmute_copy(&function) }), Default::default())
    }

    pub(super) fn get(self) -> F {
        // SAFETY: `new` took the place of such a function, in this same binary.
        unsafe { mem::transmute_copy(&function_at(self.0)) }
    }
}

/// What a child is told: a function, and the text that it takes.
type Task = (Body<fn(&str)>, String);

fn call<A: Argument>(text: &str) {
    let (body, argument): (Body<fn(A)>, A) = serde_json::from_str(text).unwrap();
    body.get()(argument);
}

fn run_as_child(task: &str) {
    unsafe extern "C" {
        static stdout: *mut libc::FILE;
    }
    // SAFETY: these only arrange that UCX prints whole lines, and that the child dies with its parent
    // or if it hangs.
    unsafe {
        libc::setvbuf(stdout, std::ptr::null_mut(), libc::_IOLBF, 0);
        libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
        libc::alarm(4 * super::patience().as_secs() as u32);
    }
    // Exit at once, so that no cleanup hides the first failure.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        // SAFETY: it has no preconditions.
        unsafe { libc::_exit(101) }
    }));
    let (call, text): Task = serde_json::from_str(task).unwrap();
    let _log = ucx_client::log::Capture::start(true).unwrap();
    call.get()(&text);
    expect_quiet_log();
    let left = fabric().queue_pairs().iter().filter(|qp| qp.pid == std::process::id()).count();
    assert_eq!(left, 0, "queue pairs were left open");
}

/// Also the entry point of every child.
#[test]
fn a_child_that_panics_fails_its_test() {
    if let Ok(task) = env::var(BODY_VARIABLE) {
        return run_as_child(&task);
    }
    let failure = super::Setup::new().try_run(7, |number| panic!("the argument is {number}")).unwrap_err();
    assert!(failure.contains("the argument is 7"), "{failure}");
}
