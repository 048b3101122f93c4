//! Progress on standard error: a panel that redraws itself on a terminal, plain lines elsewhere.

use std::{
    collections::VecDeque,
    env,
    io::{self, IsTerminal, Write},
    time::{Duration, Instant},
};

use raincheck_wire::text::escape_control_characters;

use crate::{
    engine::{ProgressUpdate, RunControl},
    format::{format_count, format_millis, format_optional_millis, format_rate},
    load::Load,
    report::Calls,
    text::truncate_text,
};

const BAR_WIDTH: usize = 30;
const HISTORY_LENGTH: usize = 30;

pub(crate) struct ProgressDisplay<'a> {
    load: &'a Load,
    is_terminal: bool,
    /// The call counts so far, and how many of those calls were in the warm-up.
    calls: Calls,
    warmup_calls: u64,
    in_flight: i64,
    last_update: Duration,
    last_error: Option<String>,
    /// Recent goodput and p99.
    history: VecDeque<[f64; 2]>,
    lines_drawn: usize,
}

impl<'a> ProgressDisplay<'a> {
    pub(crate) fn new(load: &'a Load) -> Self {
        Self {
            load,
            is_terminal: io::stderr().is_terminal()
                && env::var_os("TERM").is_some_and(|name| name != "dumb"),
            calls: Calls::default(),
            warmup_calls: 0,
            in_flight: 0,
            last_update: Duration::ZERO,
            last_error: None,
            history: VecDeque::new(),
            lines_drawn: 0,
        }
    }

    /// Displays progress and never returns. Dropping the display erases its panel.
    pub(crate) async fn show(&mut self, control: &RunControl) {
        let period = Duration::from_millis(if self.is_terminal { 500 } else { 1000 });
        // Workers publish progress every 100 ms from the start, so sample shortly after that.
        let mut next = period + Duration::from_millis(20);
        loop {
            let Some(start) = control.start_time() else {
                tokio::time::sleep(period / 5).await;
                continue;
            };
            tokio::time::sleep_until((start + next).into()).await;
            while start + next <= Instant::now() {
                next += period;
            }
            let elapsed = next - period - Duration::from_millis(20);
            let text = self.update(control.take_progress(), elapsed, control.is_stopping());
            let _ = io::stderr().write_all(text.as_bytes());
        }
    }

    fn update(&mut self, progress: ProgressUpdate, elapsed: Duration, is_stopping: bool) -> String {
        let per_second = |calls: u64| calls as f64 / (elapsed - self.last_update).as_secs_f64();
        let goodput = per_second(progress.calls.ok);
        let errors = per_second(progress.calls.failed + progress.calls.unsent);
        let p50 = progress.latency.millis(0.5);
        let p99 = progress.latency.millis(0.99);
        self.last_update = elapsed;
        self.calls.add(&progress.calls);
        self.in_flight += progress.in_flight_change;
        self.last_error = progress.sample_error.or(self.last_error.take());
        let is_warming_up = elapsed <= self.load.warmup;
        if is_warming_up {
            self.warmup_calls = self.calls.planned;
        }
        let phase = match (is_stopping, is_warming_up) {
            (true, _) => "  stopping",
            (_, true) => "  warming up",
            _ => "",
        };
        let seconds = elapsed.as_secs_f64();
        let in_flight = format_count(self.in_flight.max(0) as u64);
        let goodput_text = format_rate(goodput);
        let errors_text = format_rate(errors);
        let p50_text = format_optional_millis(p50);
        let p99_text = format_optional_millis(p99);
        if !self.is_terminal {
            return format!(
                "{seconds:>4.0} s  ok {goodput_text}  not ok {errors_text}  p50 {p50_text}  p99 {p99_text}  in flight {in_flight}{phase}\n"
            );
        }
        if self.history.len() == HISTORY_LENGTH {
            self.history.pop_front();
        }
        self.history.push_back([goodput, p99.unwrap_or(0.0)]);
        let Calls { ok, failed, unsent, .. } = self.calls;
        let mut lines = vec![
            format!("{}  {seconds:.1} s{phase}", self.render_bar(elapsed)),
            format!("{}  ok {goodput_text}, not ok {errors_text}", self.render_sparkline(0)),
            format!("{}  p99 {p99_text}, p50 {p50_text}", self.render_sparkline(1)),
            format!(
                "{} ok, {} failed, {} unsent, {in_flight} in flight",
                format_count(ok),
                format_count(failed),
                format_count(unsent)
            ),
        ];
        if progress.max_lag > 0 {
            lines[2] += &format!(", lag up to {}", format_millis(progress.max_lag as f64 / 1e6));
        }
        lines.extend(self.last_error.iter().map(|error| {
            format!("\x1b[31m{}\x1b[0m", escape_control_characters(&truncate_text(error, 200)))
        }));
        // With wrapping off, each line takes one row however narrow the terminal is.
        let panel =
            format!("{}\x1b[?7l{}\x1b[?7h\n", self.build_erase_sequence(), lines.join("\n"));
        self.lines_drawn = lines.len();
        panel
    }

    fn render_bar(&self, elapsed: Duration) -> String {
        let by_time =
            elapsed.as_secs_f64() / (self.load.warmup.as_secs_f64() + self.load.profile.seconds());
        let by_calls = self
            .load
            .total
            .map_or(0.0, |total| (self.calls.planned - self.warmup_calls) as f64 / total as f64);
        let filled = (by_time.max(by_calls).min(1.0) * BAR_WIDTH as f64) as usize;
        "█".repeat(filled) + &"░".repeat(BAR_WIDTH - filled)
    }

    fn render_sparkline(&self, series: usize) -> String {
        const LEVELS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
        let values = self.history.iter().map(|values| values[series]);
        let highest = values.clone().fold(f64::MIN_POSITIVE, f64::max);
        let line: String =
            values.map(|value| LEVELS[(value / highest * 7.0).round() as usize]).collect();
        format!("{line:<HISTORY_LENGTH$}")
    }

    fn build_erase_sequence(&self) -> String {
        if self.lines_drawn == 0 {
            String::new()
        } else {
            format!("\r\x1b[{}A\x1b[J", self.lines_drawn)
        }
    }
}

impl Drop for ProgressDisplay<'_> {
    fn drop(&mut self) {
        let _ = io::stderr().write_all(self.build_erase_sequence().as_bytes());
    }
}
