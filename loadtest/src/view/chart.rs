//! A line chart as inline SVG, so that the page needs no script.

use maud::{Html, html};

const WIDTH: f64 = 560.0;
const HEIGHT: f64 = 260.0;
const LEFT: f64 = 72.0;
const RIGHT: f64 = WIDTH - 28.0;
const TOP: f64 = 12.0;
const BOTTOM: f64 = HEIGHT - 28.0;

/// A series with at most this many points shows each point as a dot.
const MAX_DOTTED_POINTS: usize = 30;

pub(super) struct Series {
    pub(super) name: &'static str,
    /// A class in the style sheet.
    pub(super) colour: &'static str,
    /// `None` is a gap in the line.
    pub(super) points: Vec<Option<Point>>,
}

/// The value `y`, which is drawn as a level line from `x_start` to `x_end`.
#[derive(Clone, Copy)]
pub(super) struct Point {
    pub(super) x_start: f64,
    pub(super) x_end: f64,
    pub(super) y: f64,
}

impl Point {
    pub(super) fn new(x: f64, y: f64) -> Self {
        Self { x_start: x, x_end: x, y }
    }
}

impl Series {
    fn is_dotted(&self) -> bool {
        self.points.len() <= MAX_DOTTED_POINTS
            && self.points.iter().flatten().all(|point| point.x_start == point.x_end)
    }
}

#[derive(Clone, Copy)]
pub(super) enum Scale {
    /// From zero, with ticks at multiples of 1, 2 or 5 times a power of ten.
    Linear,
    /// From zero, with a tick at each integer.
    Integer,
    /// With a tick at each power of ten, and at 2 and 5 times it if there are few.
    Logarithmic,
}

pub(super) struct Chart {
    pub(super) title: &'static str,
    pub(super) x: (Scale, fn(f64) -> String),
    /// The x axis extends at least to this value, even if no series does.
    pub(super) min_x_end: f64,
    pub(super) y: (Scale, fn(f64) -> String),
    pub(super) series: Vec<Series>,
}

struct Axis {
    is_logarithmic: bool,
    ticks: Vec<f64>,
    pixels: (f64, f64),
}

impl Axis {
    fn new(scale: Scale, values: impl Iterator<Item = f64> + Clone, pixels: (f64, f64)) -> Self {
        let positive = values.filter(|value| value.is_normal() && *value > 0.0);
        let highest = positive.clone().reduce(f64::max).unwrap_or(1.0);
        let steps = |step: f64| {
            (0..=(highest / step - 1e-9).ceil().max(1.0) as u32)
                .map(|tick| f64::from(tick) * step)
                .collect()
        };
        let ticks = match scale {
            Scale::Integer => steps(1.0),
            Scale::Linear => {
                let power = 10f64.powf((highest / 5.0).log10().floor());
                let mut round = [1.0, 2.0, 5.0].into_iter().map(|factor| factor * power);
                steps(round.find(|step| highest / step <= 6.0).unwrap_or(10.0 * power))
            }
            Scale::Logarithmic => {
                let low = positive.reduce(f64::min).unwrap_or(1.0).log10().floor() as i32;
                let high = (highest.log10().ceil() as i32).max(low + 1);
                let factors: &[f64] = if high - low <= 2 { &[1.0, 2.0, 5.0] } else { &[1.0] };
                (low..high)
                    .flat_map(|power| factors.iter().map(move |factor| factor * 10f64.powi(power)))
                    .chain([10f64.powi(high)])
                    .collect()
            }
        };
        Self { is_logarithmic: matches!(scale, Scale::Logarithmic), ticks, pixels }
    }

    fn to_pixel(&self, value: f64) -> f64 {
        let apply_scale = |value: f64| if self.is_logarithmic { value.log10() } else { value };
        let low = apply_scale(self.ticks[0]);
        let high = apply_scale(self.ticks[self.ticks.len() - 1]);
        let fraction = ((apply_scale(value) - low) / (high - low)).clamp(0.0, 1.0);
        ((self.pixels.0 + fraction * (self.pixels.1 - self.pixels.0)) * 10.0).round() / 10.0
    }
}

impl Chart {
    pub(super) fn render_html(&self) -> Html {
        let points = self.series.iter().flat_map(|series| series.points.iter().flatten());
        let x_values = points.clone().map(|point| point.x_end).chain([self.min_x_end]);
        let x_axis = Axis::new(self.x.0, x_values, (LEFT, RIGHT));
        let y_axis = Axis::new(self.y.0, points.clone().map(|point| point.y), (BOTTOM, TOP));
        let is_empty = points.count() == 0;
        let format_x = self.x.1;
        let format_y = self.y.1;
        html! {
            figure {
                figcaption {
                    b { (self.title) }
                    @for series in &self.series {
                        " " span class={ "key " (series.colour) } { (series.name) }
                    }
                }
                svg viewBox={ "0 0 " (WIDTH) " " (HEIGHT) } role="img" aria-label=(self.title) {
                    @for &tick in &y_axis.ticks {
                        @let y = y_axis.to_pixel(tick);
                        path.grid d={ "M" (LEFT) " " (y) "H" (RIGHT) } {}
                        @if !is_empty {
                            text x=(LEFT - 6.0) y=(y) dy="4" text-anchor="end" { (format_y(tick)) }
                        }
                    }
                    @if is_empty {
                        text x=((LEFT + RIGHT) / 2.0) y=((TOP + BOTTOM) / 2.0) text-anchor="middle" {
                            "no calls"
                        }
                    }
                    @for &tick in &x_axis.ticks {
                        text x=(x_axis.to_pixel(tick)) y=(BOTTOM + 18.0) text-anchor="middle" {
                            (format_x(tick))
                        }
                    }
                    @for series in &self.series {
                        g.(series.colour).dotted[series.is_dotted()] {
                            @for segment in series.points.split(Option::is_none) {
                                @if !segment.is_empty() {
                                    polyline points={
                                        @for point in segment.iter().flatten() {
                                            @let y = y_axis.to_pixel(point.y);
                                            (x_axis.to_pixel(point.x_start)) "," (y) " "
                                            (x_axis.to_pixel(point.x_end)) "," (y) " "
                                        }
                                    } {}
                                }
                            }
                            @for &Point { x_start, x_end, y } in series.points.iter().flatten() {
                                @let x = x_start.midpoint(x_end);
                                circle cx=(x_axis.to_pixel(x)) cy=(y_axis.to_pixel(y)) r="3" {
                                    title { (series.name) ": " (format_y(y)) " at " (format_x(x)) }
                                }
                            }
                        }
                    }
                }
            }
        }
    }
}
