//! The settings: their names, defaults and syntax.

use std::ffi::CStr;
use std::ops::RangeInclusive;
use std::time::Duration;

use crate::efa::{InlineSize, Wishes};
use crate::proto::Growth;
use crate::proto::address::{Capabilities, MIN_SEGMENT};

/// A setting, as `ucx_info -f` shows it.
pub struct Key {
    pub name: &'static CStr,
    pub default: &'static CStr,
    pub syntax: &'static CStr,
    pub doc: &'static CStr,
}

const NUMBER: &CStr = c"<number>[k|m], \"inf\" or \"auto\"";
const SWITCH: &CStr = c"<y|n>";

const fn key(name: &'static CStr, default: &'static CStr, syntax: &'static CStr, doc: &'static CStr) -> Key {
    Key { name, default, syntax, doc }
}

/// How many of the first [`KEYS`] also answer to `UCX_IB_`.
pub const SHARED_KEYS: usize = 10;

pub const KEYS: [Key; 14] = [
    key(
        c"INLINE_SIZE",
        c"auto",
        c"<number>, \"max\" or \"auto\"",
        c"Most payload bytes in a work queue entry. auto is 32. More selects wide (128-byte) entries.",
    ),
    key(c"SEG_SIZE", c"inf", NUMBER, c"Most bytes in a packet sent, up to the device's limit."),
    key(c"TX_QUEUE_LEN", c"256", NUMBER, c"Most requests in the send queue, up to the device's limit."),
    key(c"RX_QUEUE_LEN", c"1024", NUMBER, c"Most buffers in the receive queue, up to the device's limit."),
    key(c"TX_MAX_POLL", c"128", NUMBER, c"Most send completions to take in one progress call."),
    key(c"RX_MAX_POLL", c"64", NUMBER, c"Most packets to take in one progress call."),
    key(c"TX_MAX_BUFS", c"inf", NUMBER, c"Most send buffers."),
    key(c"TX_BUFS_GROW", c"64", NUMBER, c"Send buffers to allocate at first, and to add at a time."),
    key(
        c"RX_MAX_BUFS",
        c"inf",
        NUMBER,
        c"Most receive buffers. At a finite limit, reception stops until the application releases some.",
    ),
    key(c"NUM_PATHS", c"1", NUMBER, c"Endpoints that UCP may open to one peer. The device spreads packets over paths by itself."),
    key(c"DIRECT", c"y", SWITCH, c"Drive the device's rings directly where possible. n forces the verbs data path."),
    key(c"RDMA_READ", c"y", SWITCH, c"Use the device's RDMA read, if it has it."),
    key(c"RDMA_WRITE", c"y", SWITCH, c"Use the device's RDMA write, if it has it."),
    key(
        c"CONNECT_TIMEOUT",
        c"inf",
        c"<number>[us|ms|s|m] or \"inf\"",
        c"How long RDMA waits for a peer whose device answers, but whose process has not called progress yet.",
    ),
];

/// A value that makes no sense.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("UCX_SRD_{name}{alias} is \"{value}\"; set it to {expected}")]
pub struct Invalid {
    name: String,
    alias: String,
    value: String,
    expected: String,
}

/// The parsed settings.
#[derive(Debug)]
pub struct Options {
    pub wishes: Wishes,
    pub segment: u16,
    pub send_poll: u32,
    pub receive_poll: u32,
    pub send_buffers: Growth,
    pub receive_limit: Option<usize>,
    pub paths: u32,
    pub capabilities: Capabilities,
    pub connect_timeout: Duration,
}

/// Stands for no limit. The device's limits are all lower.
const INFINITE: u32 = u32::MAX;

impl Options {
    /// Parses the values that `text` gives by name.
    pub fn parse(text: impl Fn(&CStr) -> String) -> Result<Self, Invalid> {
        let reader = Reader(text);
        let positive = |name| reader.number(name, 1..=INFINITE);
        let mut capabilities = Capabilities::empty();
        capabilities.set(Capabilities::READ, reader.switch(c"RDMA_READ")?);
        capabilities.set(Capabilities::WRITE, reader.switch(c"RDMA_WRITE")?);
        // The built-in transport takes 0 for "choose".
        let step = match reader.number(c"TX_BUFS_GROW", 0..=1 << 16)? {
            0 => 64,
            step => step,
        };
        Ok(Self {
            wishes: Wishes {
                inline_size: reader.read(c"INLINE_SIZE", "a number of bytes, max or auto", |value| {
                    match value {
                        "auto" => Some(InlineSize::Standard),
                        _ => number(value).map(|it| {
                            if it == INFINITE { InlineSize::Max } else { InlineSize::Bytes(it as usize) }
                        }),
                    }
                })?,
                send_depth: positive(c"TX_QUEUE_LEN")?,
                receive_depth: positive(c"RX_QUEUE_LEN")?,
                direct: reader.switch(c"DIRECT")?,
            },
            segment: reader.number(c"SEG_SIZE", MIN_SEGMENT.into()..=INFINITE)?.min(u16::MAX.into()) as u16,
            send_poll: positive(c"TX_MAX_POLL")?,
            receive_poll: positive(c"RX_MAX_POLL")?,
            send_buffers: Growth { step: step as usize, limit: positive(c"TX_MAX_BUFS")? as usize },
            receive_limit: Some(positive(c"RX_MAX_BUFS")?)
                .filter(|&limit| limit != INFINITE)
                .map(|limit| limit as usize),
            paths: reader.number(c"NUM_PATHS", 1..=255)?,
            capabilities,
            connect_timeout: reader.read(
                c"CONNECT_TIMEOUT",
                "a time such as 30s or 500ms, or inf",
                duration,
            )?,
        })
    }
}

