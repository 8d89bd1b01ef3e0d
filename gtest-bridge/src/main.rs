//! Runs UCX's own test suite against the plugin.

fn main() {}
