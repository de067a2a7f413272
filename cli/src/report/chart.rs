//! Charts as self-contained SVG. All text in them is escaped.

use anyhow::Result;
use plotters::coord::types::RangedCoordf64;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

/// The widths of a chart, for a desktop and for a phone.
pub const WIDE: u32 = 880;
pub const NARROW: u32 = 440;
const HEIGHT: u32 = 380;
const LEGEND_LEFT: i32 = 24;
const LEGEND_ROW_HEIGHT: i32 = 22;
const FONT: (&str, u32) = ("sans-serif", 16);
/// Distinguishable with every common kind of colour blindness.
const COLOURS: [RGBColor; 7] = [
    RGBColor(0, 114, 178),
    RGBColor(230, 159, 0),
    RGBColor(0, 158, 115),
    RGBColor(150, 150, 150),
    RGBColor(204, 121, 167),
    RGBColor(213, 94, 0),
    RGBColor(86, 180, 233),
];

/// A named row of `(x, y)` points, or of one value for each group of bars.
pub struct Series<T> {
    pub name: String,
    pub values: Vec<T>,
}

/// The axes' titles. Both axes start at 0.
#[derive(Clone, Copy)]
pub struct Axes<'a> {
    pub x: &'a str,
    pub y: &'a str,
}

type Plot<'a, 'b> = ChartContext<'a, SVGBackend<'b>, Cartesian2d<RangedCoordf64, RangedCoordf64>>;

/// One line for each series.
pub fn lines(width: u32, axes: Axes, series: &[Series<(f64, f64)>]) -> Result<String> {
    draw(width, series, get_extent(series.iter().flat_map(|line| &line.values)), |plot| {
        draw_axes(plot, axes, true)?;
        for (line, colour) in series.iter().zip(cycle_colours()) {
            plot.draw_series(LineSeries::new(line.values.clone(), colour.stroke_width(2)))?;
        }
        Ok(())
    })
}

/// A stacked area chart, with the first series at the bottom. All share their `x` values.
pub fn stacked(width: u32, axes: Axes, series: &[Series<(f64, f64)>]) -> Result<String> {
    let mut tops: Vec<Vec<(f64, f64)>> = Vec::new();
    for layer in series {
        let mut top = layer.values.clone();
        let below = tops.last().into_iter().flatten();
        top.iter_mut().zip(below).for_each(|(point, below)| point.1 += below.1);
        tops.push(top);
    }
    draw(width, series, get_extent(tops.iter().flatten()), |plot| {
        draw_axes(plot, axes, true)?;
        let layers: Vec<_> = tops.iter().zip(cycle_colours()).collect();
        for (top, colour) in layers.into_iter().rev() {
            plot.draw_series(AreaSeries::new(top.clone(), 0.0, colour))?;
        }
        Ok(())
    })
}

/// For each of `groups`, one bar of each series.
pub fn bars(width: u32, axes: Axes, groups: &[String], series: &[Series<f64>]) -> Result<String> {
    let max_value = series.iter().flat_map(|row| &row.values).copied().fold(0.0, f64::max);
    let bar_width = 0.8 / series.len() as f64;
    draw(width, series, (groups.len() as f64, max_value), |plot| {
        draw_axes(plot, axes, false)?;
        for (index, (row, colour)) in series.iter().zip(cycle_colours()).enumerate() {
            plot.draw_series(row.values.iter().enumerate().map(|(group, &value)| {
                let left = group as f64 + 0.1 + index as f64 * bar_width;
                Rectangle::new([(left, 0.0), (left + bar_width, value)], colour.filled())
            }))?;
        }
        let label_step = (70 * groups.len()).div_ceil(width as usize - 100).max(1);
        let centred = TextStyle::from(FONT).pos(Pos::new(HPos::Center, VPos::Top));
        for (group, name) in groups.iter().enumerate().step_by(label_step) {
            let label = Text::new(name.clone(), (0, 8), centred.clone());
            plot.plotting_area().draw(&(EmptyElement::at((group as f64 + 0.5, 0.0)) + label))?;
        }
        Ok(())
    })
}

fn draw<T>(
    width: u32,
    series: &[Series<T>],
    (right, top): (f64, f64),
    content: impl FnOnce(&mut Plot) -> Result<()>,
) -> Result<String> {
    let or_one = |end: f64| if end.is_normal() { end } else { 1.0 };
    let mut svg = String::new();
    {
        let page = SVGBackend::with_string(&mut svg, (width, HEIGHT)).into_drawing_area();
        page.fill(&WHITE)?;
        let (mut left, mut row) = (LEGEND_LEFT, 0);
        for (Series { name, .. }, colour) in series.iter().zip(cycle_colours()) {
            let entry_width = 40 + 8 * name.chars().count() as i32;
            if left > LEGEND_LEFT && left + entry_width > width as i32 {
                (left, row) = (LEGEND_LEFT, row + LEGEND_ROW_HEIGHT);
            }
            page.draw(&Rectangle::new([(left, row + 8), (left + 12, row + 20)], colour.filled()))?;
            page.draw(&Text::new(name.as_str(), (left + 18, row + 9), FONT))?;
            left += entry_width;
        }
        let mut plot = ChartBuilder::on(&page)
            .margin_top(row + LEGEND_ROW_HEIGHT + 8)
            .margin_right(24)
            .x_label_area_size(50)
            .y_label_area_size(80)
            .build_cartesian_2d(0.0..or_one(right), 0.0..or_one(top) * 1.05)?;
        content(&mut plot)?;
        page.present()?;
    }
    Ok(svg)
}

fn draw_axes(plot: &mut Plot, axes: Axes, has_x_scale: bool) -> Result<()> {
    // Rounding hides the error that builds up in the ticks.
    let number = |value: &f64| ((value * 1e6).round() / 1e6).to_string();
    let x_label_count = if has_x_scale { plot.plotting_area().dim_in_pixel().0 / 70 } else { 0 };
    plot.configure_mesh()
        .disable_x_mesh()
        .max_light_lines(0)
        .x_labels(x_label_count as usize)
        .x_label_formatter(&number)
        .y_label_formatter(&number)
        .x_desc(axes.x)
        .y_desc(axes.y)
        .label_style(FONT)
        .draw()?;
    Ok(())
}

fn cycle_colours() -> impl Iterator<Item = RGBColor> {
    COLOURS.into_iter().cycle()
}

fn get_extent<'a>(points: impl Iterator<Item = &'a (f64, f64)>) -> (f64, f64) {
    points.fold((0.0, 0.0), |(right, top), &(x, y)| (x.max(right), y.max(top)))
}

#[cfg(test)]
mod tests {
    use super::*;

    const AXES: Axes = Axes { x: "x", y: "y" };

    #[test]
    fn names_stay_text() {
        let series = [Series { name: "<b>".into(), values: vec![1.0] }];
        let svg = bars(WIDE, AXES, &["<i>".into()], &series).unwrap();
        assert!(svg.contains("&lt;b&gt;") && svg.contains("&lt;i&gt;"));
    }

    #[test]
    fn no_data_is_still_a_chart() {
        assert!(lines(WIDE, AXES, &[]).unwrap().ends_with("</svg>\n"));
    }
}
