//! The UCX releases, told apart by the symbols that they export.

use std::fmt;

/// The ABI of a UCX release. A snapshot between two has the earlier one's.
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

impl Release {
    /// The newest that the plugin knows.
    pub const LATEST: Self = Self::V1_23;

    /// Neither libuct nor libucs exports a version, so each release is known by a symbol it added.
    const MARKERS: [(Self, &str); 6] = [
        (Self::V1_23, "uct_ep_get_sgl_zcopy"),
        (Self::V1_22, "uct_ep_put_sgl_zcopy"),
        (Self::V1_21, "uct_md_mem_elem_pack"),
        (Self::V1_20, "uct_iface_mem_element_pack"),
        (Self::V1_19, "uct_rkey_unpack_v2"),
        (Self::V1_18, "uct_iface_fill_info_str_buf"),
    ];

    /// The release of a libuct that has the symbols for which `exports` is true.
    pub fn detect(exports: impl Fn(&str) -> bool) -> Option<Self> {
        Self::MARKERS.into_iter().find(|(_, marker)| exports(marker)).map(|(release, _)| release)
    }

    /// A mask of all memory types.
    pub fn memory_types(self) -> u64 {
        if self >= Self::V1_21 { (1 << 10) - 1 } else { (1 << 9) - 1 }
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

    #[test]
    fn the_newest_marker_wins_and_none_means_too_old() {
        let v1_21 = ["uct_iface_fill_info_str_buf", "uct_rkey_unpack_v2", "uct_md_mem_elem_pack"];
        assert_eq!(Release::detect(|name| v1_21.contains(&name)), Some(Release::V1_21));
        assert_eq!(Release::detect(|_| false), None);
    }
}
