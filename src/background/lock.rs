//! A lock that costs its owner two additions and a comparison, and its rare visitor a system call.
//!
//! The owner counts itself in, and then looks whether the lock is contested. A visitor marks it as
//! contested, and then looks whether the owner is in. Each side needs a full barrier between its two
//! steps, and `membarrier` lets the visitor pay for both. So at least one sees the other.
//!
//! A visitor that gets in leaves the mark. Until the owner has cleared it, both go by the mutex.

use std::sync::PoisonError;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
#[cfg(not(test))]
use std::sync::{Mutex, atomic::AtomicU32, atomic::AtomicU64};

#[cfg(test)]
use loom::sync::{Mutex, atomic::AtomicU32, atomic::AtomicU64};

const UNCONTESTED: u32 = 0;
const CONTESTED: u32 = 1;
/// This is a forked child's copy.
const FORKED: u32 = 2;
/// More than calls ever nest.
const POLL: u64 = 1 << 24;

#[derive(Default)]
pub struct BiasedLock {
    /// How many of the owner's calls are under way, plus a [`POLL`] for each poll so far. Only the owner changes it.
    calls: AtomicU64,
    /// Changed under the mutex.
    mark: AtomicU32,
    mutex: Mutex<()>,
}

/// How the owner has found the lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Entry {
    AsLeft,
    /// A visitor has had it, and expects to be told of the owner's return.
    Visited,
    /// It belongs to the parent process. The owner is not in.
    Forked,
}

impl BiasedLock {
    /// Lets the owner in, unless that takes [`Self::enter`]. Calls nest. Counting a poll costs nothing more.
    #[inline(always)]
    pub fn try_enter(&self, is_poll: bool) -> bool {
        let entered = self.count_in(if is_poll { 1 + POLL } else { 1 });
        if !entered {
            self.leave();
        }
        entered
    }

    /// Lets the owner in, waiting for a visitor if need be. Calls nest.
    pub fn enter(&self) -> Entry {
        if self.count_in(1) {
            return Entry::AsLeft;
        }
        if self.mark.load(Relaxed) == FORKED {
            self.leave();
            return Entry::Forked;
        }
        let _turn = self.mutex.lock().unwrap_or_else(PoisonError::into_inner);
        if self.mark.swap(UNCONTESTED, Relaxed) == CONTESTED { Entry::Visited } else { Entry::AsLeft }
    }

    #[inline(always)]
    fn count_in(&self, amount: u64) -> bool {
        self.calls.store(self.calls.load(Relaxed).wrapping_add(amount), Relaxed);
        light_barrier();
        self.mark.load(Relaxed) == UNCONTESTED
    }

    /// Ends a call that got in.
    #[inline(always)]
    pub fn leave(&self) {
        self.calls.store(self.calls.load(Relaxed).wrapping_sub(1), Release);
    }

    /// Runs `action` while the owner is kept out, unless the owner is in or wants to be.
    pub fn visit<T>(&self, action: impl FnOnce() -> T) -> Option<T> {
        let _turn = self.mutex.lock().unwrap_or_else(PoisonError::into_inner);
        if !self.calls.load(Relaxed).is_multiple_of(POLL) {
            return None;
        }
        if self.mark.load(Relaxed) == UNCONTESTED {
            self.mark.store(CONTESTED, Relaxed);
            if !heavy_barrier() || !self.calls.load(Acquire).is_multiple_of(POLL) {
                self.mark.store(UNCONTESTED, Relaxed);
                return None;
            }
        }
        Some(action())
    }

    /// How often the owner has polled.
    pub fn polls(&self) -> u64 {
        self.calls.load(Relaxed) / POLL
    }

    /// For the visitor: whether the owner has stayed away since the last visit.
    pub fn is_contested(&self) -> bool {
        self.mark.load(Relaxed) == CONTESTED
    }

    /// Keeps everybody out for good. For a forked child, which has only one thread.
    pub fn mark_forked(&self) {
        self.mark.store(FORKED, Relaxed);
    }
}

#[cfg(not(test))]
#[inline(always)]
fn light_barrier() {
    std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::SeqCst);
}

/// Makes a full barrier of every light one in the process. Returns whether the kernel did.
#[cfg(not(test))]
fn heavy_barrier() -> bool {
    rustix::thread::membarrier(rustix::thread::MembarrierCommand::PrivateExpedited).is_ok()
}

#[cfg(test)]
fn light_barrier() {
    loom::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
}

#[cfg(test)]
fn heavy_barrier() -> bool {
    light_barrier();
    true
}

/// Loom tries every interleaving, and fails if two accesses to the cell are not ordered.
#[cfg(test)]
mod tests {
    use loom::cell::UnsafeCell;
    use loom::sync::Arc;

    use super::*;

    struct Guarded(BiasedLock, UnsafeCell<u32>);

    impl Guarded {
        fn bump(&self) -> u32 {
            // SAFETY: loom checks that nobody else is at the cell.
            self.1.with_mut(|count| unsafe {
                *count += 1;
                *count
            })
        }
    }

    /// Runs `owner`, which returns how often it got in and whether it was told of a visit, against two visits.
    fn against_a_visitor(owner: fn(&Guarded) -> (u32, bool)) {
        loom::model(move || {
            let guarded = Arc::new(Guarded(BiasedLock::default(), UnsafeCell::new(0)));
            let other = guarded.clone();
            let visitor =
                loom::thread::spawn(move || (0..2).filter_map(|_| other.0.visit(|| other.bump())).count());
            let (entries, told) = owner(&guarded);
            let visits = visitor.join().unwrap() as u32;
            let told = (guarded.0.enter() == Entry::Visited) || told;
            assert_eq!((guarded.bump(), told), (entries + visits + 1, visits > 0));
        });
    }

    #[test]
    fn nested_calls_exclude_a_visitor_and_learn_of_it() {
        against_a_visitor(|guarded| {
            let outer = guarded.0.enter();
            guarded.bump();
            assert_eq!(guarded.0.enter(), Entry::AsLeft);
            guarded.0.leave();
            guarded.bump();
            guarded.0.leave();
            (2, outer == Entry::Visited)
        });
    }

    #[test]
    fn calls_that_fall_back_on_the_mutex_exclude_a_visitor() {
        against_a_visitor(|guarded| {
            let mut told = false;
            for _ in 0..2 {
                told |= !guarded.0.try_enter(true) && guarded.0.enter() == Entry::Visited;
                guarded.bump();
                guarded.0.leave();
            }
            (2, told)
        });
    }
}
