//! The name by which an interface shows in `/proc/PID/maps`.
//!
//! It is `ucx-srd RELEASE LAYOUT ADDRESS QP DATA_PATH DEVICE`. Every release keeps the first three
//! words, so that any reader can tell whether it understands the rest.

use std::fmt;

use crate::Snapshot;

const MARK: &str = "ucx-srd";
const RELEASE: &str = env!("CARGO_PKG_VERSION");

/// Where an interface's counters are, and the facts about it that never change.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Label {
    /// The address of the counters in their process.
    pub address: usize,
    /// The number of the interface's queue pair.
    pub qp: u16,
    /// `direct` or `verbs`.
    pub data_path: String,
    /// The device's name.
    pub device: String,
}

/// The label of a plugin whose counters this build cannot read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "its plugin (release {release}) lays out its counters differently from this ucx-srd (release {RELEASE}); \
     use the ucx-srd that came with that plugin"
)]
pub struct Foreign {
    release: String,
}

/// A hash (FNV-1a) of the counters' names and order, so that it changes whenever they do.
fn layout() -> String {
    let fields = format!("{:?}", Snapshot::default());
    let step = |hash: u32, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
    format!("{:08x}", fields.bytes().fold(0x811c_9dc5, step))
}

impl fmt::Display for Label {
    fn fmt(&self, output: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { address, qp, data_path, device } = self;
        write!(output, "{MARK} {RELEASE} {} {address:x} {qp} {data_path} {device}", layout())
    }
}

impl Label {
    /// Reads the name of a mapping. Gives nothing if it is no label at all.
    pub fn parse(name: &str) -> Option<Result<Self, Foreign>> {
        let (release, rest) = name.strip_prefix(MARK)?.strip_prefix(' ')?.split_once(' ')?;
        let label = || {
            let mut words = rest.splitn(5, ' ');
            words.next().filter(|&word| word == layout())?;
            Some(Self {
                address: usize::from_str_radix(words.next()?, 16).ok()?,
                qp: words.next()?.parse().ok()?,
                data_path: words.next()?.into(),
                device: words.next()?.into(),
            })
        };
        Some(label().ok_or_else(|| Foreign { release: release.escape_debug().to_string() }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn label() -> Label {
        Label { address: 0x7f12_3456_7890, qp: 65535, data_path: "direct".into(), device: "an efa".into() }
    }

    #[test]
    fn a_label_is_read_back() {
        assert_eq!(Label::parse(&label().to_string()), Some(Ok(label())));
    }

    #[test]
    fn other_names_are_no_labels() {
        for name in ["", "ucx-srd", "ucx-srd-fabric 1 2", "jit cache 1"] {
            assert_eq!(Label::parse(name), None, "{name}");
        }
    }

    #[test]
    fn another_layout_is_refused_and_another_release_alone_is_not() {
        let later = label().to_string().replacen(RELEASE, "9.9.9", 1);
        assert_eq!(Label::parse(&later), Some(Ok(label())));
        for name in [&later.replacen(&layout(), "00000000", 1), "ucx-srd 9.9.9 anything"] {
            assert_eq!(Label::parse(name), Some(Err(Foreign { release: "9.9.9".into() })), "{name}");
        }
    }
}
