//! Exports the calls that the benchmark stands in for, and names the compiler.

use std::{env, error::Error, process::Command};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=build.rs");
    // The libraries that the program loads must find these here, not in the C library.
    for symbol in ["clock_gettime", "pthread_create", "pthread_join"] {
        println!("cargo::rustc-link-arg-bins=-Wl,--export-dynamic-symbol={symbol}");
    }
    let compiler = Command::new(env::var("RUSTC")?).arg("--version").output()?.stdout;
    let compiler = String::from_utf8(compiler)?.split(' ').take(2).collect::<Vec<_>>().join(" ");
    println!("cargo::rustc-env=SRD_TOOLCHAIN={compiler} {}", env::var("TARGET")?);
    Ok(())
}
