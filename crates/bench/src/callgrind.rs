//! Runs a column under callgrind, and reads what it counted.

use std::{ffi::OsString, fs, path::Path, process::Command};

use anyhow::{Result, ensure};

use crate::reply::COUNTED_FUNCTION;

/// The command that runs `program`, and leaves its counts in `profile`.
pub fn command(program: &Path, profile: &Path) -> Command {
    let mut output = OsString::from("--callgrind-out-file=");
    output.push(profile);
    let mut command = Command::new("valgrind");
    command.args(["--quiet", "--tool=callgrind", "--dump-instr=yes", "--compress-strings=no"]).arg(output);
    command.arg(format!("--toggle-collect={COUNTED_FUNCTION}")).arg(program);
    // Callgrind counts `rep movsb` once per byte, so keep the copies of glibc and UCX on vector loops.
    let never = 1 << 30;
    let tunables =
        format!("glibc.cpu.x86_rep_movsb_threshold={never}:glibc.cpu.x86_rep_stosb_threshold={never}");
    command.env("GLIBC_TUNABLES", tunables).env("UCX_BUILTIN_MEMCPY_MIN", "inf");
    // UCX's default memory hooks fail under valgrind. UCP would lose its registration cache, and with
    // it the protocols that the timed run uses.
    command.env("UCX_MEM_MMAP_HOOK_MODE", "reloc");
    command
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Instructions {
    pub total: u64,
    /// Those of the plugin's library alone. They depend on neither the C library nor the CPU.
    pub plugin: u64,
}

impl Instructions {
    pub fn read(profile: &Path) -> Result<Self> {
        let counts = Self::parse(&String::from_utf8_lossy(&fs::read(profile)?));
        ensure!(counts.total > 0, "callgrind counted no instruction");
        Ok(counts)
    }

    /// A line of costs is an address, a line number and a count. The one after a call repeats the
    /// callee's.
    fn parse(text: &str) -> Self {
        let (mut counts, mut in_plugin, mut lines) = (Self::default(), false, text.lines());
        while let Some(line) = lines.next() {
            if let Some(object) = line.strip_prefix("ob=") {
                in_plugin = object.contains(srd_launch::PLUGIN);
            } else if line.starts_with("calls=") {
                lines.next();
            } else if line.starts_with(['0', '+', '-', '*']) {
                let count = line.split(' ').nth(2).and_then(|count| count.parse().ok()).unwrap_or(0);
                counts.total += count;
                counts.plugin += if in_plugin { count } else { 0 };
            }
        }
        counts
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_callee_counts_once_and_in_its_own_library() {
        let text = "events: Ir\nob=/x/libuct_srd.so\nfn=send\n0x10 7 5\n+4 * 2\ncob=/lib/libc.so.6\n\
            cfn=memcpy\ncalls=2 0x90 1\n* * 40\n-2 +1 1\n\nob=/lib/libc.so.6\nfn=memcpy\n0x90 1 40\ntotals: 48\n";
        assert_eq!(Instructions::parse(text), Instructions { total: 48, plugin: 8 });
    }
}
