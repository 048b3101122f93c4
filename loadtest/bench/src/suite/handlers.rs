//! The latency of a burst by handler thread count, for blocking and for postponing handlers.

use anyhow::Result;

use crate::harness::{Bench, LoadGenerator, Table, chart::Chart};

const CALL_COUNT: f64 = 1000.0;
const CPU_MILLIS: f64 = 0.1;
const WAIT_MILLIS: f64 = 10.0;

pub(super) fn measure_slowest_response(bench: &Bench) -> Result<()> {
    let thread_counts = [4.0, 8.0, 16.0, 32.0, 64.0, 101.0, 256.0];
    let title = "1,000 calls at once, each 0.1 ms of CPU and a 10 ms wait, on one core";
    let table = Table::new(
        &format!("{title}: the slowest reply in ms"),
        &["Handlers", "Blocking", "Postponed", "Formula"],
    );
    let measure = |handlers: &str, predicted: f64| {
        let [blocking, postponed] =
            bench.measure_medians(&["block_micros", "hold_micros"], |wait_field| {
                let server = bench.serve(&format!("raincheck-lab --handlers {handlers}"))?;
                let data = format!(
                    r#"{{"cpu_micros": {}, "{wait_field}": {}}}"#,
                    CPU_MILLIS * 1e3,
                    WAIT_MILLIS * 1e3
                );
                let report = LoadGenerator::run(
                    bench,
                    &server,
                    "Work",
                    &data,
                    &format!("--concurrency {CALL_COUNT} --total {CALL_COUNT}"),
                )?;
                anyhow::ensure!(report.total.calls.ok as f64 == CALL_COUNT, "calls failed");
                Ok(report.total.latency_ms.millis(1.0).unwrap_or(f64::NAN))
            })?;
        table.print_row(&[
            handlers.into(),
            format!("{blocking:.0}"),
            format!("{postponed:.0}"),
            format!("{predicted:.0}"),
        ]);
        anyhow::Ok([blocking, postponed, predicted])
    };
    let rows = thread_counts
        .iter()
        .map(|count| measure(&count.to_string(), predict_latency_millis(*count)))
        .collect::<Result<Vec<_>>>()?;
    measure("auto", predict_latency_millis(f64::INFINITY))?;

    let names = ["Blocking", "Postponed", "Formula for blocking"];
    let lines = names
        .into_iter()
        .enumerate()
        .map(|(index, name)| (name, rows.iter().map(|values| values[index]).collect()))
        .collect();
    Chart {
        title,
        x_label: "Handler threads",
        y_label: "Slowest reply, ms",
        is_y_logarithmic: true,
        x_values: &thread_counts,
        lines,
    }
    .draw(bench, "handlers")
}

/// The predicted latency of the last of N calls on P cores: (N − 1) × CPU time ÷ P + one call's
/// time, given at least P × (1 + wait ÷ CPU time) threads. With fewer threads, calls start only as
/// threads become free.
fn predict_latency_millis(handlers: f64) -> f64 {
    let call_millis = CPU_MILLIS + WAIT_MILLIS;
    (CALL_COUNT - 1.0) * CPU_MILLIS.max(call_millis / handlers) + call_millis
}
