//! What UCX and the plugin say, asked from inside a process that has loaded them.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use clap::Args;
use serde::{Deserialize, Serialize};
use ucx_client::{
    Buffer, sys, ucp,
    uct::{self, Device, Iface, IfaceParams, Worker},
};

use crate::{
    selftest::session::DataPath,
    ucx::{UcxOption, mapped},
};

const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Args)]
pub struct Options {
    /// Open each device of the plugin, and send a message through UCP.
    #[arg(long)]
    open: bool,
    #[command(flatten)]
    ucx: UcxOption,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Library {
    pub version: String,
    pub path: PathBuf,
}

/// Which transport answers to the name `srd`.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Selected {
    Plugin,
    Builtin,
    /// As with `UCX_SRD_BUILTIN=keep`.
    Both,
    #[default]
    None,
}

/// What the plugin makes of one NIC.
#[derive(Clone, Serialize, Deserialize)]
pub struct Interface {
    #[serde(flatten)]
    pub data_path: DataPath,
    pub max_inline_size: u32,
    pub max_packet_payload: usize,
    pub capabilities: Vec<String>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Findings {
    pub ucx: Option<Library>,
    pub rdma_core: Option<Library>,
    pub plugin: Option<PathBuf>,
    pub plugin_registered: bool,
    pub selected: Selected,
    /// By the name of the NIC.
    pub interfaces: BTreeMap<String, Result<Interface, String>>,
    /// The transport that carried a message as if between hosts, or why none did.
    pub between_hosts: Option<Result<String, String>>,
}

pub fn run(options: &Options) -> Result<Findings> {
    options.ucx.load()?;
    let (major, minor, patch) = ucx_client::version()?;
    let (devices, builtin): (Vec<_>, Vec<_>) =
        uct::devices("srd")?.into_iter().partition(|device| device.md.component().name == "srd");
    let selected = match (devices.is_empty(), builtin.is_empty()) {
        (false, true) => Selected::Plugin,
        (true, false) => Selected::Builtin,
        (false, false) => Selected::Both,
        (true, true) => Selected::None,
    };
    let mut findings = Findings {
        ucx: mapped("libucp").map(|path| Library { version: format!("{major}.{minor}.{patch}"), path }),
        rdma_core: mapped("libefa").map(rdma_core),
        plugin: mapped("libuct_srd"),
        plugin_registered: uct::components()?.iter().any(|component| component.name == "srd"),
        selected,
        ..Findings::default()
    };
    if options.open && !devices.is_empty() {
        let describe =
            |device: &Device| (device.md.name().into(), interface(device).map_err(|error| error.to_string()));
        findings.interfaces = devices.iter().map(describe).collect();
        if findings.interfaces.values().all(Result::is_ok) {
            findings.between_hosts = Some(send_to_self().map_err(|error| error.to_string()));
        }
    }
    Ok(findings)
}

/// The file is named `libefa.so.1.ABI.RELEASE.PATCH`.
fn rdma_core(path: PathBuf) -> Library {
    let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    Library { version: name.splitn(5, '.').nth(4).unwrap_or("unknown").into(), path }
}

fn interface(device: &Device) -> Result<Interface> {
    let open = |settings| Iface::open(&Worker::new()?, device, &IfaceParams::with(settings));
    let (data_path, attr) = open(&[]).map(|iface| (DataPath::of(&iface), iface.attr()))?;
    let widest = DataPath::of(&open(&[("SRD_INLINE_SIZE", "max")])?)?;
    let offers = |flag| attr.cap.flags & flag != 0;
    let capabilities = [
        ("send", offers(sys::UCT_IFACE_FLAG_AM_BCOPY)),
        ("read", offers(sys::UCT_IFACE_FLAG_GET_ZCOPY)),
        ("write", offers(sys::UCT_IFACE_FLAG_PUT_ZCOPY)),
        ("wide entries", widest.entry_size > 64),
        ("events", attr.cap.event_flags & sys::UCT_IFACE_FLAG_EVENT_FD != 0),
        ("dmabuf", device.md.attr().cap.flags & u64::from(sys::UCT_MD_FLAG_REG_DMABUF) != 0),
    ];
    Ok(Interface {
        data_path: data_path?,
        max_inline_size: widest.inline_size,
        max_packet_payload: attr.cap.am.max_bcopy,
        capabilities: capabilities.iter().filter(|(_, has)| *has).map(|&(name, _)| name.into()).collect(),
    })
}

/// Takes the route of an application, with the user's settings, and gives the transport that UCP chose.
fn send_to_self() -> Result<String> {
    let only_the_network = [("SELF_DEVICES", ""), ("SHM_DEVICES", "")];
    let worker = ucp::Worker::new(&ucp::Context::new(sys::UCP_FEATURE_TAG, &only_the_network)?)?;
    let ep = worker.connect(&worker.address()?, ucp::ErrorMode::Peer)?;
    let start = Instant::now();
    let finish = |request: ucp::Request| {
        while !request.is_done() {
            ensure!(start.elapsed() < PATIENCE, "nothing arrived within {PATIENCE:?}");
            if worker.progress() == 0 {
                thread::yield_now();
            }
        }
        Ok(request.status().check("a request")?)
    };
    let (sent, received) = (Buffer::from_bytes(b"doctor"), Buffer::new(6));
    let receive = worker.tag_recv(received.all(), 0, 0);
    finish(ep.tag_send_sync(sent.all(), 0))?;
    finish(receive)?;
    ensure!(sent.to_vec() == received.to_vec(), "it arrived corrupt");
    // Without RMA among the features, messages take the first lane.
    let (transport, _) = ep.lanes()?.into_iter().next().context("the endpoint has no lane")?;
    finish(ep.close(false))?;
    Ok(transport)
}
