//! The three forms of output.

use serde_json::{Map, Value, json};

use super::{
    metrics::*,
    sample::{Row, Sample},
};

type Column = (&'static str, fn(&Row) -> String);

/// A process chooses its own name, so text is escaped before it reaches a terminal.
const TEXT_COLUMNS: [Column; 4] = [
    ("PID", |row| row.pid.to_string()),
    ("COMMAND", |row| row.interface.command.escape_debug().to_string()),
    ("DEVICE", |row| row.interface.label.device.escape_debug().to_string()),
    ("PATH", |row| row.interface.label.data_path.escape_debug().to_string()),
];

const NUMBER_COLUMNS: [Column; 9] = [
    ("MSG/s", |row| brief(row.rate(&MESSAGES))),
    ("RMA/s", |row| brief(row.rate(&PUTS) + row.rate(&GETS) + row.rate(&ATOMICS))),
    ("BYTES/s", |row| brief(row.rate(&BYTES))),
    ("ENTRIES/s", |row| brief(row.rate(&ENTRIES))),
    ("RECV/s", |row| brief(row.rate(&RECEIVED))),
    ("PEERS", |row| format!("{}/{}", row.value(&PEERS_OUT), row.value(&PEERS_IN))),
    ("BACKLOG", |row| row.value(&BACKLOG).to_string()),
    ("RETRIES", |row| row.value(&RETRIES).to_string()),
    ("ERRORS", |row| row.value(&ERRORS).to_string()),
];

pub fn table(sample: &Sample, earlier: &Sample) -> String {
    let rows: Vec<Row> = sample.since(earlier).collect();
    if rows.is_empty() {
        return "No process to show: none that you may read has an interface of the plugin open.".into();
    }
    let mut lines = vec![Vec::new(); 1 + rows.len()];
    for (index, (title, cell)) in TEXT_COLUMNS.into_iter().chain(NUMBER_COLUMNS).enumerate() {
        let cells: Vec<String> = [title.into()].into_iter().chain(rows.iter().map(cell)).collect();
        let width = cells.iter().map(|cell| cell.chars().count()).max().unwrap_or(0);
        for (line, cell) in lines.iter_mut().zip(cells) {
            line.push(if index < TEXT_COLUMNS.len() {
                format!("{cell:<width$}")
            } else {
                format!("{cell:>width$}")
            });
        }
    }
    lines.iter().map(|cells| cells.join("  ")).collect::<Vec<_>>().join("\n")
}

/// Three digits and a decimal prefix. Only nothing at all shows as 0.
fn brief(rate: f64) -> String {
    let (mut scaled, mut prefixes) = (rate, ["", "k", "M", "G", "T"].as_slice());
    while scaled >= 999.5 && prefixes.len() > 1 {
        (scaled, prefixes) = (scaled / 1000.0, &prefixes[1..]);
    }
    let decimals = match scaled {
        0.0 | 99.95.. => 0,
        9.995.. => 1,
        _ => 2,
    };
    format!("{scaled:.decimals$}{}", prefixes[0])
}

pub fn json(sample: &Sample, earlier: &Sample) -> Value {
    let object = |metrics: &[Metric], value: &dyn Fn(&Metric) -> Value| -> Map<_, _> {
        metrics.iter().map(|metric| (metric.name.into(), value(metric))).collect()
    };
    let interfaces = sample.since(earlier).map(|row| {
        let label = &row.interface.label;
        json!({
            "pid": row.pid,
            "command": row.interface.command,
            "device": label.device,
            "qp": label.qp,
            "data_path": label.data_path,
            "now": object(GAUGES, &|metric| row.value(metric).into()),
            "total": object(TOTALS, &|metric| row.value(metric).into()),
            "per_second": object(TOTALS, &|metric| row.rate(metric).into()),
        })
    });
    let unreadable =
        sample.unreadable.iter().map(|(pid, why)| json!({ "pid": pid, "reason": why.to_string() }));
    json!({ "interfaces": Vec::from_iter(interfaces), "unreadable": Vec::from_iter(unreadable) })
}

pub fn prometheus(sample: &Sample) -> String {
    let quoted =
        |text: &str| format!("\"{}\"", text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n"));
    let heading = |name: &str, help: &str, kind: &str| format!("# HELP {name} {help}\n# TYPE {name} {kind}");
    let mut lines = Vec::new();
    for (metrics, kind, suffix) in [(TOTALS, "counter", "_total"), (GAUGES, "gauge", "")] {
        for Metric { name, help, read } in metrics {
            let name = format!("ucx_srd_{name}{suffix}");
            lines.push(heading(&name, help, kind));
            lines.extend(sample.interfaces.iter().map(|((pid, _), interface)| {
                let (label, value) = (&interface.label, read(&interface.counters));
                let [command, device, path] = [&interface.command, &label.device, &label.data_path].map(|it| quoted(it));
                let qp = label.qp;
                format!(r#"{name}{{pid="{pid}",command={command},device={device},qp="{qp}",data_path={path}}} {value}"#)
            }));
        }
    }
    let name = "ucx_srd_unreadable_processes";
    lines.push(heading(name, "Processes that are left out, for a reason on standard error.", "gauge"));
    lines.push(format!("{name} {}", sample.unreadable.len()));
    lines.join("\n")
}

#[cfg(test)]
mod tests {
    #[test]
    fn rates_keep_three_digits() {
        let rates = [0.0, 0.25, 9.996, 99.96, 999.4, 999.6, 12_345.0, 5e10, 2e16];
        assert_eq!(
            rates.map(super::brief),
            ["0", "0.25", "10.0", "100", "999", "1.00k", "12.3k", "50.0G", "20000T"]
        );
    }
}
