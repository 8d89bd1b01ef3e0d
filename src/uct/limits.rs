//! The limits that an interface advertises and enforces.

use super::costs::Costs;
use super::md::Domain;
use crate::proto::Settings;
use crate::proto::wire::{FOOTER_OVERHEAD, max_message};

/// The longest `put_short`. Above this a copy costs more than UCP's request and completion do.
const MAX_SHORT_PUT: usize = 1024;
/// The longest `am_zcopy` header.
const MAX_HEADER: usize = 4096;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub message: usize,
    /// Most bytes in `am_zcopy`.
    pub zero_copy: usize,
    pub header: usize,
    pub short_put: usize,
    pub segment: u16,
    pub rdma: usize,
    pub paths: u32,
    pub costs: Costs,
}

impl Limits {
    pub fn new(domain: &Domain, settings: &Settings, paths: u32) -> Self {
        let (info, segment) = (&domain.device.info, usize::from(settings.segment));
        let message = max_message(settings.segment);
        Self {
            message,
            zero_copy: message - FOOTER_OVERHEAD,
            header: (message - FOOTER_OVERHEAD).min(MAX_HEADER),
            short_put: segment.min(MAX_SHORT_PUT),
            segment: settings.segment,
            rdma: info.max_rdma as usize,
            paths,
            costs: Costs::new(domain, message),
        }
    }
}
