//! Runs rows on the model from end to end. Load can only lengthen a time, so each is checked from below.

use std::process::Command;

/// The nanoseconds and the entries per message of one column. Its process also compares every byte.
fn run(row: &str, column: &str) -> (f64, f64) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_srd-bench"));
    command.args(["run", row, "--columns", column, "--launches=1", "--patience=0"]);
    let output = command.output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{text}");
    let cell = text.lines().find(|line| line.contains(row)).and_then(|line| line.split('|').nth(2));
    let number = |part: &str| part.trim().replace('k', "e3").parse().unwrap();
    let figures: Vec<f64> = cell.unwrap().split('/').map(number).collect();
    (figures[0], figures[2])
}

#[test]
fn nothing_is_faster_than_its_trips_entries_and_bytes() {
    for (row, column, least, entries) in [
        ("osu-pingpong-8-15us", "plugin", 15e3, 1.0),
        // 49 entries after the first, and two trips.
        ("osu-isend-8-x50-1mps", "built-in", (49e3 + 20e3) / 50.0, 1.02),
        // The leader's link carries what all three peers send.
        ("osu-get-64k-x4-p3-scatter-200gbps", "plugin", 2621.0 + 20e3 / 12.0, 1.0),
    ] {
        let found = run(row, column);
        assert!(found.0 >= least && found.1 == entries, "{row}: {found:?}");
    }
}
