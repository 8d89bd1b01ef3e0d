//! Measures the plugin beside UCX's built-in srd and libfabric, on the software device: end to end on
//! a model of a NIC, and in host time. docs/performance.md has the method.

mod callgrind;
mod case;
mod column;
mod guard;
mod launch;
mod measure;
mod model;
mod profile;
mod reply;
mod report;
mod suite;

use std::{path::PathBuf, process::ExitCode};

use anyhow::Result;
use clap::Parser;

use case::{Case, Column, name::GRAMMAR};
use measure::Effort;

/// Measures the plugin on the software device: end to end on a model of a NIC, and in host time
#[derive(Parser)]
#[command(after_help = GRAMMAR)]
enum Action {
    /// Measure suites or rows, and print tables
    #[command(after_help = GRAMMAR)]
    Run {
        /// Suites, rows, or beginnings of rows followed by `*` [default: all suites]
        rows: Vec<String>,
        #[command(flatten)]
        effort: Effort,
    },
    /// List the suites and their rows
    List,
    /// Show where the instructions of one row go
    #[command(after_help = GRAMMAR)]
    Profile {
        row: Case,
        #[arg(default_value = "plugin", ignore_case = true)]
        column: Column,
        /// Options for callgrind_annotate, such as --auto=yes for source lines
        #[arg(last = true)]
        options: Vec<String>,
    },
    /// Fail if the plugin's own instructions exceed a budget
    Guard {
        budget: PathBuf,
        /// Write the present counts into the budget instead
        #[arg(long)]
        rewrite: bool,
    },
    /// Measure the published rows, and rewrite the tables of two pages and the plot beside the first
    Report {
        page: PathBuf,
        readme: PathBuf,
        #[command(flatten)]
        effort: Effort,
    },
    #[command(hide = true)]
    Serve {
        row: Case,
        column: Column,
        #[arg(long)]
        counting: bool,
    },
}

fn perform(action: Action) -> Result<()> {
    match action {
        Action::Run { rows, effort } => report::run(&suite::select(&rows)?, &effort),
        Action::List => {
            for suite in suite::all() {
                suite.rows.iter().for_each(|row| println!("{:12} {}", suite.name, row.case.name));
            }
            Ok(())
        }
        Action::Profile { row, column, options } => profile::show(&row, column, &options),
        Action::Guard { budget, rewrite } => guard::guard(&budget, rewrite),
        Action::Report { page, readme, effort } => report::publish(&page, &readme, &effort),
        Action::Serve { row, column, counting } => column::serve(&row, column, counting),
    }
}

fn main() -> ExitCode {
    let Err(error) = perform(Action::parse()) else { return ExitCode::SUCCESS };
    eprintln!("srd-bench: {error:#}");
    ExitCode::FAILURE
}
