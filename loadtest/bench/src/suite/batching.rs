//! A service that runs its calls in batches, on a simulated device.

use anyhow::Result;
use raincheck_bench::BATCH_OVERHEAD;

use crate::harness::{Bench, LoadGenerator, Table, report};

const BATCH_ITEMS: u32 = 32;
const ITEM_MICROS: u32 = 250;

pub(super) fn measure_goodput(bench: &Bench) -> Result<()> {
    let batch_seconds = BATCH_OVERHEAD.as_secs_f64() + f64::from(BATCH_ITEMS * ITEM_MICROS) / 1e6;
    let capacity = f64::from(BATCH_ITEMS) / batch_seconds;
    let table = Table::new(
        &format!(
            "Batches of up to {BATCH_ITEMS} calls, {capacity:.0} calls a second at most, 100 ms deadline"
        ),
        &[
            "Load",
            "Server",
            "Goodput, % of capacity",
            "Median of OK, ms",
            "p99 of OK, ms",
            "µs of CPU a call",
        ],
    );
    for load_factor in [0.5, 3.0] {
        for (name, command_line) in [
            ("Raincheck's `Batcher`", "tonic-moved --batcher"),
            ("tonic with a channel", "tonic-stock"),
            ("tonic with a channel that refuses above 128 calls", "tonic-stock --max-queued 128"),
        ] {
            let server = bench.serve(&format!("{command_line} --batch-items {BATCH_ITEMS}"))?;
            let data = format!(r#"{{"backend_micros": {ITEM_MICROS}}}"#);
            let flags = format!(
                "{} --rate {} --duration 3s",
                super::overload::FLAGS,
                load_factor * capacity
            );
            let report = LoadGenerator::run(bench, &server, "Work", &data, &flags)?;
            let latencies = &report.total.ok_latency_ms;
            let cpu_micros = server.process.cpu_time()?.as_secs_f64() * 1e6;
            table.print_row(&[
                format!("{load_factor}×"),
                name.into(),
                format!("{:.1}", 100.0 * report::compute_goodput(&report, 1.0..3.0) / capacity),
                format!("{:.1}", latencies.millis(0.5).unwrap_or(f64::NAN)),
                format!("{:.1}", report::get_p99_millis(latencies)),
                format!("{:.0}", cpu_micros / report.total.calls.planned as f64),
            ]);
        }
    }
    Ok(())
}
