//! Which NICs UCP is offered, within its limits on memory domains.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use once_cell::sync::OnceCell;

use super::environment::Environment;
use super::rdma_core;
use crate::efa::{self, Device};

/// UCP's default for the domains that it takes from one component. It reads that setting before it
/// loads a plugin, so further NICs are listed by a second component.
const DOMAINS_PER_COMPONENT: usize = 16;
/// UCP overruns its tables past 64 domains. The rest are left for shared memory, TCP and GPUs.
const DOMAINS_FOR_NICS: usize = 48;

/// The host's EFAs.
#[derive(Default)]
pub struct Nics {
    /// UCP sizes an array by one listing and fills it by the next, so the list must not change.
    names: OnceCell<Vec<String>>,
    /// The devices of the domains that offer the transport.
    offered: Mutex<Vec<Weak<Device>>>,
}

impl Nics {
    pub fn names(&self) -> &[String] {
        let list = || {
            let devices = rdma_core::library()
                .map(efa::devices)
                .inspect_err(|problem| tracing::debug!("{problem}"))
                .unwrap_or_default();
            if devices.is_empty() { Err(()) } else { Ok(devices.into_iter().map(|it| it.name).collect()) }
        };
        self.names.get_or_try_init(list).map_or(&[], Vec::as_slice)
    }

    /// Those of the first component, and those of the second.
    pub fn by_component(&self, environment: &Environment) -> [&[String]; 2] {
        let names = self.names();
        let one_limit = environment.limits_domains || environment.shares_nics();
        names.split_at_checked(DOMAINS_PER_COMPONENT).filter(|_| !one_limit).unwrap_or((names, &[])).into()
    }

    /// Whether UCP has room for a domain on `device`, even if `ib` opens every NIC. UCP closes a
    /// domain that the user has not selected before it opens the next, so those take no room.
    pub fn offer(&self, device: &Arc<Device>, environment: &Environment) -> bool {
        let room =
            DOMAINS_FOR_NICS.saturating_sub(if environment.shares_nics() { self.names().len() } else { 0 });
        let mut offered = self.offered();
        let in_use = distinct(&offered);
        let fits = in_use.len() < room || in_use.contains(&device.info.name);
        offered.extend(fits.then(|| Arc::downgrade(device)));
        fits
    }

    /// How many are on offer.
    pub fn in_use(&self) -> usize {
        distinct(&self.offered()).len()
    }

    fn offered(&self) -> MutexGuard<'_, Vec<Weak<Device>>> {
        let mut offered = self.offered.lock().unwrap_or_else(PoisonError::into_inner);
        offered.retain(|device| device.strong_count() > 0);
        offered
    }
}

fn distinct(devices: &[Weak<Device>]) -> BTreeSet<String> {
    devices.iter().filter_map(Weak::upgrade).map(|device| device.info.name.clone()).collect()
}
