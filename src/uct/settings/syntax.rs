//! The kinds of value that settings take, and how people write them.

use std::ffi::CStr;
use std::time::Duration;

use crate::efa::{InlineSize, ServiceLevel};

/// Stands for no limit. The device's limits are all lower.
const INFINITE: u32 = u32::MAX;

/// A way to write values.
pub trait Syntax {
    type Value;
    /// What `ucx_info -f` shows.
    const HELP: &CStr;

    /// What would do, for the message about a value that does not.
    fn expected() -> String;

    /// Parses text that is trimmed and in lower case.
    fn parse(text: &str) -> Option<Self::Value>;
}

/// Yes or no.
pub struct Switch;

impl Syntax for Switch {
    type Value = bool;
    const HELP: &CStr = c"<y|n>";

    fn expected() -> String {
        "y or n".into()
    }

    fn parse(text: &str) -> Option<bool> {
        match text {
            "y" | "yes" | "on" | "true" | "1" => Some(true),
            "n" | "no" | "off" | "false" | "0" => Some(false),
            _ => None,
        }
    }
}

/// A count or a size in a range. `inf` is `u32::MAX`.
pub struct Number<const LEAST: u32, const MOST: u32 = INFINITE>;

impl<const LEAST: u32, const MOST: u32> Syntax for Number<LEAST, MOST> {
    type Value = u32;
    const HELP: &CStr = c"<number>[k|m], \"inf\" or \"auto\"";

    fn expected() -> String {
        match MOST {
            INFINITE => format!("a whole number of at least {LEAST}, or inf"),
            _ => format!("a whole number from {LEAST} to {MOST}"),
        }
    }

    fn parse(text: &str) -> Option<u32> {
        number(text).filter(|number| (LEAST..=MOST).contains(number))
    }
}

/// A positive count, or none for `inf`.
pub struct Limit;

impl Syntax for Limit {
    type Value = Option<usize>;
    const HELP: &CStr = Number::<1>::HELP;

    fn expected() -> String {
        Number::<1>::expected()
    }

    fn parse(text: &str) -> Option<Option<usize>> {
        Number::<1>::parse(text).map(|limit| (limit != INFINITE).then_some(limit as usize))
    }
}

impl Syntax for Duration {
    type Value = Self;
    const HELP: &CStr = c"<number>[us|ms|s|m] or \"inf\"";

    fn expected() -> String {
        "a time such as 30s or 500ms, or inf".into()
    }

    fn parse(text: &str) -> Option<Self> {
        if text == "inf" {
            return Some(Self::MAX);
        }
        let (amount, unit) = split_unit(text);
        let seconds = match unit {
            "us" => 1e-6,
            "ms" => 1e-3,
            "" | "s" | "sec" => 1.0,
            "m" | "min" => 60.0,
            _ => return None,
        };
        Self::try_from_secs_f64(amount.parse::<f64>().ok()? * seconds).ok()
    }
}

impl Syntax for InlineSize {
    type Value = Self;
    const HELP: &CStr = c"<number>, \"max\" or \"auto\"";

    fn expected() -> String {
        "a number of bytes, max or auto".into()
    }

    fn parse(text: &str) -> Option<Self> {
        if text == "auto" {
            return Some(Self::Standard);
        }
        number(text).map(|bytes| if bytes == INFINITE { Self::Max } else { Self::Bytes(bytes as usize) })
    }
}

impl Syntax for ServiceLevel {
    type Value = Self;
    const HELP: &CStr = c"<number> or \"auto\"";

    fn expected() -> String {
        "8 for low latency, or 0".into()
    }

    /// InfiniBand's other levels are meant for other hardware, and leave an EFA at its default.
    fn parse(text: &str) -> Option<Self> {
        let level = Number::<0, 15>::parse(text)?;
        Some(if level == Self::LowLatency as u32 { Self::LowLatency } else { Self::Default })
    }
}

fn split_unit(value: &str) -> (&str, &str) {
    let (amount, unit) = value.split_at(value.find(|it: char| it.is_alphabetic()).unwrap_or(value.len()));
    (amount.trim_end(), unit)
}

fn number(value: &str) -> Option<u32> {
    if matches!(value, "inf" | "max" | "-1") {
        return Some(INFINITE);
    }
    let (amount, unit) = split_unit(value);
    let shift = match unit {
        "" | "b" => 0,
        "k" | "kb" | "kib" => 10,
        "m" | "mb" | "mib" => 20,
        "g" | "gb" | "gib" => 30,
        _ => return None,
    };
    Some(amount.parse::<u64>().ok()?.saturating_mul(1 << shift).min(u64::from(INFINITE) - 1) as u32)
}
