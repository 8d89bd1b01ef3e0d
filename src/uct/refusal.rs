//! Tells the user of a peer that the plugin cannot reach.

use std::collections::VecDeque;
use std::mem::{Discriminant, discriminant};
use std::sync::{Mutex, MutexGuard, PoisonError};

use uct_abi::sys::*;

use super::common::Common;
use super::log;
use crate::proto::address::{Address, Features, Gid, Unreachable};
use crate::rate_limit::Topic;

/// More devices than one worker's address lists.
const RECENT_DEVICES: usize = 64;

struct History {
    warned: Vec<Discriminant<Unreachable>>,
    /// The latest devices that have both the plugin and the built-in srd on them.
    with_both: VecDeque<Gid>,
}

fn history() -> MutexGuard<'static, History> {
    static HISTORY: Mutex<History> = Mutex::new(History { warned: Vec::new(), with_both: VecDeque::new() });
    HISTORY.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Notes a peer whose built-in srd UCP is about to ask after too. Refusing that loses nothing.
pub fn note_peer(peer: &Address) {
    if peer.features.contains(Features::BUILT_IN) {
        let recent = &mut history().with_both;
        recent.truncate(RECENT_DEVICES - 1);
        recent.push_front(peer.identity.gid);
    }
}

/// Logs why the peer with this device address is refused. UCP may go on to TCP and say nothing, so
/// the first time that a reason comes up in the process, it is a warning.
pub fn explain(common: &Common, reason: Unreachable, device: &[u8]) {
    let has_built_in = common.address.features.contains(Features::BUILT_IN);
    let mut history = history();
    // The built-in's address holds the second half of the GID.
    let names = |gid: &Gid| device.windows(8).any(|part| part == &gid.0[8..]);
    if reason == Unreachable::Foreign && (has_built_in || history.with_both.iter().any(names)) {
        return;
    }
    let is_news = common.caller.is_ucp && !history.warned.contains(&discriminant(&reason));
    history.warned.extend(is_news.then_some(discriminant(&reason)));
    drop(history);
    let (name, level) =
        (&common.device.info.name, if is_news { UCS_LOG_LEVEL_WARN } else { UCS_LOG_LEVEL_DIAG });
    log::limited(
        &common.errors,
        Topic::Unreachable,
        level,
        format_args!("{name}: a peer is unreachable: {reason}"),
    );
}
