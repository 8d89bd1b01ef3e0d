//! The settings that clients need to use srd, given only where the user has made no choice.

use std::{env, fs, path::PathBuf, process::Command};

use crate::launch::{self, Srd};

/// Each setting's names, of which the first is set, and its value.
const MPI: [(&[&str], &str); 5] = [
    (&["OMPI_MCA_pml"], "ucx"),
    (&["OMPI_MCA_osc"], "ucx,sm"),
    (&["OMPI_MCA_pml_ucx_tls", "OMPI_MCA_osc_ucx_tls", "OMPI_MCA_opal_common_ucx_tls"], "any"),
    (&["OMPI_MCA_pml_ucx_devices", "OMPI_MCA_osc_ucx_devices", "OMPI_MCA_opal_common_ucx_devices"], "any"),
    (&["MPIR_CVAR_CH4_NETMOD", "MPIR_PARAM_CH4_NETMOD", "MPICH_CH4_NETMOD"], "ucx"),
];

const DOMAIN_LIMIT: &str = "UCX_MAX_COMPONENT_MDS";
/// UCP's default for that limit.
const DOMAINS_PER_COMPONENT: usize = 16;
/// UCP overruns a table past 64 memory domains; 16 are left for shared memory, TCP and GPUs.
const DOMAINS_FOR_NICS: usize = 48;

pub fn apply(command: &mut Command, srd: Srd, nics: usize) -> DomainLimit {
    let files = SettingFiles::read();
    for (names, value) in MPI {
        let in_arguments =
            |name: &str| command.get_args().any(|word| word == name.trim_start_matches("OMPI_MCA_"));
        if !names.iter().any(|name| files.choice(name).is_some() || in_arguments(name)) {
            command.env(names[0], value);
        }
    }

    let domain_limit = files.domain_limit(srd, nics);
    if domain_limit == DomainLimit::Raise {
        command.env(DOMAIN_LIMIT, nics.to_string());
    }
    domain_limit
}

pub fn unused_nics(nics: usize) -> String {
    format!("UCP will use only {DOMAINS_PER_COMPONENT} of the {nics} NICs")
}

pub const UNUSED_NICS_FIX: &str = "list the transports and leave out ib and ud, as in UCX_TLS=srd,sm,self, so that `ucx-srd run` can raise \
     UCX_MAX_COMPONENT_MDS";

/// What to do about UCP's limit on the memory domains of one component.
#[derive(PartialEq, Eq)]
pub enum DomainLimit {
    Keep,
    Raise,
    Unsafe,
}

/// What the user set in the files of UCX and Open MPI, which a variable of ours would override.
pub struct SettingFiles(Vec<(String, String)>);

impl SettingFiles {
    pub fn read() -> Self {
        let under =
            |variable, file| env::var_os(variable).map(|directory| PathBuf::from(directory).join(file));
        let ucx = [
            Some("/etc/ucx/ucx.conf".into()),
            under("HOME", "ucx.conf"),
            under("UCX_CONFIG_DIR", "ucx.conf"),
            Some("ucx.conf".into()),
        ];
        let mut open_mpi = Vec::from_iter(under("HOME", ".openmpi/mca-params.conf"));
        for list in ["OMPI_MCA_mca_base_param_files", "OMPI_MCA_mca_param_files"] {
            open_mpi.extend(launch::path_list(list));
        }

        let ucx = ucx.into_iter().flatten().map(|file| ("", file));
        let mut settings = Vec::new();
        for (prefix, file) in ucx.chain(open_mpi.into_iter().map(|file| ("OMPI_MCA_", file))) {
            let text = fs::read_to_string(file).unwrap_or_default();
            let pairs = text.lines().filter_map(|line| line.split('#').next()?.split_once('='));
            settings
                .extend(pairs.map(|(name, value)| (format!("{prefix}{}", name.trim()), value.trim().into())));
        }
        Self(settings)
    }

    /// The value in the environment, or else in the last file that has one.
    pub fn choice(&self, name: &str) -> Option<String> {
        let in_files = || self.0.iter().rfind(|(set, _)| set == name).map(|(_, value)| value.clone());
        env::var_os(name).map(|value| value.to_string_lossy().into_owned()).or_else(in_files)
    }

    /// The limit holds for the `ib` component too, which opens each NIC once more for `ud_verbs`.
    pub fn domain_limit(&self, srd: Srd, nics: usize) -> DomainLimit {
        let devices = self.choice("UCX_NET_DEVICES").filter(|list| list != "all" && !list.starts_with('^'));
        let selected = devices.map_or(nics, |list| list.split(',').count().min(nics));
        let opened_twice =
            srd == Srd::Plugin && self.choice("UCX_TLS").is_none_or(|list| may_select_ib(&list));
        if selected <= DOMAINS_PER_COMPONENT || self.choice(DOMAIN_LIMIT).is_some() {
            DomainLimit::Keep
        } else if selected * (1 + usize::from(opened_twice)) <= DOMAINS_FOR_NICS {
            DomainLimit::Raise
        } else {
            DomainLimit::Unsafe
        }
    }
}

/// Whether a value of `UCX_TLS` can select a transport of the `ib` component.
fn may_select_ib(list: &str) -> bool {
    let mut families =
        list.split(',').filter_map(|name| name.trim_start_matches('\\').split(['_', ':']).next());
    list.starts_with('^') || families.any(|name| ["all", "ib", "ud", "rc", "dc", "gga"].contains(&name))
}
