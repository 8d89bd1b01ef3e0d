//! The settings that hold for the whole process, UCP's among them, and what follows from them.

use std::ffi::CStr;

use uct_abi::Host;
use uct_abi::config::Key;

use super::settings::syntax::{Number, Syntax};

/// The default of `UCX_SEG_SIZE`.
const UCP_SEGMENT: u32 = 8192;

pub const PREFIX: &CStr = c"SRD_";

const BUILTIN: Key = Key {
    name: c"BUILTIN",
    default: c"replace",
    syntax: c"<replace|keep>",
    doc: c"What becomes of UCX's built-in srd. With keep, it serves the peers that do not have the plugin.",
};

const UNKNOWN_UCX: Key = Key {
    name: c"UNKNOWN_UCX",
    default: c"refuse",
    syntax: c"<refuse|try>",
    doc: c"Whether the plugin joins a UCX whose layouts it can only guess. Read from the environment alone.",
};

/// The plugin's own keys. Each takes its default or one other word.
pub const KEYS: [Key; 2] = [BUILTIN, UNKNOWN_UCX];

/// A value that is neither of a key's two.
#[derive(Debug, thiserror::Error)]
#[error("UCX_SRD_{name} is \"{value}\"; set it to {default} or {other}")]
pub struct Invalid {
    name: String,
    value: String,
    default: String,
    other: &'static str,
}

/// Whether `value` is `other`, and not the default of `key`.
fn chooses(key: &Key, value: String, other: &'static str) -> Result<bool, Invalid> {
    let [name, default] = [key.name, key.default].map(|text| text.to_string_lossy().into_owned());
    match value.trim().to_lowercase().as_str() {
        word if word == other => Ok(true),
        word if ["", "auto", &default].contains(&word) => Ok(false),
        _ => Err(Invalid { name, value, default, other }),
    }
}

/// Whether the user wants the plugin in a UCX that it does not know. No function of that UCX is called.
pub fn tries_unknown_ucx() -> Result<bool, Invalid> {
    let value = std::env::var_os("UCX_SRD_UNKNOWN_UCX").unwrap_or_default();
    chooses(&UNKNOWN_UCX, value.to_string_lossy().into_owned(), "try")
}

/// What the environment and UCX's files say. A program's `ucp_config_modify` is out of sight.
pub struct Environment {
    /// The built-in srd stays beside the plugin.
    pub keeps_built_in: bool,
    /// `ud_verbs` stays on the EFAs.
    pub keeps_datagrams: bool,
    /// UCP may use a transport that maps a peer's memory.
    pub shares_memory: bool,
    /// `UCX_MAX_COMPONENT_MDS` is set.
    pub limits_domains: bool,
    /// The most memory domains on all NICs.
    pub room: usize,
    /// Bytes in each of UCP's own registered buffers.
    pub ucp_segment: usize,
}

impl Environment {
    pub fn read(host: &Host) -> Result<Self, Invalid> {
        let of_ucp =
            |name| host.setting(c"", &Key { name, default: c"", syntax: c"", doc: c"" }).unwrap_or_default();
        let transports = Transports(of_ucp(c"TLS"));
        let srd = if host.release.counts_srd_as_ib() { &["srd", "ib"][..] } else { &["srd"] };
        Ok(Self {
            keeps_built_in: chooses(&BUILTIN, host.setting(PREFIX, &BUILTIN).unwrap_or_default(), "keep")?,
            keeps_datagrams: !transports.select(srd) || transports.ask_for(&["ud", "ud_v", "ud_verbs"]),
            shares_memory: ["posix", "sysv", "xpmem"]
                .iter()
                .any(|name| transports.select(&[name, "sm", "shm", "mm"])),
            ucp_segment: Number::<128>::parse(&of_ucp(c"SEG_SIZE").trim().to_lowercase())
                .unwrap_or(UCP_SEGMENT) as usize,
            room: host.release.domains_for_nics(),
            limits_domains: !of_ucp(c"MAX_COMPONENT_MDS").is_empty(),
        })
    }

    /// Whether the `ib` component may open the NICs too.
    pub fn shares_nics(&self) -> bool {
        self.keeps_built_in || self.keeps_datagrams
    }
}

/// A value of `UCX_TLS`.
struct Transports(String);

impl Transports {
    fn entries(&self) -> impl Iterator<Item = &str> {
        self.0.trim_start_matches('^').split(',').map(|entry| entry.trim_start_matches('\\'))
    }

    /// Whether UCP may send data on the transport that goes by these names.
    fn select(&self, names: &[&str]) -> bool {
        let listed = self.entries().any(|entry| names.contains(&entry));
        ["", "all"].contains(&self.0.as_str()) || listed != self.0.starts_with('^')
    }

    /// Whether it is named as wanted, if only to set up connections.
    fn ask_for(&self, names: &[&str]) -> bool {
        !self.0.starts_with('^')
            && self.entries().any(|entry| names.contains(&entry.trim_end_matches(":aux")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_selects_as_ucp_does() {
        for (list, selected, asked_for) in [
            ("", true, false),
            ("all", true, false),
            ("sm,ud", true, true),
            ("\\ud_verbs", true, true),
            ("srd,ud:aux", false, true),
            ("srd,cuda", false, false),
            ("^tcp", true, false),
            ("^tcp,ud", false, false),
        ] {
            let (transports, names) = (Transports(list.into()), ["ud", "ud_verbs"]);
            assert_eq!(
                (transports.select(&names), transports.ask_for(&names)),
                (selected, asked_for),
                "{list}"
            );
        }
    }

    #[test]
    fn a_word_is_taken_in_any_case_and_a_wrong_one_is_named() {
        let keeps =
            |value: &str| chooses(&BUILTIN, value.into(), "keep").map_err(|invalid| invalid.to_string());
        assert_eq!([" Keep", "REPLACE", ""].map(keeps), [Ok(true), Ok(false), Ok(false)]);
        assert_eq!(keeps("y").unwrap_err(), "UCX_SRD_BUILTIN is \"y\"; set it to replace or keep");
    }
}
