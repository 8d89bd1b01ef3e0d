//! Makes UCP choose, and reads its choices back from what it prints.

use crate::harness::*;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};

const NEXT: &str = "=== next endpoint";
const ALL_FEATURES: u32 = FEATURES | sys::UCP_FEATURE_AMO32 | sys::UCP_FEATURE_AMO64;

/// A job's shape, for which one pair of processes is started.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    pub transports: Option<String>,
    pub profile: Profile,
    pub nics: usize,
    pub between_hosts: bool,
    /// Ranks a node, and whether errors are handled, for each endpoint to look at.
    pub endpoints: Vec<(u32, bool)>,
}

/// How UCP moves the bytes of an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    Short,
    Copy,
    ZeroCopy,
    Rendezvous,
    /// A put, a get or a rendezvous by way of messages.
    Emulation,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Protocol {
    pub method: Method,
    /// The transport of each lane that it uses, in the order of their names.
    pub transports: Vec<String>,
}

/// An operation's protocols, by the size that each starts at.
pub type Table = BTreeMap<usize, Protocol>;

/// What UCP has chosen for one endpoint.
#[derive(Debug, Default)]
pub struct Choices {
    /// The transports in each role, such as `am` or `rma_bw`.
    pub lanes: BTreeMap<String, Vec<String>>,
    /// The components behind the lanes that are called srd.
    pub providers: BTreeSet<String>,
    /// By names such as `tag_send(multi)`.
    pub tables: BTreeMap<String, Table>,
}

impl Choices {
    pub fn protocol(&self, operation: &str, size: usize) -> &Protocol {
        self.tables[operation].range(..=size).next_back().unwrap().1
    }

    /// The size from which an operation goes by rendezvous.
    pub fn rendezvous(&self, operation: &str) -> usize {
        let mut table = self.tables[operation].iter();
        table
            .find(|(_, protocol)| protocol.method == Method::Rendezvous)
            .map_or(usize::MAX, |(&size, _)| size)
    }

    fn parse(output: &str) -> Self {
        let (mut choices, mut operation) = (Self::default(), None);
        for line in output.lines() {
            if let Some((_, lane)) = line.split_once(" lane[").filter(|_| line.starts_with('#')) {
                choices.add_lane(lane);
            } else if let Some((_, title)) = line.split_once(" by ucp_") {
                // The tables for an active message's flags are much like its own.
                operation = title
                    .split(' ')
                    .next()
                    .filter(|_| !title.contains(" flag"))
                    .map(|it| it.replace('*', ""));
            } else if let [_, range, method, lanes, _] =
                line.split('|').map(str::trim).collect::<Vec<_>>()[..]
                && let Some(operation) = &operation
                && let Some(start) = parse_size(range.split("..").next().unwrap())
            {
                choices
                    .tables
                    .entry(operation.clone())
                    .or_default()
                    .insert(start, parse_protocol(method, lanes));
            }
        }
        choices
    }

    /// Takes the rest of `lane[0]:  5:srd/efa_0:1.0 md[4] -> md[4]/srd/sysdev[0] seg 8192 rma_bw#0 am`.
    fn add_lane(&mut self, text: &str) {
        let (local, remote) = text.split_once("-> ").unwrap();
        let transport = local.split('/').next().unwrap().rsplit(':').next().unwrap();
        if transport == "srd" {
            self.providers.insert(remote.split('/').nth(1).unwrap().into());
        }
        let roles = remote.split_whitespace().skip(1).map(|word| word.split('#').next().unwrap());
        for role in roles.filter(|&word| word != "seg" && word.parse::<u64>().is_err()) {
            let transports = self.lanes.entry(role.into()).or_default();
            transports.push(transport.into());
            transports.sort();
        }
    }
}

fn parse_size(text: &str) -> Option<usize> {
    let shift = 10 * "KMG".find(text.chars().last()?).map_or(0, |index| index + 1);
    Some(text.trim_end_matches(['K', 'M', 'G']).parse::<usize>().ok()? << shift)
}

fn parse_protocol(description: &str, lanes: &str) -> Protocol {
    let methods = [
        ("rendezvous zero-copy read", Method::Rendezvous),
        ("rendezvous copy from mapped", Method::Rendezvous),
        ("rendezvous", Method::Emulation),
        ("emulation", Method::Emulation),
        ("short", Method::Short),
        ("zero-copy", Method::ZeroCopy),
        ("copy", Method::Copy),
    ];
    let method = methods.into_iter().find(|(word, _)| description.contains(word)).expect(description).1;
    let lanes = lanes.split_whitespace().filter_map(|word| word.split_once('/'));
    let mut transports: Vec<_> = lanes.map(|(transport, _)| transport.to_owned()).collect();
    transports.sort();
    Protocol { method, transports }
}

