//! Keeps a forked child away from its parent's device. The two share the rings and the command
//! descriptor, so a child's clean-up would destroy the parent's queue pairs.

use std::sync::Once;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

static FORKS: AtomicU32 = AtomicU32::new(0);

/// The process in which something was created.
#[derive(Clone, Copy, Debug)]
pub struct Origin(u32);

impl Origin {
    /// This process.
    pub fn here() -> Self {
        extern "C" fn count_fork() {
            FORKS.fetch_add(1, Relaxed);
        }
        static HOOK: Once = Once::new();
        // SAFETY: the handler is async-signal-safe, and the library is never unloaded.
        HOOK.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(count_fork)) });
        Self(FORKS.load(Relaxed))
    }

    /// Whether this is still that process, and not a child of it.
    #[inline(always)]
    pub fn is_here(self) -> bool {
        self.0 == FORKS.load(Relaxed)
    }
}
