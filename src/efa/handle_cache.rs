//! The address handles of a protection domain, one for each remote device.
//!
//! Duplicates would be one object in the device, and destroying either would abort the requests of
//! both, so handles are shared and counted. Creating or destroying one is a command to the firmware,
//! which may take long. So it happens with the lock released, and holds up only those who want that
//! very handle; and an unused handle is kept in case its peer comes back.
//!
//! All processes on a device draw on one supply, and none can take a handle from another. A domain
//! therefore keeps only a small part of the supply, not for long, and none once it has run out.

use std::collections::BTreeSet;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::error::Problem;
use crate::proto::address::Gid;

/// How long an unused handle is kept, and how long none is after the device has run out.
const KEEP_TIME: Duration = Duration::from_secs(5);
/// A domain keeps at most one in so many of the device's handles unused.
const UNUSED_SHARE: u32 = 8;

enum State {
    /// A thread is creating or destroying it.
    Changing,
    Used {
        number: u16,
        references: usize,
    },
    Unused {
        number: u16,
        expiry: Duration,
    },
}

struct Tables<H> {
    by_gid: FxHashMap<Gid, State>,
    by_number: FxHashMap<u16, (Gid, H)>,
    /// The unused ones, by expiry.
    unused: BTreeSet<(Duration, [u8; 16])>,
    /// How many are being destroyed.
    dying: usize,
    /// Unused ones are kept only while somebody sees to their expiry.
    keepers: usize,
    scarce_until: Duration,
}

type Guard<'a, H> = MutexGuard<'a, Tables<H>>;

/// Handles of type `H`, which dropping destroys.
pub(super) struct HandleCache<H> {
    tables: Mutex<Tables<H>>,
    /// Signalled when a handle stops changing.
    changed: Condvar,
    retired: AtomicU64,
    most_unused: usize,
}

impl<H> HandleCache<H> {
    /// For a device that has `supply` handles.
    pub fn new(supply: u32) -> Self {
        let tables = Tables {
            by_gid: FxHashMap::default(),
            by_number: FxHashMap::default(),
            unused: BTreeSet::new(),
            dying: 0,
            keepers: 0,
            scarce_until: Duration::ZERO,
        };
        let most_unused = (supply / UNUSED_SHARE) as usize;
        Self { tables: Mutex::new(tables), changed: Condvar::new(), retired: AtomicU64::new(0), most_unused }
    }

