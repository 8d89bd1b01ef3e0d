//! What is wrong, and how to put it right.

use serde::Serialize;

use super::{
    Report,
    hardware::Nic,
    probe::{Findings, Selected},
};
use crate::{agent::Failure, choices::Choices};

/// The first releases of rdma-core with direct rings, and with wide entries.
const DIRECT_RINGS: u32 = 59;
const WIDE_ENTRIES: u32 = 63;
/// The first release that lists each generation's PCI id.
const FIRST_TO_KNOW: [u32; 5] = [24, 31, 43, 53, 64];

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// srd would not work.
    Error,
    /// It would, but slower or not for every job.
    Warning,
}

#[derive(Serialize)]
pub struct Problem {
    pub severity: Severity,
    pub cause: String,
    pub fix: String,
}

fn error(cause: impl Into<String>, fix: &str) -> Problem {
    Problem { severity: Severity::Error, cause: cause.into(), fix: fix.into() }
}

fn warning(cause: impl Into<String>, fix: &str) -> Problem {
    Problem { severity: Severity::Warning, ..error(cause, fix) }
}

pub fn find(report: &Report, findings: Result<&Findings, &Failure>) -> Vec<Problem> {
    let mut problems = Vec::new();
    if report.nics.is_empty() {
        problems.push(error(
            "this machine has no EFA",
            "launch an instance type that supports EFA with an EFA interface attached; to try the plugin \
             without one, add --sim",
        ));
    }
    for nic in report.nics.iter().filter(|nic| nic.name.is_none()) {
        let cause = format!("the EFA at {} has no kernel driver", nic.pci_address);
        problems
            .push(error(cause, "run `sudo modprobe efa`, or AWS's EFA installer if that module is missing"));
    }
    match findings {
        Ok(findings) => problems.extend(in_software(report, findings)),
        Err(cause @ Failure::Crashed(_)) => problems.push(error(
            format!("UCX or the plugin crashed: {cause}"),
            "report this as a bug, with this output",
        )),
        Err(cause) => problems.push(error(
            cause.to_string(),
            "install UCX 1.18 or later, and name it by --ucx, LD_LIBRARY_PATH or its ucx_info on PATH; for the \
             UCX in a wheel, activate its Python environment",
        )),
    }
    problems.extend(in_settings(report));
    problems
}

fn in_software(report: &Report, findings: &Findings) -> Vec<Problem> {
    let nics: Vec<(&Nic, &String)> =
        report.nics.iter().filter_map(|nic| Some((nic, nic.name.as_ref()?))).collect();
    if !findings.plugin_registered {
        let fix = "use a release of UCX from 1.18 on, or a newer plugin; the log below has its reason";
        return vec![error("the plugin does not recognise this UCX", fix)];
    }
    if nics.is_empty() {
        return Vec::new();
    }
    let Some(rdma_core) = &findings.rdma_core else {
        let fix = "install rdma-core (ibverbs-providers on Debian and Ubuntu, libibverbs on Amazon Linux and \
                   RHEL), or add its directory to LD_LIBRARY_PATH";
        return vec![error("libefa.so.1 cannot be loaded", fix)];
    };
    if findings.selected == Selected::Builtin {
        return vec![error("only the built-in srd lists a NIC, and the plugin none", "see the log below")];
    }

    let release: Option<u32> = rdma_core.version.split('.').next().and_then(|release| release.parse().ok());
    let mut problems = Vec::new();
    for (nic, name) in nics.iter().filter(|(nic, _)| nic.interface.is_none()) {
        let first_release = FIRST_TO_KNOW.get(nic.generation as usize - 1);
        let too_new = release.zip(first_release).is_none_or(|(release, &first)| release < first);
        problems.push(match findings.interfaces.get(*name) {
            Some(Err(cause)) => error(
                format!("{name} does not open: {cause}"),
                "correct the setting or raise the limit that the log below names",
            ),
            _ if too_new => error(
                format!("rdma-core {} does not know the device {} of {name}", rdma_core.version, nic.pci_id),
                &first_release.map_or("install the newest rdma-core".into(), |first| {
                    format!("install rdma-core {first} or later")
                }),
            ),
            _ => error(
                format!("rdma-core cannot use {name}"),
                "make /dev/infiniband/uverbs* readable and writable; in Docker add --device /dev/infiniband, \
                 in Kubernetes request vpc.amazonaws.com/efa",
            ),
        });
    }
    let settings =
        "UCX_NET_DEVICES must name a NIC as NAME:1 and UCX_TLS must include srd, unless they are unset";
    match &findings.between_hosts {
        Some(Err(cause)) => problems.push(error(
            format!("UCP cannot send itself a message over the network: {cause}"),
            &format!(
                "see the log below; {settings}; the security group must allow all traffic to and from itself"
            ),
        )),
        Some(Ok(transport)) if transport != "srd" => problems.push(error(
            format!("UCP sends messages between hosts over {transport}, not over srd"),
            &format!("{settings}; if the latter names {transport}, take that out"),
        )),
        _ => {}
    }

    let lacks = match release.filter(|_| nics.iter().any(|(nic, _)| nic.generation > 1)) {
        Some(..DIRECT_RINGS) => Some("direct rings, so the slower verbs data path is in use"),
        Some(..WIDE_ENTRIES) => Some("wide entries, so at most 32 bytes go inline"),
        _ => None,
    };
    problems.extend(lacks.map(|lacks| {
        let cause = format!("rdma-core {} has no {lacks}", rdma_core.version);
        warning(cause, &format!("install rdma-core {WIDE_ENTRIES} or later"))
    }));
    problems
}

fn in_settings(report: &Report) -> Vec<Problem> {
    let (mut choices, mut problems) = (Choices::default(), Vec::new());
    choices.read_ucx(&["UCX_TLS"], None);
    if let Some(list) = choices.get("UCX_TLS").filter(|list| !list.is_empty() && !selects_srd(list)) {
        let fix = "add srd to the list, in lower case, as in UCX_TLS=srd,sm,self";
        problems.push(error(format!("UCX_TLS={list} leaves srd out"), fix));
    }
    if let Some(bytes) = report.locked_memory_limit.filter(|_| !report.software_device) {
        problems.push(warning(
            format!("only {} KiB of memory can be locked, and every registered buffer counts", bytes >> 10),
            "run `ulimit -l unlimited`; if that is refused, set memlock in /etc/security/limits.conf, \
             LimitMEMLOCK=infinity in systemd or --ulimit memlock=-1 in Docker",
        ));
    }
    problems
}

fn selects_srd(list: &str) -> bool {
    let names_srd = |list: &str| list.split(',').any(|name| ["srd", "\\srd", "ib", "all"].contains(&name));
    list.strip_prefix('^').map_or_else(|| names_srd(list), |denied| !names_srd(denied))
}
