//! The settings: their names, defaults and meanings. A new one is one entry of the list below.

pub mod syntax;

use std::ffi::CStr;
use std::time::Duration;

use self::syntax::{Limit, Number, Switch, Syntax};
use crate::efa::{InlineSize, QueueOptions, ServiceLevel};
use crate::proto::Growth;
use crate::proto::address::{Capabilities, MIN_SEGMENT};

/// The prefixes that a setting answers to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Prefix {
    /// `UCX_SRD_`.
    Srd,
    /// That and `UCX_IB_`, as the built-in transport's settings do.
    SrdOrIb,
}

/// A setting, as `ucx_info -f` shows it.
pub struct Description {
    pub name: &'static str,
    pub prefix: Prefix,
    pub default: &'static str,
    pub syntax: &'static CStr,
    pub doc: &'static str,
}

/// Makes of each entry a [`Key`], its [`Description`], and a field of [`Options`].
macro_rules! settings {
    ($($(#[doc = $doc:literal])+ $prefix:ident $name:ident => $field:ident: $syntax:ty = $default:literal,)*) => {
        /// A setting, by its name without the prefix.
        #[allow(non_camel_case_types, clippy::upper_case_acronyms)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Key { $($name,)* }

        impl Key {
            pub const ALL: &[Self] = &[$(Self::$name,)*];

            pub fn description(self) -> Description {
                match self {
                    $(Self::$name => Description {
                        name: stringify!($name),
                        prefix: Prefix::$prefix,
                        default: $default,
                        syntax: <$syntax>::HELP,
                        doc: concat!($($doc),+).trim_start(),
                    },)*
                }
            }
        }

        /// The parsed settings.
        #[derive(Debug)]
        pub struct Options { $($(#[doc = $doc])+ pub $field: <$syntax as Syntax>::Value,)* }

        impl Options {
            /// Parses the values that `text` gives.
            pub fn parse(text: impl Fn(Key) -> String) -> Result<Self, Invalid> {
                Ok(Self { $($field: read::<$syntax>(Key::$name, text(Key::$name))?,)* })
            }
        }
    };
}

settings! {
    /// Most payload bytes in a work queue entry. auto is 32. More selects wide (128-byte) entries.
    SrdOrIb INLINE_SIZE => inline_size: InlineSize = "auto",
    /// Most bytes in a packet sent, up to the device's limit.
    SrdOrIb SEG_SIZE => segment: Number<{ MIN_SEGMENT as u32 }> = "inf",
    /// Most requests in the send queue, up to the device's limit. One peer gets at most a quarter.
    SrdOrIb TX_QUEUE_LEN => send_depth: Number<1> = "2048",
    /// Most buffers in the receive queue, up to the device's limit.
    SrdOrIb RX_QUEUE_LEN => receive_depth: Number<1> = "1024",
    /// Most send completions to take in one progress call.
    SrdOrIb TX_MAX_POLL => send_poll: Number<1> = "128",
    /// Most packets to take in one progress call.
    SrdOrIb RX_MAX_POLL => receive_poll: Number<1> = "64",
    /// Most send buffers.
    SrdOrIb TX_MAX_BUFS => send_limit: Number<1> = "inf",
    /// Send buffers to allocate at first, and to add at a time.
    SrdOrIb TX_BUFS_GROW => send_step: Number<0, 65536> = "64",
    /// Most receive buffers. At a finite limit, reception stops until the application releases some.
    SrdOrIb RX_MAX_BUFS => receive_limit: Limit = "inf",
    /// Endpoints that UCP may open to one peer. The device spreads packets over paths by itself.
    SrdOrIb NUM_PATHS => paths: Number<1, 255> = "1",
    /// The service level. 8 asks the device for low latency, and any other gives its default.
    SrdOrIb SL => service_level: ServiceLevel = "0",
    /// Drive the device's rings directly where possible. n forces the verbs data path.
    Srd DIRECT => direct: Switch = "y",
    /// Use the device's RDMA read, if it has it.
    Srd RDMA_READ => rdma_read: Switch = "y",
    /// Use the device's RDMA write, if it has it.
    Srd RDMA_WRITE => rdma_write: Switch = "y",
    /// Tell the device that RDMA writes of up to 8 KB come in bursts whose packet rate matters.
    Srd PACKET_RATE_HINT => hint_writes: Switch = "n",
    /// Ask the device for a completion channel, which wakes a sleeping worker. Without one, a timer does.
    Srd COMPLETION_CHANNEL => channel: Switch = "y",
    /// How long RDMA waits for a peer whose device answers, but whose process does not.
    Srd CONNECT_TIMEOUT => connect_timeout: Duration = "inf",
    /// Keep retries, handshakes and atomics moving from a background thread while the application makes no calls.
    Srd BACKGROUND => background: Switch = "y",
    /// Let operations that come faster than the device starts them share a work queue entry.
    Srd JOIN => join: Switch = "y",
}

impl Options {
    pub fn queue(&self) -> QueueOptions {
        let Self {
            inline_size, send_depth, receive_depth, direct, channel, service_level, hint_writes, ..
        } = *self;
        QueueOptions {
            inline_size,
            send_depth,
            receive_depth,
            direct,
            channel,
            service_level,
            hint_writes,
            keep_handles: self.background,
            // Without the thread, a packet that came back would wait for the next call.
            finite_retry: self.background,
        }
    }

    /// The kinds of RDMA that may be used.
    pub fn capabilities(&self) -> Capabilities {
        let mut capabilities = Capabilities::empty();
        capabilities.set(Capabilities::READ, self.rdma_read);
        capabilities.set(Capabilities::WRITE, self.rdma_write);
        capabilities
    }

    pub fn send_buffers(&self) -> Growth {
        // The built-in transport takes 0 for "choose".
        let step = if self.send_step == 0 { 64 } else { self.send_step };
        Growth { step: step as usize, limit: self.send_limit as usize }
    }
}

/// A value that makes no sense.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{} is \"{value}\"; set it to {expected}", variables(*.key))]
pub struct Invalid {
    key: Key,
    value: String,
    expected: String,
}

fn variables(key: Key) -> String {
    match key.description() {
        Description { name, prefix: Prefix::Srd, .. } => format!("UCX_SRD_{name}"),
        Description { name, prefix: Prefix::SrdOrIb, .. } => format!("UCX_SRD_{name} (or UCX_IB_{name})"),
    }
}

/// Parses a value in any letter case. An empty one, or `auto`, is the default.
fn read<S: Syntax>(key: Key, value: String) -> Result<S::Value, Invalid> {
    let parsed = match value.trim().to_lowercase().as_str() {
        "" | "auto" => S::parse(key.description().default),
        given => S::parse(given),
    };
    parsed.ok_or_else(|| Invalid { key, value, expected: S::expected() })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(key: Key, value: &str) -> Result<Options, Invalid> {
        Options::parse(|asked| if asked == key { value.into() } else { String::new() })
    }

    #[test]
    fn spellings_of_one_value_agree() {
        for value in ["8192", "8k", "8K", "8KB", "8 KiB", " 8kb "] {
            assert_eq!(with(Key::SEG_SIZE, value).unwrap().segment, 8192, "{value}");
        }
        for value in ["n", "NO", "Off", "0", "false"] {
            assert!(!with(Key::DIRECT, value).unwrap().direct, "{value}");
        }
        for value in ["1.5", "1500MS", "1.5s"] {
            assert_eq!(
                with(Key::CONNECT_TIMEOUT, value).unwrap().connect_timeout,
                Duration::from_millis(1500)
            );
        }
        assert_eq!(with(Key::INLINE_SIZE, "MAX").unwrap().inline_size, InlineSize::Max);
        assert_eq!(with(Key::RX_MAX_BUFS, "-1").unwrap().receive_limit, None);
        assert_eq!(with(Key::RX_QUEUE_LEN, "Auto").unwrap().receive_depth, 1024);
    }

    #[test]
    fn only_service_level_8_is_special() {
        let level = |value| with(Key::SL, value).map(|options| options.service_level).ok();
        assert_eq!(level("8"), Some(ServiceLevel::LowLatency));
        assert_eq!(["0", "AUTO", "3", "15"].map(level), [Some(ServiceLevel::Default); 4]);
        assert_eq!(["16", "inf", "low"].map(level), [None; 3]);
    }

    #[test]
    fn a_bad_value_is_named_with_what_would_do() {
        for value in ["0", "-5", "1.5k", "12 monkeys", "k"] {
            let expected = format!(
                "UCX_SRD_TX_QUEUE_LEN (or UCX_IB_TX_QUEUE_LEN) is \"{value}\"; set it to a whole number of at least 1, or inf"
            );
            assert_eq!(with(Key::TX_QUEUE_LEN, value).unwrap_err().to_string(), expected);
        }
    }
}
