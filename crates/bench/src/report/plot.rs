//! The plot of host time over message size.

use std::{path::Path, time::Duration};

use anyhow::Result;
use plotters::prelude::*;

use super::Table;
use crate::case::{Column, Size};

const LINES: [(Column, RGBColor); 2] =
    [(Column::Plugin, RGBColor(0, 114, 178)), (Column::BuiltIn, RGBColor(213, 94, 0))];

/// Draws one panel for each work of a sweep. Both axes are logarithmic.
pub fn draw(sweep: &Table, path: &Path) -> Result<()> {
    let series = sweep.series();
    let canvas = SVGBackend::new(path, (960, 600)).into_drawing_area();
    canvas.fill(&WHITE)?;
    let canvas = canvas
        .titled("Host time per message over its size in bytes, on the software device", ("sans-serif", 22))?;
    for (panel, (label, points)) in canvas.split_evenly((2, series.len().div_ceil(2))).iter().zip(&series) {
        let costs = points.iter().flat_map(|(_, found)| found.values().map(|figures| figures.cost()));
        let top = 10f64.powf(costs.fold(1000.0, f64::max).log10().ceil());
        let mut chart = ChartBuilder::on(panel)
            .caption(label, ("sans-serif", 18))
            .margin(12)
            .x_label_area_size(24)
            .y_label_area_size(56)
            .build_cartesian_2d(
                (0..24u32).with_key_points((0..=24).step_by(4).collect()),
                (10.0..top).log_scale(),
            )?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .label_style(("sans-serif", 14))
            .x_label_formatter(&|shift| Size(1 << shift).to_string())
            .y_label_formatter(&|&ns| format!("{:.0?}", Duration::from_nanos(ns.round() as u64)))
            .draw()?;
        for (column, colour) in LINES {
            let line =
                points.iter().filter_map(|(size, found)| Some((size.ilog2(), found.get(&column)?.cost())));
            let style = colour.stroke_width(2);
            let key = move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style);
            chart.draw_series(LineSeries::new(line, style))?.label(column.name()).legend(key);
        }
        chart
            .configure_series_labels()
            .position(SeriesLabelPosition::UpperLeft)
            .label_font(("sans-serif", 15))
            .draw()?;
    }
    Ok(canvas.present()?)
}
