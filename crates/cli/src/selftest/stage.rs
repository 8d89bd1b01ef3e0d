//! One side of one stage, in a process of its own.

use std::{process::Command, rc::Rc};

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use serde::{Deserialize, Serialize};

use super::{
    checks::{self, Outcome},
    questions::{self, Finding},
    session::{self, DataPath, Session},
    timing::{self, Timing},
};
use crate::{
    launch::{Link, Srd},
    ucx::UcxOption,
};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub enum Stage {
    DirectNarrow,
    DirectWide,
    VerbsNarrow,
    VerbsWide,
    DirectWideToVerbsNarrow,
    Questions,
    TimePlugin,
    TimeBuiltin,
    TimeUnjoined,
    TimeHinted,
    TimeLowLatency,
    TimeWide,
}

impl Stage {
    pub fn title(self) -> &'static str {
        match self {
            Self::DirectNarrow => "direct path, narrow entries",
            Self::DirectWide => "direct path, wide entries",
            Self::VerbsNarrow => "verbs path, narrow entries",
            Self::VerbsWide => "verbs path, wide entries",
            Self::DirectWideToVerbsNarrow => "direct path to verbs path",
            Self::Questions => "open questions",
            Self::TimePlugin => "plugin",
            Self::TimeBuiltin => "built-in",
            // The plugin with one more setting, which `configure` takes from here.
            Self::TimeUnjoined => "JOIN=n",
            Self::TimeHinted => "PACKET_RATE_HINT=y",
            Self::TimeLowLatency => "SL=8",
            Self::TimeWide => "INLINE_SIZE=max",
        }
    }

    pub fn srd(self) -> Srd {
        if self == Self::TimeBuiltin { Srd::Builtin } else { Srd::Plugin }
    }

    /// Whether a side asks for the direct path, and for wide entries. Timings use the user's settings.
    fn wanted(self, side: u8) -> Option<(bool, bool)> {
        match self {
            Self::DirectNarrow => Some((true, false)),
            Self::DirectWide => Some((true, true)),
            Self::VerbsNarrow => Some((false, false)),
            Self::VerbsWide => Some((false, true)),
            Self::DirectWideToVerbsNarrow => Some((side == 0, side == 0)),
            _ => None,
        }
    }

    pub fn is_timing(self) -> bool {
        self != Self::Questions && self.wanted(0).is_none()
    }

    pub fn configure(self, side: u8, command: &mut Command) {
        if let Some((name, value)) = self.title().split_once('=') {
            command.env(format!("UCX_SRD_{name}"), value);
        }
        if let Some((direct, wide)) = self.wanted(side) {
            command.env("UCX_SRD_INLINE_SIZE", if wide { "max" } else { "32" });
            if direct {
                command.env_remove("UCX_SRD_DIRECT")
            } else {
                command.env("UCX_SRD_DIRECT", "n")
            };
            command.env_remove("UCX_IB_DIRECT");
        }
    }

    /// Why the stage would only repeat another, given the data paths that the sides got.
    fn obstacle(self, paths: &[DataPath]) -> Option<&'static str> {
        let (direct, wide) = self.wanted(0)?;
        let mixed = self == Self::DirectWideToVerbsNarrow;
        if direct && paths.iter().all(|path| path.name != "direct") {
            Some("the device or rdma-core has no direct rings")
        } else if wide && !mixed && paths.iter().all(|path| path.entry_size == 64) {
            Some("the device or rdma-core has no wide entries")
        } else {
            None
        }
    }
}

#[derive(Args)]
pub struct Options {
    stage: Stage,
    #[arg(value_parser = clap::value_parser!(u8).range(0..=1))]
    side: u8,
    #[arg(long)]
    device: Option<String>,
    #[command(flatten)]
    ucx: UcxOption,
}

#[derive(Serialize, Deserialize)]
pub enum Answer {
    Unavailable(String),
    /// The data paths of side 0 and side 1, and the checks.
    Checked(Vec<DataPath>, Vec<Outcome>),
    Asked(Vec<Finding>),
    Timed(Timing),
}

pub fn run(&Options { stage, side, ref device, ref ucx }: &Options) -> Result<Answer> {
    let link = Link::from_standard_input()?;
    let hello = |side| (env!("CARGO_PKG_VERSION").to_owned(), stage, side);
    let same_test = link.exchange(&hello(side), || ())? == hello(1 - side);
    ensure!(same_test, "the other side runs another version of ucx-srd, or has other options");

    ucx.load()?;
    let component = if stage.srd() == Srd::Plugin { "srd" } else { "ib" };
    let device = session::find_device(component, device.as_deref());
    if stage.srd() == Srd::Builtin && !(link.exchange(&device.is_ok(), || ())? && device.is_ok()) {
        return Ok(Answer::Unavailable("this UCX has none for the device".into()));
    }
    if stage == Stage::Questions {
        return questions::ask(device?.md.name(), &link).map(Answer::Asked);
    }
    if stage.is_timing() {
        return Ok(Answer::Timed(timing::run(side, link, &device?.name)?));
    }
    let session = Rc::new(Session::connect(side, &session::open(&device?)?, link)?);

    let ours = DataPath::of(session.iface())?;
    let mut paths = vec![session.exchange(&ours)?];
    paths.insert(side.into(), ours);
    Ok(match stage.obstacle(&paths) {
        Some(reason) => Answer::Unavailable(reason.into()),
        None => Answer::Checked(paths, checks::run(&session)?),
    })
}
