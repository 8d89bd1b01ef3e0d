//! `ucx-srd` as its users meet it: installed in a prefix, with a bare environment.

mod application;
mod doctor;
mod env;
mod output;
mod run;
mod selftest;
mod sim;
mod stat;

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Command, Output},
};

use tempfile::TempDir;

/// A prefix with the program and both libraries, which is also the user's home and `$TMPDIR`.
struct Installation(TempDir);

impl Installation {
    fn new() -> Self {
        Self::named("prefix")
    }

    fn named(name: &str) -> Self {
        let this =
            Self(tempfile::Builder::new().prefix(name).tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
        for directory in ["bin", "lib", "tmp"] {
            fs::create_dir(this.path(directory)).unwrap();
        }
        fs::hard_link(env!("CARGO_BIN_EXE_ucx-srd"), this.path("bin/ucx-srd")).unwrap();
        for library in ["libuct_srd.so", "libefa_sim.so"] {
            let built = std::env::current_exe().unwrap().with_file_name(library);
            fs::hard_link(built, this.path("lib").join(library)).unwrap();
        }
        this
    }

    fn path(&self, relative: &str) -> PathBuf {
        self.0.path().canonicalize().unwrap().join(relative)
    }

    /// The program with these words as its arguments.
    fn command(&self, words: &str) -> Command {
        let mut command = Command::new(self.path("bin/ucx-srd"));
        command.args(words.split_whitespace()).current_dir(self.0.path()).env_clear();
        command.env("PATH", "/usr/bin:/bin").env("HOME", self.0.path()).env("TMPDIR", self.path("tmp"));
        command
    }

    /// The same, with the UCX of the build.
    fn with_ucx(&self, words: &str) -> Command {
        let mut command = self.command(words);
        command.env("LD_LIBRARY_PATH", ucx_client::BUILD_LIBRARY_PATH);
        command
    }

    #[track_caller]
    fn assert_nothing_is_left(&self) {
        let left: Vec<_> = fs::read_dir(self.path("tmp")).unwrap().collect();
        assert!(left.is_empty(), "{left:?}");
    }
}

/// Checks the exit code, and gives standard output and standard error as one text.
#[track_caller]
fn text_of(output: Output, code: i32) -> String {
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert_eq!(output.status.code(), Some(code), "{text}");
    text
}

#[track_caller]
fn expect(command: &mut Command, code: i32) -> String {
    text_of(command.output().unwrap(), code)
}

#[track_caller]
fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "`{part}` is not in:\n{text}");
}

fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}
