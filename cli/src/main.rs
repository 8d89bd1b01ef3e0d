//! Runs, diagnoses and checks the srd plugin.

fn main() {}