struct Reader<F>(F);

impl<F: Fn(&CStr) -> String> Reader<F> {
    /// Parses a value in lower case. An empty one, or `auto`, is the default.
    fn read<T>(&self, name: &CStr, expected: &str, parse: impl Fn(&str) -> Option<T>) -> Result<T, Invalid> {
        let index = KEYS.iter().position(|key| key.name == name).expect("the setting is listed");
        let value = self.0(name);
        let parsed = match value.trim().to_lowercase().as_str() {
            "" | "auto" => parse(&KEYS[index].default.to_string_lossy()),
            given => parse(given),
        };
        let name = name.to_string_lossy().into_owned();
        let alias = if index < SHARED_KEYS { format!(" (or UCX_IB_{name})") } else { String::new() };
        parsed.ok_or_else(|| Invalid { name, alias, value, expected: expected.into() })
    }

    fn number(&self, name: &CStr, range: RangeInclusive<u32>) -> Result<u32, Invalid> {
        let expected = match range.clone().into_inner() {
            (least, INFINITE) => format!("a whole number of at least {least}, or inf"),
            (least, most) => format!("a whole number from {least} to {most}"),
        };
        self.read(name, &expected, |value| number(value).filter(|number| range.contains(number)))
    }

    fn switch(&self, name: &CStr) -> Result<bool, Invalid> {
        self.read(name, "y or n", |value| match value {
            "y" | "yes" | "on" | "true" | "1" => Some(true),
            "n" | "no" | "off" | "false" | "0" => Some(false),
            _ => None,
        })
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

fn duration(value: &str) -> Option<Duration> {
    if value == "inf" {
        return Some(Duration::MAX);
    }
    let (amount, unit) = split_unit(value);
    let seconds = match unit {
        "us" => 1e-6,
        "ms" => 1e-3,
        "" | "s" | "sec" => 1.0,
        "m" | "min" => 60.0,
        _ => return None,
    };
    Duration::try_from_secs_f64(amount.parse::<f64>().ok()? * seconds).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(name: &CStr, value: &str) -> Result<Options, Invalid> {
        Options::parse(|asked| if asked == name { value.into() } else { String::new() })
    }

    #[test]
    fn spellings_of_one_value_agree() {
        for value in ["8192", "8k", "8K", "8KB", "8 KiB", " 8kb "] {
            assert_eq!(with(c"SEG_SIZE", value).unwrap().segment, 8192, "{value}");
        }
        for value in ["n", "NO", "Off", "0", "false"] {
            assert!(!with(c"DIRECT", value).unwrap().wishes.direct, "{value}");
        }
        for value in ["1.5", "1500MS", "1.5s"] {
            assert_eq!(with(c"CONNECT_TIMEOUT", value).unwrap().connect_timeout, Duration::from_millis(1500));
        }
        assert_eq!(with(c"INLINE_SIZE", "MAX").unwrap().wishes.inline_size, InlineSize::Max);
        assert_eq!(with(c"RX_MAX_BUFS", "-1").unwrap().receive_limit, None);
        assert_eq!(with(c"RX_QUEUE_LEN", "Auto").unwrap().wishes.receive_depth, 1024);
    }

    #[test]
    fn a_bad_value_is_named_with_what_would_do() {
        for value in ["0", "-5", "1.5k", "12 monkeys", "k"] {
            let expected = format!(
                "UCX_SRD_TX_QUEUE_LEN (or UCX_IB_TX_QUEUE_LEN) is \"{value}\"; set it to a whole number of at least 1, or inf"
            );
            assert_eq!(with(c"TX_QUEUE_LEN", value).unwrap_err().to_string(), expected);
        }
    }
}