    fn lock(&self) -> Guard<'_, H> {
        self.tables.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wait_while<'a>(&self, tables: Guard<'a, H>, busy: impl FnMut(&mut Tables<H>) -> bool) -> Guard<'a, H> {
        self.changed.wait_while(tables, busy).unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes a reference to the handle for `gid` and gives its number. If there is none, `create` makes one.
    pub fn acquire(
        &self,
        gid: Gid,
        now: impl Fn() -> Duration,
        create: impl Fn() -> Result<(u16, H), Problem>,
    ) -> Result<u16, Problem> {
        let mut tables =
            self.wait_while(self.lock(), |it| matches!(it.by_gid.get(&gid), Some(State::Changing)));
        if let Some(number) = tables.add_reference(gid) {
            return Ok(number);
        }
        tables.by_gid.insert(gid, State::Changing);
        let result = loop {
            let gone_before = self.retired() - tables.dying as u64;
            drop(tables);
            let result = create();
            tables = self.lock();
            if !result.as_ref().is_err_and(Problem::is_shortage) {
                break result;
            }
            tables.scarce_until = now() + KEEP_TIME;
            tables = self.wait_while(self.destroy_oldest(tables), |it| it.dying > 0);
            if self.retired() == gone_before {
                break result;
            }
        };
        tables.by_gid.remove(&gid);
        self.changed.notify_all();
        let (number, handle) = result?;
        tables.by_gid.insert(gid, State::Used { number, references: 1 });
        tables.by_number.insert(number, (gid, handle));
        Ok(number)
    }

    /// Takes another reference to a handle that the caller has one to.
    pub fn share(&self, gid: Gid) {
        self.lock().add_reference(gid);
    }

    /// Gives up a reference.
    pub fn release(&self, gid: Gid, now: impl Fn() -> Duration) {
        let mut tables = self.lock();
        let Some(State::Used { number, references }) = tables.by_gid.get_mut(&gid) else { return };
        *references -= 1;
        if *references == 0 {
            let (number, now) = (*number, now());
            tables.by_gid.insert(gid, State::Unused { number, expiry: now + KEEP_TIME });
            tables.unused.insert((now + KEEP_TIME, gid.0));
            self.trim(tables, now);
        }
    }

    /// Starts to keep unused handles. The caller sees to it that [`Self::expire`] is called.
    pub fn add_keeper(&self) {
        self.lock().keepers += 1;
    }

    /// Undoes [`Self::add_keeper`].
    pub fn remove_keeper(&self, now: Duration) {
        let mut tables = self.lock();
        tables.keepers -= 1;
        self.trim(tables, now);
    }

    /// Destroys a handle whose time is up. One at most, since the caller has other work. Returns how
    /// long it is until the next one's.
    pub fn expire(&self, now: impl Fn() -> Duration) -> Option<Duration> {
        let mut tables = self.lock();
        if tables.unused.first()?.0 <= now() {
            tables = self.destroy_oldest(tables);
        }
        Some(tables.unused.first()?.0.saturating_sub(now()))
    }

    /// Destroys the unused handles that may not be kept.
    fn trim<'a>(&'a self, mut tables: Guard<'a, H>, now: Duration) {
        while tables.unused.len()
            > if tables.keepers > 0 && now >= tables.scarce_until { self.most_unused } else { 0 }
        {
            tables = self.destroy_oldest(tables);
        }
    }

    /// Destroys the handle that has been unused for longest, if any, with the lock released meanwhile.
    fn destroy_oldest<'a>(&'a self, mut tables: Guard<'a, H>) -> Guard<'a, H> {
        let Some(gid) = tables.unused.pop_first().map(|(_, gid)| Gid(gid)) else { return tables };
        let Some(State::Unused { number, .. }) = tables.by_gid.insert(gid, State::Changing) else {
            unreachable!("only unused handles are listed")
        };
        let handle = tables.by_number.remove(&number);
        self.retired.fetch_add(1, Relaxed);
        tables.dying += 1;
        drop(tables);
        drop(handle);
        tables = self.lock();
        tables.dying -= 1;
        tables.by_gid.remove(&gid);
        self.changed.notify_all();
        tables
    }

    /// Shows `look` the handle that has `number`.
    pub fn inspect<T>(&self, number: u16, look: impl FnOnce(&H) -> T) -> Option<T> {
        self.lock().by_number.get(&number).map(|(_, handle)| look(handle))
    }

    /// The device that the handle with `number` is for.
    pub fn device_of(&self, number: u16) -> Option<Gid> {
        self.lock().by_number.get(&number).map(|&(gid, _)| gid)
    }

    /// How many handles have given up their numbers. While this stays the same, so does a number's meaning.
    #[inline(always)]
    pub fn retired(&self) -> u64 {
        self.retired.load(Relaxed)
    }

    /// How many handles have references.
    pub fn used(&self) -> usize {
        let tables = self.lock();
        tables.by_number.len() - tables.unused.len()
    }
}

impl<H> Tables<H> {
    fn add_reference(&mut self, gid: Gid) -> Option<u16> {
        let state = self.by_gid.get_mut(&gid)?;
        let (number, references) = match *state {
            State::Changing => return None,
            State::Used { number, references } => (number, references + 1),
            State::Unused { number, expiry } => {
                self.unused.remove(&(expiry, gid.0));
                (number, 1)
            }
        };
        *state = State::Used { number, references };
        Some(number)
    }
}

#[cfg(test)]
mod tests;
