//! The settings that clients need to use srd well, given only where the user has made no choice.

use std::{env, ffi::OsString};

use anyhow::{Result, ensure};

use crate::{choices::Choices, launch::Srd};

/// Each setting's names, of which the first is set, and its value.
const MPI: [(&[&str], &str); 5] = [
    (&["OMPI_MCA_pml"], "ucx"),
    (&["OMPI_MCA_osc"], "ucx,sm"),
    (&["OMPI_MCA_pml_ucx_tls", "OMPI_MCA_osc_ucx_tls", "OMPI_MCA_opal_common_ucx_tls"], "any"),
    (&["OMPI_MCA_pml_ucx_devices", "OMPI_MCA_osc_ucx_devices", "OMPI_MCA_opal_common_ucx_devices"], "any"),
    (&["MPIR_CVAR_CH4_NETMOD", "MPIR_PARAM_CH4_NETMOD", "MPICH_CH4_NETMOD"], "ucx"),
];

/// The NICs that one transfer is spread over: as many as share a PCI switch with a GPU.
pub const MOST_RAILS: usize = 4;
/// Settings that follow the number of NICs, each with UCP's default and our highest value.
const RAILS: [(&[&str], usize, usize); 2] = [
    (&["UCX_MAX_RNDV_RAILS", "UCX_MAX_RNDV_LANES"], 2, MOST_RAILS),
    (&["UCX_MAX_RMA_RAILS", "UCX_MAX_RMA_LANES"], 1, MOST_RAILS),
];
/// The plugin needs no help with this. UCP holds 64 domains, and 16 are left for shared memory, TCP and GPUs.
const BUILTIN_DOMAINS: (&[&str], usize, usize) = (&["UCX_MAX_COMPONENT_MDS"], 16, 48);

const MODULES: &str = "UCX_MODULES";
const BUILTIN: &str = "UCX_SRD_BUILTIN";
const TRANSPORTS: &str = "UCX_TLS";
/// UCX's modules for verbs, and the one that would bring them in. The plugin needs none of them.
const VERBS_MODULES: [&str; 3] = ["ib", "efa", "rdmacm"];
/// Without those and TCP, only the plugin reaches another host.
const NOTHING_ELSE: [(&[&str], &str); 2] = [(&[MODULES], "^ib,efa,rdmacm"), (&[TRANSPORTS], "^tcp")];

/// What the settings depend on.
pub struct Job<'a> {
    pub srd: Srd,
    pub nics: usize,
    /// Whether it must fail between hosts if the plugin is missing.
    pub requires_plugin: bool,
    /// The program and its arguments, where they are known.
    pub words: &'a [OsString],
}

impl Job<'_> {
    /// The variables and their values. One that the environment has already keeps its value, and one
    /// that the user has chosen in any other way is left out.
    pub fn settings(&self) -> Result<Vec<(&'static str, OsString)>> {
        let wanted = self.wanted();
        let names = wanted.iter().flat_map(|(names, _)| names.iter().copied());
        let for_ucx: Vec<&str> = names
            .chain(self.requires_plugin.then_some(BUILTIN))
            .filter(|name| name.starts_with("UCX_"))
            .collect();
        let mut choices = Choices::default();
        choices.read_open_mpi();
        choices.read_ucx(&for_ucx, self.words.first().map(|program| &**program));
        if self.requires_plugin {
            check_nothing_else(&choices)?;
        }

        let in_arguments =
            |name: &str| self.words.iter().any(|word| word == name.trim_start_matches("OMPI_MCA_"));
        let is_chosen =
            |name: &&str| choices.get(name).is_some() || name.starts_with("OMPI_") && in_arguments(name);
        let setting = |(names, value): (&[&'static str], String)| {
            let ours = (!names.iter().any(is_chosen)).then(|| value.into());
            Some((names[0], env::var_os(names[0]).or(ours)?))
        };
        Ok(wanted.into_iter().filter_map(setting).collect())
    }

    fn wanted(&self) -> Vec<(&'static [&'static str], String)> {
        let fixed = MPI.into_iter().chain(NOTHING_ELSE.into_iter().filter(|_| self.requires_plugin));
        let by_nics = RAILS.into_iter().chain((self.srd == Srd::Builtin).then_some(BUILTIN_DOMAINS));
        let raised = by_nics.filter(|&(_, default, _)| self.nics > default);
        fixed
            .map(|(names, value)| (names, value.to_owned()))
            .chain(raised.map(|(names, _, highest)| (names, self.nics.min(highest).to_string())))
            .collect()
    }
}

/// Refuses a choice of the user that would let the job run without the plugin.
fn check_nothing_else(choices: &Choices) -> Result<()> {
    ensure!(
        !choices.get(BUILTIN).is_some_and(|value| value.trim().eq_ignore_ascii_case("keep")),
        "{BUILTIN}=keep needs the built-in srd, which --require leaves out; drop one of the two"
    );
    for (variable, others) in [(MODULES, &VERBS_MODULES[..]), (TRANSPORTS, &["tcp"])] {
        let Some(list) = choices.get(variable) else { continue };
        let (denies, entries) = list.strip_prefix('^').map_or((false, &*list), |denied| (true, denied));
        let names = |name: &str| entries.split(',').any(|entry| entry.trim_start_matches('\\') == name);
        ensure!(
            !["", "all"].contains(&entries) && others.iter().all(|name| names(name) == denies),
            "{variable}={list} lets another transport stand in for the plugin; unset it, or leave out {}",
            others.join(", ")
        );
    }
    Ok(())
}
