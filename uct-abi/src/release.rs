//! The UCX releases, told apart by the symbols that they export.

use std::fmt;

use Release::*;

/// The ABI of a UCX release.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs, reason = "each is named for its release")]
pub enum Release {
    V1_18 = 18,
    V1_19,
    V1_20,
    V1_21,
    V1_22,
    V1_23,
}

/// Why the layouts of a UCX could only be guessed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Doubt {
    /// Its version is past the newest known one.
    #[error("UCX {0}.{1} is newer than any that the plugin knows")]
    Newer(u32, u32),
    /// Its version and its symbols are of different releases.
    #[error("it calls itself UCX {0}.{1}, but has the symbols of {2}")]
    Version(u32, u32, Release),
    /// It has, or lacks, a symbol that goes with another order of the tables.
    #[error("it has the symbols of UCX {0}, except for {1}")]
    Symbol(Release, &'static str),
}

/// Neither libuct nor libucs exports a version, so each release is known by a symbol it added.
const MARKERS: [(&str, &[Release]); 6] = [
    ("uct_ep_get_sgl_zcopy", &[V1_23]),
    ("uct_ep_put_sgl_zcopy", &[V1_22, V1_23]),
    ("uct_md_mem_elem_pack", &[V1_21, V1_22, V1_23]),
    ("uct_iface_mem_element_pack", &[V1_20]),
    ("uct_rkey_unpack_v2", &[V1_19, V1_20, V1_21, V1_22, V1_23]),
    ("uct_iface_fill_info_str_buf", &[V1_18, V1_19, V1_20, V1_21, V1_22, V1_23]),
];

/// The other symbols that came or went with a change of layout, and the releases that have them.
const WITNESSES: [(&str, &[Release]); 3] = [
    ("uct_iface_query_v2", &[V1_20, V1_22, V1_23]),
    ("uct_ep_get_device_ep", &[V1_20, V1_21, V1_22, V1_23]),
    ("uct_md_mem_query_v2", &[V1_22, V1_23]),
];

impl Release {
    /// The newest that the plugin knows.
    pub const LATEST: Self = V1_23;

    /// The release nearest to a libuct that has the symbols for which `exports` is true.
    pub fn detect(exports: impl Fn(&str) -> bool) -> Option<Self> {
        MARKERS.into_iter().find(|(marker, _)| exports(marker)).map(|(_, releases)| releases[0])
    }

    /// What speaks against a UCX with these symbols, and this version if it gives one, being this release.
    pub fn doubt(self, exports: impl Fn(&str) -> bool, version: Option<(u32, u32)>) -> Option<Doubt> {
        let odd = |(symbol, releases): &(&str, &[Self])| exports(symbol) != releases.contains(&self);
        match version {
            Some((major, minor)) if (major, minor) > (1, Self::LATEST as u32) => {
                Some(Doubt::Newer(major, minor))
            }
            // A snapshot has the number of the release to come.
            Some((major, minor)) if !(self as u32..=self as u32 + 1).contains(&minor) => {
                Some(Doubt::Version(major, minor, self))
            }
            _ => {
                MARKERS.into_iter().chain(WITNESSES).find(odd).map(|(symbol, _)| Doubt::Symbol(self, symbol))
            }
        }
    }

    /// A mask of all memory types.
    pub fn memory_types(self) -> u64 {
        if self >= V1_21 { (1 << 10) - 1 } else { (1 << 9) - 1 }
    }

    /// Whether `ib` in `UCX_TLS` stands for srd too.
    pub fn counts_srd_as_ib(self) -> bool {
        self >= V1_20
    }

    /// How many of UCP's memory domains the NICs may take, with the rest left for shared memory, TCP and
    /// GPUs. It overruns its tables past 64, and the default address format of 1.18 holds only 32.
    pub fn domains_for_nics(self) -> usize {
        if self >= V1_19 { 48 } else { 24 }
    }

    /// Whether UCP's error handler says so when the application has none.
    pub fn reports_unhandled_errors(self) -> bool {
        self < V1_22
    }
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "1.{}", *self as u8)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SYMBOLS_OF_1_21: [&str; 4] =
        ["uct_iface_fill_info_str_buf", "uct_rkey_unpack_v2", "uct_md_mem_elem_pack", "uct_ep_get_device_ep"];

    fn v1_21(name: &str) -> bool {
        SYMBOLS_OF_1_21.contains(&name)
    }

    #[test]
    fn the_newest_marker_wins_and_none_means_too_old() {
        assert_eq!(Release::detect(v1_21), Some(V1_21));
        assert_eq!(Release::detect(|_| false), None);
    }

    #[test]
    fn a_release_and_an_unchanged_snapshot_are_beyond_doubt() {
        for version in [None, Some((1, 21)), Some((1, 22))] {
            assert_eq!(V1_21.doubt(v1_21, version), None);
        }
    }

    #[test]
    fn a_later_version_or_another_releases_slot_is_doubted() {
        assert_eq!(V1_21.doubt(v1_21, Some((2, 0))), Some(Doubt::Newer(2, 0)));
        assert_eq!(V1_21.doubt(v1_21, Some((1, 23))), Some(Doubt::Version(1, 23, V1_21)));
        let order_of_1_22 = |name: &str| v1_21(name) || name == "uct_iface_query_v2";
        assert_eq!(
            V1_21.doubt(order_of_1_22, Some((1, 22))),
            Some(Doubt::Symbol(V1_21, "uct_iface_query_v2"))
        );
    }
}
