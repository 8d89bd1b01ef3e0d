//! Shows where the instructions of one row go.

use std::{
    env,
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};

use crate::{
    case::{Case, Column},
    measure::count,
};

/// Prints callgrind_annotate's report, with its counts divided by the number of messages.
pub fn show(case: &Case, column: Column, options: &[String]) -> Result<()> {
    ensure!(case.is_countable(), "{} has no instruction count", case.name);
    ensure!(case.columns().contains(&column), "{} has no {} column", case.name, column.name());
    let path = env::current_exe()?.with_file_name(format!("callgrind.{}.{}", case.name, column.name()));
    let sample = count(case, column, &path)?;
    let mut annotate = Command::new("callgrind_annotate");
    annotate.args(["--auto=no", "--show-percs=no"]).args(options).arg(&path).stderr(Stdio::inherit());
    let output = annotate.output().context("cannot run callgrind_annotate")?;
    ensure!(output.status.success(), "callgrind_annotate failed");
    println!("Instructions per message, from {}:", path.display());
    for line in
        String::from_utf8_lossy(&output.stdout).lines().skip_while(|line| !line.contains("PROGRAM TOTALS"))
    {
        let (first, rest) = line.trim_start().split_once(' ').unwrap_or_default();
        match first.replace(',', "").parse::<u64>() {
            Ok(total) => println!("{:9.2} {rest}", sample.per_message(total as f64)),
            Err(_) if first == "." => println!("{:9} {rest}", ""),
            Err(_) => println!("{line}"),
        }
    }
    Ok(())
}
