//! Every subcommand, with an output that takes nothing.

use std::{fs::File, io, os::unix::process::ExitStatusExt, process::Stdio};

use nix::libc::SIGPIPE;

use crate::{Installation, expect};

/// Each way in which the program prints something of its own.
const PRINTING: &[&str] = &[
    "--help",
    "--version",
    "run --help",
    "env",
    "doctor --sim",
    "doctor --sim --json",
    "selftest --sim",
    "stat --interval 0.01",
    "stat --interval 0.01 --json",
    "stat --interval 0.01 --watch",
    "stat --prometheus",
];

fn closed_pipe() -> Stdio {
    let (_, writer) = io::pipe().unwrap();
    writer.into()
}

fn full_device() -> Stdio {
    File::options().write(true).open("/dev/full").unwrap().into()
}

#[test]
fn no_subcommand_is_left_out() {
    let help = expect(&mut Installation::new().command("--help"), 0);
    let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let names: Vec<_> = listed.map_while(|line| line.split_whitespace().next()).collect();
    assert!(names.contains(&"doctor"), "{help}");
    for name in names.into_iter().filter(|&name| name != "help") {
        assert!(PRINTING.iter().any(|words| words.starts_with(name)), "add `{name}` to PRINTING");
    }
}

#[test]
fn a_closed_pipe_ends_it_quietly() {
    let here = Installation::new();
    for words in PRINTING {
        let output = here.with_ucx(words).stdout(closed_pipe()).output().unwrap();
        let complaint = String::from_utf8_lossy(&output.stderr);
        assert_eq!((output.status.signal(), &*complaint), (Some(SIGPIPE), ""), "{words}");
        here.assert_nothing_is_left();
    }
}

#[test]
fn a_full_output_is_an_error() {
    let here = Installation::new();
    for words in PRINTING {
        let output = here.with_ucx(words).stdout(full_device()).output().unwrap();
        let complaint = String::from_utf8_lossy(&output.stderr);
        let expected = "ucx-srd: cannot write to standard output: No space left on device (os error 28)\n";
        assert_eq!((output.status.code(), &*complaint), (Some(1), expected), "{words}");
        here.assert_nothing_is_left();
    }
}

#[test]
fn the_exit_code_survives_when_nothing_can_be_said() {
    let here = Installation::new();
    for (words, code) in [
        ("doctor --sim", 1),
        ("--no-such-option", 2),
        ("run absent", 127),
        ("run --sim --counters true", 125),
    ] {
        expect(here.with_ucx(words).stdout(full_device()).stderr(full_device()), code);
    }
    expect(here.command("stat 0").stderr(closed_pipe()), 1);
    here.assert_nothing_is_left();
}
