//! Runs a child so that signals and the exit status pass through as if this process were not there.

use std::{
    io,
    os::{
        fd::AsFd,
        unix::process::{CommandExt, ExitStatusExt},
    },
    process::{Command, ExitCode, ExitStatus},
};

use nix::{
    libc::SI_KERNEL,
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::{
        prctl,
        signal::{self, SigHandler, SigSet, SigmaskHow, Signal},
        signalfd::{SfdFlags, SignalFd},
    },
    unistd::Pid,
};

/// Holds back the signals that would end this process before it has cleaned up.
pub struct Supervisor {
    signals: SignalFd,
    inherited_mask: SigSet,
}

impl Supervisor {
    pub fn new() -> io::Result<Self> {
        use Signal::*;
        let held = SigSet::from_iter([
            SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGABRT, SIGXCPU,
        ]);
        // Were SIGCHLD ignored, the child's status would be lost.
        restore_default(SIGCHLD)?;
        let inherited_mask = held.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        Ok(Self { signals: SignalFd::with_flags(&held, SfdFlags::SFD_CLOEXEC)?, inherited_mask })
    }

    pub fn run(&self, command: &mut Command) -> io::Result<ExitStatus> {
        // What came before the child was there, the child raises itself, and so never starts the command.
        let (mask, early) = (self.inherited_mask, self.take_pending()?);
        let before_exec = move || {
            prctl::set_pdeathsig(Signal::SIGKILL)?;
            mask.thread_set_mask()?;
            Ok(early.iter().try_for_each(|&signal| signal::raise(signal))?)
        };
        // SAFETY: the closure only makes system calls, and neither allocates nor takes a lock.
        let mut child = unsafe { command.pre_exec(before_exec) }.spawn()?;
        let pid = Pid::from_raw(child.id() as i32);
        self.take_pending()?.into_iter().try_for_each(|signal| signal::kill(pid, signal))?;
        loop {
            if let Some(status) = child.try_wait()? {
                return Ok(status);
            }
            let Some(received) = self.signals.read_signal()? else { continue };
            let signal = Signal::try_from(received.ssi_signo as i32)?;
            // The terminal sends these two to the child as well.
            let typed = received.ssi_code == SI_KERNEL && matches!(signal, Signal::SIGINT | Signal::SIGQUIT);
            if signal != Signal::SIGCHLD && !typed {
                signal::kill(pid, signal)?;
            }
        }
    }

    /// The signals for the command that have arrived so far.
    fn take_pending(&self) -> io::Result<Vec<Signal>> {
        let mut pending = Vec::new();
        while poll(&mut [PollFd::new(self.signals.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO)? > 0 {
            let Some(received) = self.signals.read_signal()? else { break };
            pending.push(Signal::try_from(received.ssi_signo as i32)?);
        }
        pending.retain(|&signal| signal != Signal::SIGCHLD);
        Ok(pending)
    }
}

/// Says why a command did not start, and gives the exit code that a shell would.
pub fn not_started(command: &Command, error: &io::Error) -> ExitCode {
    complain!("cannot start {}: {error}", command.get_program().display());
    ExitCode::from(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 })
}

/// Dies of the signal that ended the child, or else gives its exit code.
pub fn end_like(status: ExitStatus) -> ExitCode {
    let Some(number) = status.signal() else { return ExitCode::from(status.code().unwrap_or(1) as u8) };
    if let Ok(signal) = Signal::try_from(number) {
        // A core file of this process would replace the child's.
        let _ = prctl::set_dumpable(false);
        let _ = restore_default(signal);
        let _ = SigSet::from(signal).thread_unblock();
        let _ = signal::raise(signal);
    }
    ExitCode::from(128 + number as u8)
}

fn restore_default(signal: Signal) -> nix::Result<()> {
    // SAFETY: the default action runs no code of ours, and the old handler is not used.
    unsafe { signal::signal(signal, SigHandler::SigDfl) }.map(drop)
}
