//! The registered memory on which peers may run atomic operations. The device has none, so the CPU
//! carries them out, after the checks that the device makes for RDMA.

use std::ops::Range;
use std::ptr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{OnceLock, PoisonError, RwLock};

use rustc_hash::FxHashMap;

use crate::proto::atomic::{Atomic, Denial, Operator, Width};

/// Whether the CPU can reach the memory of a region.
#[derive(Debug, Default)]
pub(super) struct Reach(OnceLock<bool>);

impl Reach {
    /// A dmabuf is taken to be a GPU's. Of any other memory the kernel is asked, when first needed.
    pub fn new(is_dmabuf: bool) -> Self {
        Self(if is_dmabuf { false.into() } else { OnceLock::new() })
    }

    /// `address` is in the region.
    #[inline]
    pub fn is_host_memory(&self, address: u64) -> bool {
        *self.0.get_or_init(|| {
            let now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
            let wait = libc::FUTEX_WAIT | libc::FUTEX_PRIVATE_FLAG;
            // SAFETY: the kernel only reads the word, and reports a fault instead of raising it.
            let result =
                unsafe { libc::syscall(libc::SYS_futex, address & !3, wait, 0x5eed_f00d, &raw const now) };
            result == 0 || std::io::Error::last_os_error().raw_os_error() != Some(libc::EFAULT)
        })
    }
}

struct Exposed {
    range: Range<u64>,
    writable: bool,
    reach: Reach,
}

/// By remote key. An operation holds the lock, so its region cannot be withdrawn under it.
#[derive(Default)]
pub(super) struct Exposure(RwLock<FxHashMap<u32, Exposed>>);

impl Exposure {
    /// # Safety
    /// Peers may change `range`, if it is `writable`, until it is withdrawn.
    pub unsafe fn add(&self, key: u32, range: Range<u64>, writable: bool, reach: Reach) {
        self.0
            .write()
            .unwrap_or_else(PoisonError::into_inner)
            .insert(key, Exposed { range, writable, reach });
    }

    pub fn withdraw(&self, key: u32) {
        self.0.write().unwrap_or_else(PoisonError::into_inner).remove(&key);
    }

    /// Returns the value from before.
    pub fn apply(&self, atomic: &Atomic) -> Result<u64, Denial> {
        let regions = self.0.read().unwrap_or_else(PoisonError::into_inner);
        let region = regions.get(&atomic.remote.key).ok_or(Denial::Key)?;
        let (address, size) = (atomic.remote.address, atomic.width as u64);
        if !region.range.contains(&address) || region.range.end - address < size {
            return Err(Denial::Range);
        } else if !address.is_multiple_of(size) {
            return Err(Denial::Alignment);
        } else if !region.writable {
            return Err(Denial::ReadOnly);
        } else if !region.reach.is_host_memory(address) {
            return Err(Denial::DeviceMemory);
        }
        macro_rules! apply {
            ($cell:ty, $integer:ty) => {{
                // SAFETY: the word is aligned and in writable host memory, which its owner has opened to peers.
                let cell = unsafe { <$cell>::from_ptr(ptr::with_exposed_provenance_mut(address as usize)) };
                let operand = atomic.operand as $integer;
                match atomic.operator {
                    Operator::Add => cell.fetch_add(operand, SeqCst),
                    Operator::And => cell.fetch_and(operand, SeqCst),
                    Operator::Or => cell.fetch_or(operand, SeqCst),
                    Operator::Xor => cell.fetch_xor(operand, SeqCst),
                    Operator::Swap => cell.swap(operand, SeqCst),
                    Operator::CompareSwap => {
                        let (Ok(before) | Err(before)) = cell.compare_exchange(atomic.compare as $integer, operand, SeqCst, SeqCst);
                        before
                    }
                }
            }};
        }
        Ok(match atomic.width {
            Width::Bits32 => apply!(AtomicU32, u32).into(),
            Width::Bits64 => apply!(AtomicU64, u64),
        })
    }
}
