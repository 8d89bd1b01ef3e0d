//! Which NICs UCP is offered, within its limits on memory domains.

use std::collections::BTreeSet;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use once_cell::sync::OnceCell;

use super::environment::Environment;
use super::rdma_core;
use crate::efa::{self, Device};

/// UCP's default for the domains that it takes from one component. It reads that setting before it
/// loads a plugin, so further NICs are listed by a second component.
const DOMAINS_PER_COMPONENT: usize = 16;

/// The host's EFAs.
#[derive(Default)]
pub struct Nics {
    /// UCP sizes an array by one listing and fills it by the next, so the list must not change.
    names: OnceCell<Vec<String>>,
    /// How often they have been listed, which UCP does anew for each context.
    listings: AtomicUsize,
    offers: Mutex<Vec<Offer>>,
}

/// A domain that offers the transport.
struct Offer {
    device: Weak<Device>,
    /// The listing that it was opened after.
    listing: usize,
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

    /// Lists those of the first component, or of the second.
    pub fn list(&self, component: usize, environment: &Environment) -> &[String] {
        self.listings.fetch_add(usize::from(component == 0), Relaxed);
        let names = self.names();
        let one_limit = environment.limits_domains || environment.shares_nics();
        let (first, rest) =
            names.split_at_checked(DOMAINS_PER_COMPONENT).filter(|_| !one_limit).unwrap_or((names, &[]));
        [first, rest][component]
    }

    /// Whether UCP has room for a domain on `device`, even if `ib` opens every NIC. UCP closes a
    /// domain that the user has not selected before it opens the next, so those take no room.
    pub fn offer(&self, device: &Arc<Device>, environment: &Environment) -> bool {
        let room =
            environment.room.saturating_sub(if environment.shares_nics() { self.names().len() } else { 0 });
        let mut offers = self.offers();
        let devices = offers.iter().filter_map(|offer| offer.device.upgrade());
        let in_use: BTreeSet<_> = devices.map(|device| device.info.name.clone()).collect();
        let fits = in_use.len() < room || in_use.contains(&device.info.name);
        offers.extend(
            fits.then(|| Offer { device: Arc::downgrade(device), listing: self.listings.load(Relaxed) }),
        );
        fits
    }

    /// How many are on offer to the context that has opened `device`.
    pub fn in_context_of(&self, device: &Arc<Device>) -> usize {
        let offers = self.offers();
        let own = offers.iter().find(|offer| offer.device.as_ptr() == Arc::as_ptr(device));
        own.map_or(0, |own| offers.iter().filter(|offer| offer.listing == own.listing).count())
    }

    fn offers(&self) -> MutexGuard<'_, Vec<Offer>> {
        let mut offers = self.offers.lock().unwrap_or_else(PoisonError::into_inner);
        offers.retain(|offer| offer.device.strong_count() > 0);
        offers
    }
}
