//! A sweep as an SVG picture.

use std::ops::Range;
use std::path::{Path, PathBuf};

use plotters::coord::Shift;
use plotters::prelude::*;

use super::sweep::Point;
use crate::Failure;
use crate::size::Size;

const FONT: &str = "sans-serif";
const GRID: RGBColor = RGBColor(228, 228, 228);
/// Told apart with any colour vision.
const COLOURS: [RGBColor; 3] = [RGBColor(0, 114, 178), RGBColor(230, 159, 0), RGBColor(204, 121, 167)];
const MOST_SIZE_LABELS: usize = 8;

/// A line's name and values.
type Line = (&'static str, fn(&Point) -> f64);

pub(super) fn parse_path(text: &str) -> Result<PathBuf, String> {
    let path = PathBuf::from(text);
    let is_svg = path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("svg"));
    if is_svg { Ok(path) } else { Err("the plot is an SVG picture; give a name that ends in .svg".into()) }
}

/// Fails before the measuring, if the file cannot be written. An old plot stays as it is.
pub(super) fn try_file(path: &Path) -> Result<(), Failure> {
    std::fs::File::options().append(true).create(true).open(path).map(drop).map_err(unwritable(path))
}

fn unwritable(path: &Path) -> impl FnOnce(std::io::Error) -> Failure {
    move |cause| {
        format!("the plot cannot be written to {}: {cause}; choose another place", path.display()).into()
    }
}

pub(super) fn write(path: &Path, title: &str, points: &[Point]) -> Result<(), Failure> {
    let mut svg = String::new();
    {
        let page = SVGBackend::with_string(&mut svg, (1100, 460)).into_drawing_area();
        page.fill(&WHITE)?;
        let (left, right) = page.margin(10, 0, 0, 0).titled(title, (FONT, 24))?.split_horizontally(550);
        let latencies: [Line; 3] = [("median", |p| p.p50), ("90%", |p| p.p90), ("99%", |p| p.p99)];
        panel(&left, "latency one way (µs)", points, &latencies)?;
        panel(&right, "bandwidth (GB/s)", points, &[("bandwidth", |p| p.bandwidth)])?;
        page.present()?;
    }
    std::fs::write(path, svg).map_err(unwritable(path))
}

/// Both axes are logarithmic.
fn panel(
    area: &DrawingArea<SVGBackend, Shift>,
    what: &str,
    points: &[Point],
    lines: &[Line],
) -> Result<(), Failure> {
    let sizes: Vec<_> = points.iter().map(|point| point.bytes as f64).collect();
    let labelled = sizes.iter().step_by(sizes.len().div_ceil(MOST_SIZE_LABELS)).copied().collect();
    let across = around(sizes.iter().copied(), 1.3).log_scale().with_key_points(labelled);
    let up = around(lines.iter().flat_map(|(_, value)| points.iter().map(value)), 1.7);
    let ticks = ticks(&up);
    let mut chart = ChartBuilder::on(area)
        .margin(20)
        .x_label_area_size(45)
        .y_label_area_size(70)
        .build_cartesian_2d(across, up.log_scale().with_key_points(ticks))?;
    chart
        .configure_mesh()
        .bold_line_style(GRID)
        .label_style((FONT, 15))
        .axis_desc_style((FONT, 18))
        .x_desc("message size")
        .x_label_formatter(&|&bytes| Size(bytes as usize).to_string())
        .y_desc(what)
        .y_label_formatter(&|&value| (value as f32).to_string())
        .draw()?;
    for (&(name, value), colour) in lines.iter().zip(COLOURS) {
        let line = points.iter().map(|point| (point.bytes as f64, value(point)));
        let style = colour.filled().stroke_width(2);
        let key = move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style);
        chart.draw_series(LineSeries::new(line, style).point_size(3))?.label(name).legend(key);
    }
    if lines.len() > 1 {
        let mut legend = chart.configure_series_labels();
        legend.position(SeriesLabelPosition::UpperLeft).label_font((FONT, 16)).background_style(WHITE);
        legend.border_style(GRID).draw()?;
    }
    Ok(())
}

/// The range of `values`, wider by `factor` at each end.
fn around(values: impl Iterator<Item = f64>, factor: f64) -> Range<f64> {
    let (least, most) =
        values.fold((f64::MAX, 0.0f64), |(least, most), value| (least.min(value), most.max(value)));
    least / factor..most * factor
}

/// The powers of ten in `range`, with twice and five times each if those would be few.
fn ticks(range: &Range<f64>) -> Vec<f64> {
    let steps: &[f64] = if range.end / range.start > 1e3 { &[1.0] } else { &[1.0, 2.0, 5.0] };
    let all = (-9..9).flat_map(|power| steps.iter().map(move |step| step * 10f64.powi(power)));
    all.filter(|tick| range.contains(tick)).collect()
}
