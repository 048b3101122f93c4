//! Line charts for the docs.

use anyhow::Result;
use plotters::prelude::*;

use super::bench::Bench;

const COLORS: [RGBColor; 4] =
    [RGBColor(5, 150, 105), RGBColor(59, 130, 246), RGBColor(217, 119, 6), RGBColor(120, 120, 120)];

pub(crate) struct Chart<'a> {
    pub(crate) title: &'a str,
    pub(crate) x_label: &'a str,
    pub(crate) y_label: &'a str,
    pub(crate) is_y_logarithmic: bool,
    /// Values along the logarithmic horizontal axis.
    pub(crate) x_values: &'a [f64],
    pub(crate) lines: Vec<(&'a str, Vec<f64>)>,
}

impl Chart<'_> {
    pub(crate) fn draw(&self, bench: &Bench, name: &str) -> Result<()> {
        let path = bench.chart_directory.join(format!("{name}.svg"));
        let area = SVGBackend::new(&path, (760, 400)).into_drawing_area();
        area.fill(&WHITE)?;
        let scale_y = |y: f64| if self.is_y_logarithmic { y.log10() } else { y };
        let label =
            |y: &f64| format!("{:.0}", if self.is_y_logarithmic { 10_f64.powf(*y) } else { *y });
        let y_max = self
            .lines
            .iter()
            .flat_map(|(_, y_values)| y_values)
            .fold(0.0, |y_max, y| scale_y(*y).max(y_max));
        let (y_min, tick_count) = if self.is_y_logarithmic { (1.0, 5) } else { (0.0, 7) };
        let x_range = (self.x_values[0]..self.x_values[self.x_values.len() - 1])
            .log_scale()
            .with_key_points(self.x_values.to_vec());
        let mut chart = ChartBuilder::on(&area)
            .caption(self.title, ("sans-serif", 19))
            .margin(20)
            .x_label_area_size(45)
            .y_label_area_size(60)
            .build_cartesian_2d(x_range, y_min..y_max * 1.05)?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .label_style(("sans-serif", 15))
            .x_desc(self.x_label)
            .y_desc(self.y_label)
            .y_labels(tick_count)
            .x_label_formatter(&|x| x.to_string())
            .y_label_formatter(&label)
            .draw()?;
        for ((name, y_values), color) in self.lines.iter().zip(COLORS) {
            let points = self.x_values.iter().zip(y_values).map(|(x, y)| (*x, scale_y(*y)));
            let style = color.filled().stroke_width(2);
            let line = chart.draw_series(LineSeries::new(points, style).point_size(3))?;
            line.label(*name).legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], style));
        }
        let legend_position = if self.is_y_logarithmic {
            SeriesLabelPosition::UpperRight
        } else {
            SeriesLabelPosition::LowerLeft
        };
        chart
            .configure_series_labels()
            .position(legend_position)
            .label_font(("sans-serif", 15))
            .background_style(WHITE.mix(0.9))
            .draw()?;
        area.present()?;
        println!("\nDrawn in {}", path.display());
        Ok(())
    }
}
