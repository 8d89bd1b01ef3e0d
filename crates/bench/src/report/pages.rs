//! Rewrites the generated parts of the documentation.

use std::{fs, path::Path};

use anyhow::{Context, Result};

use super::{plot, tables::Results};
use crate::measure::Effort;

/// A marker's name, and what makes its content.
type Part = (&'static str, fn(&mut Results) -> Result<String>);

const README: [Part; 1] = [("headline", Results::headline)];
/// The last two sum up the rows of those before them.
const PAGE: [Part; 6] = [
    ("assumptions", Results::assumptions),
    ("host-time", Results::host_time),
    ("peers", Results::peers),
    ("thread", Results::thread),
    ("losses", Results::losses),
    ("circumstances", Results::circumstances),
];

/// Replaces what stands between `<!-- NAME -->` and the next `<!-- end -->`.
fn splice(page: &str, name: &str, content: &str) -> Result<String> {
    let marker = format!("<!-- {name} -->\n");
    let (before, rest) =
        page.split_once(&marker).with_context(|| format!("it has no line {}", marker.trim()))?;
    let end = rest.find("<!-- end -->").with_context(|| format!("{name} has no end marker"))?;
    Ok(format!("{before}{marker}{content}{}", &rest[end..]))
}

fn spliced(path: &Path, name: &str, content: &str) -> Result<String> {
    let splice = || splice(&fs::read_to_string(path)?, name, content);
    splice().with_context(|| format!("cannot rewrite {}", path.display()))
}

/// Measures what the two pages show, rewrites each part as it is done, and draws the plot beside `page`.
pub fn publish(page: &Path, readme: &Path, effort: &Effort) -> Result<()> {
    let parts = README.iter().map(|part| (readme, part)).chain(PAGE.iter().map(|part| (page, part)));
    // Find a missing marker before the long run, not after it.
    parts.clone().try_for_each(|(path, (name, _))| spliced(path, name, "").map(drop))?;
    let mut results = Results::new(effort);
    plot::draw(&mut results, &page.with_extension("svg"))?;
    for (path, (name, make)) in parts {
        let content = make(&mut results)?;
        fs::write(path, spliced(path, name, &content)?)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn splicing_replaces_one_part_only() {
        let page = "a\n<!-- x -->\nold\n<!-- end -->\n<!-- y -->\nkept\n<!-- end -->\n";
        assert_eq!(splice(page, "x", "new\n").unwrap(), page.replace("old", "new"));
        assert!(splice(page, "z", "").is_err());
    }
}
