//! Host cost per message, beside the built-in srd and libfabric.

fn main() {}
