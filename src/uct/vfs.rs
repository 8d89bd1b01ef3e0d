//! An interface's settings and counters, as files in UCX's virtual file system and in the log.

use std::ffi::{CString, c_void};

use srd_counters::Snapshot;
use uct_abi::sys::*;

use super::common::Common;
use super::published::Published;
use super::status::guard;

/// Names and current values. Any thread may ask.
fn facts(common: &Common) -> Vec<(&'static str, String)> {
    let plan = &common.plan;
    let numbers = [
        ("inline_size", plan.inline_size as u64),
        ("entry_size", plan.entry_size() as u64),
        ("segment_size", common.limits.segment.into()),
        ("tx_queue_len", plan.send_depth.into()),
        ("rx_queue_len", plan.receive_depth.into()),
        ("service_level", plan.service_level as u64),
        ("packet_rate_hint", plan.hint_writes.into()),
        ("qp_number", common.address.identity.qp.into()),
        ("address_handles", common.device.address_handles() as u64),
    ];
    let counters = common.counters.get().and_then(Published::read).map(|counters| report(&counters));
    let numbers = numbers.into_iter().chain(counters.into_iter().flatten());
    let numbers = numbers.map(|(name, value)| (name, value.to_string()));
    [("data_path", common.data_path.into())].into_iter().chain(numbers).collect()
}

fn report(counters: &Snapshot) -> [(&'static str, u64); 8] {
    [
        ("wqes", counters.entries()),
        ("inline_wqes", counters.inline_entries()),
        ("doorbells", counters.doorbells()),
        ("reordered", counters.reordered),
        ("dropped", counters.dropped),
        ("retries", counters.retries),
        ("peer_errors", counters.peer_errors),
        ("peers", counters.connections + counters.streams),
    ]
}

/// All of them on one line.
pub fn describe(common: &Common) -> String {
    facts(common).iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(" ")
}

/// Adds the files. UCX calls this again from time to time, and ignores those that exist.
pub unsafe extern "C" fn refresh(iface: uct_iface_h) {
    // SAFETY: UCX passes our interface, and removes its files before closing it.
    guard((), || unsafe {
        let common = Common::of(iface);
        for (index, (name, _)) in facts(common).into_iter().enumerate() {
            let name = CString::new(name).unwrap_or_default();
            let add = common.host.functions.ucs_vfs_obj_add_ro_file;
            add(iface.cast(), Some(read), iface.cast(), index as u64, c"srd/%s".as_ptr(), name.as_ptr());
        }
    });
}

unsafe extern "C" fn read(_: *mut c_void, output: *mut ucs_string_buffer_t, iface: *mut c_void, index: u64) {
    // SAFETY: the last two arguments are those that `refresh` gave, and the format takes one string.
    guard((), || unsafe {
        let common = Common::of(iface.cast());
        let value = CString::new(facts(common).swap_remove(index as usize).1).unwrap_or_default();
        (common.host.functions.ucs_string_buffer_appendf)(output, c"%s\n".as_ptr(), value.as_ptr());
    });
}
