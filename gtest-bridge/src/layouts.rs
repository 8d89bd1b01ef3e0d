//! Checks the private layouts that the plugin declares against UCX's real headers.

use std::env::consts::ARCH;
use std::fmt::Write as _;
use std::io::Write as _;
use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};

const HEADERS: [&str; 5] = [
    "config.h",
    "uct/api/v2/uct_v2.h",
    "uct/base/uct_component.h",
    "uct/base/uct_iface.h",
    "uct/base/uct_md.h",
];

/// Compiles an assertion for each C expression and its value against a configured UCX tree.
pub fn check(tree: &Path, facts: &[(&str, u64)]) -> Result<()> {
    let mut source: String = HEADERS.map(|header| format!("#include <{header}>\n")).concat();
    for (expression, value) in facts {
        writeln!(source, r#"_Static_assert(({expression}) == {value}ull, "{expression} is not {value}");"#)?;
    }
    let target = format!("{ARCH}-unknown-linux-gnu");
    let mut compiler = cc::Build::new()
        .target(&target)
        .host(&target)
        .opt_level(0)
        .cargo_metadata(false)
        .try_get_compiler()?
        .to_command()
        .args(["-fsyntax-only", "-w", "-DHAVE_CONFIG_H", "-I.", "-Isrc", "-xc", "-"])
        .current_dir(tree)
        .stdin(Stdio::piped())
        .spawn()
        .with_context(|| format!("cannot run the C compiler in {}", tree.display()))?;
    compiler.stdin.take().expect("it is piped").write_all(source.as_bytes())?;
    ensure!(compiler.wait()?.success(), "uct-abi's layouts differ from those in {}", tree.display());
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_wrong_value_or_an_unknown_name_fails() {
        let tree = tempfile::tempdir().unwrap();
        for path in HEADERS.map(|header| tree.path().join(header)) {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, "#define ANSWER 42\n").unwrap();
        }
        assert!(check(tree.path(), &[("ANSWER", 42)]).is_ok());
        assert!(check(tree.path(), &[("ANSWER", 42), ("ANSWER + 1", 42)]).is_err());
        assert!(check(tree.path(), &[("QUESTION", 0)]).is_err());
    }
}
