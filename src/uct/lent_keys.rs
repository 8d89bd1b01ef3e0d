//! Keeps a local key until the requests that name it have ended.
//!
//! An application should not deregister memory that is in flight. If it does, a device may stop the
//! queue pair, which would cost every other endpoint its RDMA. Any thread may deregister, and none
//! but the owner may borrow a core, so the slots are read as the counters are: the kernel copies them.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use slab::Slab;

use super::published::copy_from;
use crate::efa::Alarm;
use crate::proto::KeyView;

/// The longest wait, since a dead peer or a stalled one can keep a request for much longer.
const PATIENCE: Duration = Duration::from_secs(1);
/// After a wait in vain there is none for so long, so that many regions do not each take a second.
const RESPITE: Duration = Duration::from_secs(10);

/// The interfaces of a memory domain.
#[derive(Default)]
pub struct LentKeys(Mutex<State>);

#[derive(Default)]
struct State {
    interfaces: Slab<(KeyView, Option<Arc<Alarm>>)>,
    gave_up: Option<Instant>,
}

/// An interface's place among them, until this is dropped.
pub struct Borrower(Arc<LentKeys>, usize);

impl LentKeys {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `alarm` brings the background thread to the interface, if it has one.
    pub fn add(self: &Arc<Self>, keys: KeyView, alarm: Option<Arc<Alarm>>) -> Borrower {
        Borrower(self.clone(), self.lock().interfaces.insert((keys, alarm)))
    }

    /// Waits until no request names `key`. That takes someone who polls: an owner, or the background thread.
    pub fn wait_for(&self, key: u32) {
        let start = Instant::now();
        let mut state = self.lock();
        if state.gave_up.is_some_and(|time| time.elapsed() < RESPITE) {
            return;
        }
        while let Some((_, (_, alarm))) = state.interfaces.iter().find(|(_, it)| it.0.names(key, copy_from)) {
            alarm.iter().for_each(|alarm| alarm.set_no_later(Duration::ZERO));
            if start.elapsed() > PATIENCE {
                state.gave_up = Some(Instant::now());
                return;
            }
            drop(state);
            std::thread::yield_now();
            state = self.lock();
        }
    }
}

impl Drop for Borrower {
    fn drop(&mut self) {
        self.0.lock().interfaces.remove(self.1);
    }
}
