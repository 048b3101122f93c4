//! The exported histograms of one method.

use std::sync::Arc;

use opentelemetry::{KeyValue, metrics::Meter};
use opentelemetry_semantic_conventions::{attribute::RPC_METHOD, metric::RPC_SERVER_CALL_DURATION};
use raincheck_wire::trace::CALL_DURATION_BOUNDS;
use tonic::Code;

use super::{
    histogram::{Metric, OtelHistogram, Series},
    outcome::{PhaseDurations, summarize_call},
};

pub(super) const CALL_DURATION: Metric = Metric {
    name: RPC_SERVER_CALL_DURATION,
    unit: "s",
    help: "Time from a call's arrival to its response",
    bounds: CALL_DURATION_BOUNDS,
};

pub(super) const PHASE_DURATION: Metric = Metric {
    name: "raincheck.server.phase.duration",
    unit: "s",
    help: "Time that an admitted call spent in each phase",
    bounds: Metric::SECONDS,
};

#[derive(Clone)]
pub(crate) struct OtelExport {
    pub(super) meter: Meter,
    calls: OtelHistogram,
    phases: OtelHistogram,
}

impl OtelExport {
    pub(crate) fn new(meter: Meter) -> Self {
        Self {
            calls: CALL_DURATION.build_otel_histogram(&meter),
            phases: PHASE_DURATION.build_otel_histogram(&meter),
            meter,
        }
    }
}

pub(super) struct MethodMetrics {
    pub(super) name: Arc<str>,
    pub(super) by_code: Vec<(Code, Series)>,
    pub(super) by_phase: [Series; 4],
}

impl MethodMetrics {
    pub(super) fn new(name: Arc<str>, export: Option<&OtelExport>) -> Self {
        let by_phase = PhaseDurations::NAMES.map(|phase| {
            let labels =
                vec![KeyValue::new(RPC_METHOD, name.clone()), KeyValue::new("phase", phase)];
            Series::new(&PHASE_DURATION, labels, export.map(|export| &export.phases))
        });
        Self { name, by_code: Vec::new(), by_phase }
    }

    pub(super) fn record(
        &mut self,
        code: Code,
        phase_seconds: Option<&[f64; 4]>,
        export: Option<&OtelExport>,
    ) {
        let mut total = 0.0;
        if let Some(phase_seconds) = phase_seconds {
            for (series, seconds) in self.by_phase.iter_mut().zip(phase_seconds) {
                series.record(*seconds);
                total += seconds;
            }
        }
        self.get_code_series(code, export).record(total);
    }

    /// Moves the counts of `other` here.
    pub(super) fn absorb(&mut self, other: &mut Self) {
        for (code, series) in &mut other.by_code {
            self.get_code_series(*code, None).counts.absorb(&mut series.counts);
        }
        for (own, series) in self.by_phase.iter_mut().zip(&mut other.by_phase) {
            own.counts.absorb(&mut series.counts);
        }
    }

    fn get_code_series(&mut self, code: Code, export: Option<&OtelExport>) -> &mut Series {
        let index =
            self.by_code.iter().position(|(known, _)| *known == code).unwrap_or_else(|| {
                let labels = summarize_call(&self.name, code).to_attributes().collect();
                self.by_code.push((
                    code,
                    Series::new(&CALL_DURATION, labels, export.map(|export| &export.calls)),
                ));
                self.by_code.len() - 1
            });
        &mut self.by_code[index].1
    }
}
