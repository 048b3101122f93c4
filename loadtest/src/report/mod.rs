//! The results of a run. These types are the JSON report, field for field.

mod capacity;
mod distribution;
mod generator;
mod histogram;
mod measurements;
mod merge;
mod regression;
mod requirements;
mod run;
mod stats;
mod threshold;
mod timeline;
mod traced;
mod validity;

pub use capacity::{Capacity, Probe};
pub use distribution::Distribution;
pub(crate) use distribution::PERCENTILES;
pub use generator::{BlockReason, GeneratorStats};
pub use measurements::Measurements;
pub(crate) use merge::ReportMerger;
pub(crate) use regression::RegressionLimit;
pub use run::Report;
pub(crate) use run::RunSummary;
pub use stats::{Attempts, CHECK_FAILED, Calls, CheckCounts, Stats, StreamStats, TextCounts};
pub(crate) use threshold::Threshold;
pub use threshold::ThresholdResult;
pub use timeline::{Interval, Timeline};
pub use traced::TracedCall;