/// UCP's choices for each endpoint of the job, with the plugin or without.
pub fn observe(job: &Job, with_plugin: bool) -> Vec<Choices> {
    let setup =
        Setup::hosts(2).profile(job.profile).set("UCX_IB_RX_QUEUE_LEN", "64").set("UCX_PROTO_INFO", "y");
    let setup = setup.fabric(|config| config.hosts.iter_mut().for_each(|host| host.nics = job.nics));
    let setup = setup.set("UCX_WARN_UNUSED_ENV_VARS", "n").set("UCX_LOG_LEVEL", "warn");
    // This list comes from `ucx-srd run --require`, which also raises the rails.
    let rails = ["UCX_MAX_RNDV_RAILS", "UCX_MAX_RMA_RAILS"].into_iter();
    let rails = rails.filter(|_| job.transports.as_deref() == Some("^tcp"));
    let setup = rails.fold(setup, |setup, name| setup.set(name, "4"));
    let setup = if with_plugin { setup } else { setup.preload(&[]) };
    let output = setup.output_with((job.clone(), with_plugin), |(job, with_plugin)| {
        choose_transports(job.transports.as_deref());
        let peer = Process::on(job.between_hosts.into()).set("UCX_PROTO_INFO", "n");
        let peer = if with_plugin { peer } else { peer.preload(&[]) };
        let peer = peer.spawn_with(job.clone(), |job| connect_each(&job, &Link::parent(), false));
        connect_each(&job, &peer, true);
        peer.join();
    });
    let choices: Vec<_> = output.split(NEXT).skip(1).map(Choices::parse).collect();
    assert!(
        choices.len() == job.endpoints.len() && choices.iter().all(|it| it.tables.len() >= 5),
        "{output}"
    );
    choices
}

fn connect_each(job: &Job, link: &Link, prints: bool) {
    for &(ranks, handles_errors) in &job.endpoints {
        if prints {
            println!("{NEXT}");
        }
        let context = context_on_either_srd(ALL_FEATURES, &[("NUM_PPN", &ranks.to_string())]);
        let app = App::on_any_transport(ucp::Worker::new(&context).unwrap());
        let mode = if handles_errors { ErrorMode::Peer } else { ErrorMode::None };
        let ep = app.connect(&link.swap(app.address().unwrap()), mode).unwrap();
        // As a window of MPI or the heap of OpenSHMEM is.
        let window = context.allocate(4096).unwrap();
        let key = link.swap(Key { address: window.address, packed: window.packed_key.clone() });
        let (rkey, data, fetched) = (ep.unpack(&key.packed).unwrap(), patterned(1, 8), Buffer::new(8));
        [ep.put(data.all(), key.address, &rkey), ep.flush()].into_iter().for_each(complete);
        complete(ep.get(fetched.all(), key.address, &rkey));
        expect_bytes(&fetched.to_vec(), &data.to_vec());
        swap_messages(&app, &ep, 8);
        with_each_hint(&ep, &data, key.address, &rkey);
        if prints {
            print_lanes(&ep);
        }
        drop(rkey);
        part(link, ep);
    }
}

/// Puts and gets with each hint, for which UCP has tables of their own.
fn with_each_hint(ep: &ucp::Ep, data: &Buffer, address: u64, rkey: &ucp::Rkey) {
    let (api, start) = (ucx_client::load().unwrap(), data.as_ptr().cast());
    for op_attr_mask in [sys::UCP_OP_ATTR_FLAG_FAST_CMPL, sys::UCP_OP_ATTR_FLAG_MULTI_SEND] {
        let params = sys::ucp_request_param_t { op_attr_mask, ..Default::default() };
        // SAFETY: the flush outlasts both operations, so their requests can be let go.
        unsafe {
            let put = api.ucp_put_nbx(ep.raw(), start, data.size(), address, rkey.raw(), &params);
            let get = api.ucp_get_nbx(ep.raw(), start, data.size(), address, rkey.raw(), &params);
            for request in [put, get].into_iter().filter(|request| !request.is_null()) {
                assert!(request as isize > 0, "status {}", request as isize);
                api.ucp_request_free(request);
            }
        }
        complete(ep.flush());
    }
}

fn print_lanes(ep: &ucp::Ep) {
    unsafe extern "C" {
        static stdout: *mut libc::FILE;
    }
    type Print = unsafe extern "C" fn(sys::ucp_ep_h, *mut libc::FILE);
    // SAFETY: the function has this type in every release, and the endpoint is open.
    unsafe { ucx_client::symbol::<Print>(c"ucp_ep_print_info").unwrap()(ep.raw(), stdout) };
}
