//! The plot of message rate and latency on the model.

use std::{collections::BTreeMap, path::Path};

use anyhow::Result;
use plotters::{coord::Shift, prelude::*};

use super::{format, tables::Results};
use crate::{
    case::{Column, name::Size},
    suite::{LINKS, curve_rows},
};

const LINES: [(Column, &str, RGBColor); 3] = [
    (Column::Libfabric, "libfabric efa", RGBColor(0, 158, 115)),
    (Column::BuiltIn, "built-in srd", RGBColor(213, 94, 0)),
    (Column::Plugin, "this plugin", RGBColor(0, 114, 178)),
];

/// One chart, over the powers of two.
struct Panel {
    title: String,
    x_title: &'static str,
    /// The exponent and the row of each point.
    rows: Vec<(u32, String)>,
    /// Shows millions of operations a second on a linear scale, not their time on a logarithmic one.
    rate: bool,
}

fn panels() -> [Panel; 4] {
    let curve = |most: u32, step, gbps, which: usize| {
        let row = |shift: u32| (shift, curve_rows(1usize << shift, gbps)[which].clone());
        (0..=most).step_by(step).map(row).collect()
    };
    let windows = (0..=10).map(|shift| (shift, format!("osu-isend-8-x{}-hint", 1 << shift))).collect();
    let ([slow, _, fast], x_title) = (LINKS, "Bytes in a message");
    let sends = |gbps| format!("Windows of 64 hinted sends, {gbps} Gb/s");
    [
        Panel {
            title: "Hinted sends of 8 B".into(),
            x_title: "Sends in a window",
            rows: windows,
            rate: true,
        },
        Panel { title: sends(slow), x_title, rows: curve(16, 1, slow, 1), rate: true },
        Panel {
            title: format!("Windows of hinted sends, {fast} Gb/s"),
            x_title,
            rows: curve(24, 2, fast, 1),
            rate: false,
        },
        Panel { title: format!("Ping-pong, {slow} Gb/s"), x_title, rows: curve(24, 2, slow, 0), rate: false },
    ]
}

impl Panel {
    /// Each column's points. A time is given as its logarithm.
    fn points(&self, results: &mut Results) -> Result<BTreeMap<Column, Vec<(u32, f64)>>> {
        let mut lines = BTreeMap::<_, Vec<_>>::new();
        for (shift, name) in &self.rows {
            for (&column, figures) in &results.quick(name)?.0 {
                let height = if self.rate { 1e3 / figures.cost() } else { figures.cost().log10() };
                lines.entry(column).or_default().push((*shift, height));
            }
        }
        Ok(lines)
    }

    fn draw(&self, results: &mut Results, area: &DrawingArea<SVGBackend<'_>, Shift>) -> Result<()> {
        let lines = self.points(results)?;
        let heights = || lines.values().flatten().map(|point| point.1);
        let (low, high) = (heights().fold(f64::MAX, f64::min), heights().fold(0.0, f64::max));
        let range = if self.rate { 0.0..1.1 * high } else { low.floor()..high.ceil() };
        let marks = if self.rate { 8 } else { (range.end - range.start) as usize + 1 };
        let last = self.rows.last().map_or(1, |row| row.0);
        let columns = (0..last).with_key_points((0..=last).step_by(if last > 16 { 4 } else { 2 }).collect());
        let mut chart = ChartBuilder::on(area)
            .caption(&self.title, ("sans-serif", 19))
            .margin(14)
            .x_label_area_size(42)
            .y_label_area_size(72)
            .build_cartesian_2d(columns, range)?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .label_style(("sans-serif", 15))
            .x_desc(self.x_title)
            .y_desc(if self.rate { "Million messages a second" } else { "Time per message" })
            .y_labels(marks)
            .x_label_formatter(&|shift| Size(1 << shift).to_string())
            .y_label_formatter(&|&y| {
                if self.rate { y.to_string() } else { format::time(10f64.powf(y)).replace(".0 ", " ") }
            })
            .draw()?;
        for (column, name, colour) in LINES {
            let (points, style) = (lines.get(&column).cloned().unwrap_or_default(), colour.stroke_width(2));
            let key = move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style);
            chart.draw_series(LineSeries::new(points, style))?.label(name).legend(key);
        }
        let falls = self.rate && self.x_title.starts_with("Bytes");
        let corner = if falls { SeriesLabelPosition::LowerLeft } else { SeriesLabelPosition::UpperLeft };
        Ok(chart.configure_series_labels().position(corner).label_font(("sans-serif", 16)).draw()?)
    }
}

pub fn draw(results: &mut Results, path: &Path) -> Result<()> {
    let mut svg = String::new();
    {
        let canvas = SVGBackend::with_string(&mut svg, (960, 680)).into_drawing_area();
        canvas.fill(&WHITE)?;
        let title = "End to end on a model of a NIC (10 µs a trip, 2 million entries a second), not on EFA";
        let areas = canvas.titled(title, ("sans-serif", 22))?.split_evenly((2, 2));
        panels().iter().zip(&areas).try_for_each(|(panel, area)| panel.draw(results, area))?;
        canvas.present()?;
    }
    Ok(std::fs::write(path, svg)?)
}
