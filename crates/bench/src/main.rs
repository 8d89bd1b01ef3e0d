//! Host cost per message of the plugin, beside UCX's built-in srd, libfabric's efa-direct and a bare
//! ring loop, on the software device. docs/performance.md has the method.

mod case;
mod column;
mod guard;
mod launch;
mod measure;
mod profile;
mod report;
mod suite;

use std::{path::PathBuf, process::ExitCode};

use anyhow::Result;
use clap::Parser;

use case::{Case, Column, GRAMMAR};
use measure::Effort;

/// Host cost per message on the software device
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
    /// Fail if instruction counts exceed a budget
    Guard { budget: PathBuf },
    /// Measure everything, and rewrite the tables of a page and the plot beside it
    Report {
        page: PathBuf,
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
        Action::Run { rows, effort } => report::run(suite::select(&rows)?, &effort).map(drop),
        Action::List => {
            for suite in suite::all() {
                suite.rows.iter().for_each(|row| println!("{:8} {}", suite.name, row.case.name));
            }
            Ok(())
        }
        Action::Profile { row, column, options } => profile::show(&row, column, &options),
        Action::Guard { budget } => guard::guard(&budget),
        Action::Report { page, effort } => report::publish(&page, &effort),
        Action::Serve { row, column, counting } => column::serve(&row, column, counting),
    }
}

fn main() -> ExitCode {
    let Err(error) = perform(Action::parse()) else { return ExitCode::SUCCESS };
    eprintln!("srd-bench: {error:#}");
    ExitCode::FAILURE
}
