use std::{collections::BTreeMap, mem};

use serde::{Deserialize, Serialize};

use super::distribution::Distribution;
use crate::text;

/// The maximum number of distinct texts in a [`TextCounts`]. Further ones count as `OTHER_TEXTS`.
const MAX_TEXTS: usize = 10;
const MAX_TEXT_CHARACTERS: usize = 300;
const OTHER_TEXTS: &str = "(others)";

/// The key in [`Stats::statuses`] and [`Stats::errors`] for calls whose response failed a check.
pub const CHECK_FAILED: &str = "CHECK_FAILED";

/// Call counts by outcome. `planned` is always the sum of the other fields.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Calls {
    /// Calls that were scheduled.
    pub planned: u64,
    /// Calls that received an expected status before their deadline, and passed their checks.
    pub ok: u64,
    /// Calls that ended in any other way, timeouts included.
    pub failed: u64,
    /// Calls that never started, or whose request could not be built.
    pub unsent: u64,
}

impl Calls {
    pub(crate) fn record(&mut self, is_ok: bool) {
        self.planned += 1;
        *(if is_ok { &mut self.ok } else { &mut self.failed }) += 1;
    }

    pub(crate) fn record_unsent(&mut self) {
        self.planned += 1;
        self.unsent += 1;
    }

    pub(crate) fn add(&mut self, other: &Self) {
        add_saturating(&mut self.planned, other.planned);
        add_saturating(&mut self.ok, other.ok);
        add_saturating(&mut self.failed, other.failed);
        add_saturating(&mut self.unsent, other.unsent);
    }

    /// The fraction of planned calls that failed or were not sent.
    pub fn error_ratio(&self) -> f64 {
        self.failed.saturating_add(self.unsent) as f64 / self.planned.max(1) as f64
    }
}

/// Attempt counts. A call that is retried has several attempts.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Attempts {
    /// All attempts.
    pub sent: u64,
    /// Retries under `--retries`.
    pub retries: u64,
    /// Transparent retries of a stream that the server did not process.
    #[serde(default)]
    pub resent: u64,
    /// Attempts whose response had `raincheck-refused`.
    pub refused: u64,
}

/// Occurrence counts of texts from a server, with a limit on distinct texts.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TextCounts(pub BTreeMap<String, u64>);

impl TextCounts {
    pub(crate) fn record(&mut self, text: &str, count: u64) {
        if let Some(sum) = self.0.get_mut(text) {
            return add_saturating(sum, count);
        }
        let distinct_count = self.0.len() - usize::from(self.0.contains_key(OTHER_TEXTS));
        let text = if distinct_count < MAX_TEXTS { text } else { OTHER_TEXTS };
        add_saturating(self.0.entry(text.into()).or_default(), count);
    }

    /// The sum of all counts.
    pub fn total(&self) -> u64 {
        self.0.values().copied().fold(0, u64::saturating_add)
    }

    /// The texts, most frequent first.
    pub(crate) fn by_frequency(&self) -> Vec<(&str, u64)> {
        let mut all: Vec<_> = self.0.iter().map(|(text, count)| (text.as_str(), *count)).collect();
        all.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
        all
    }

    fn add(&mut self, other: &Self) {
        other.by_frequency().into_iter().for_each(|(text, count)| self.record(text, count));
    }
}

/// The messages of streaming calls.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct StreamStats {
    /// Messages sent.
    pub messages_sent: u64,
    /// Messages received.
    pub messages_received: u64,
    /// Messages sent per second.
    pub sent_per_s: f64,
    /// Messages received per second.
    pub received_per_s: f64,
    /// From a call's due time to its first message.
    pub first_message_ms: Distribution,
    /// Between the messages of one call.
    pub message_gap_ms: Distribution,
}

/// How many response messages passed and failed one check.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CheckCounts {
    /// The check's expression.
    pub check: String,
    /// Messages for which the expression was true.
    pub passed: u64,
    /// Messages for which it was false or could not be evaluated.
    pub failed: u64,
}

impl CheckCounts {
    pub(crate) fn is_evaluated(&self) -> bool {
        self.passed > 0 || self.failed > 0
    }
}

/// The results of one method, or of all together.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Stats {
    /// The call counts by outcome.
    pub calls: Calls,
    /// OK calls per second.
    pub goodput_per_s: f64,
    /// The attempt counts.
    pub attempts: Attempts,
    /// Calls by the name of their final status, or [`CHECK_FAILED`].
    pub statuses: BTreeMap<String, u64>,
    /// The calls in `calls.ok` whose status was expected but not OK, by its name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub expected_statuses: BTreeMap<String, u64>,
    /// The results of each check. A call that fails one is in `calls.failed`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub checks: Vec<CheckCounts>,
    /// Calls whose last attempt was refused, by the reason in `raincheck-refused`.
    pub refused: TextCounts,
    /// Failed calls by status and message.
    pub errors: BTreeMap<String, TextCounts>,
    /// From due time to end, over OK and failed calls.
    pub latency_ms: Distribution,
    /// From due time to end, over OK calls.
    pub ok_latency_ms: Distribution,
    /// From due time to end, over failed calls.
    pub failed_latency_ms: Distribution,
    /// From the actual send to the end, over OK and failed calls.
    pub service_time_ms: Distribution,
    /// Present for streaming methods.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stream: Option<StreamStats>,
}

impl Stats {
    /// The latency at `quantile` of the planned calls. Failed and unsent calls count as infinitely
    /// slow.
    pub fn planned_latency_millis(&self, quantile: f64) -> f64 {
        let rank = (quantile * self.calls.planned as f64 - 1e-9).ceil().max(1.0);
        let within = self.ok_latency_ms.millis((rank - 0.5) / self.calls.ok as f64);
        within.filter(|_| rank <= self.calls.ok as f64).unwrap_or(f64::INFINITY)
    }

    /// The number of calls that failed because of a check.
    pub fn count_failed_checks(&self) -> u64 {
        self.errors.get(CHECK_FAILED).map_or(0, TextCounts::total)
    }

    /// The number of calls in `calls.ok` whose status was OK.
    pub(crate) fn count_ok_statuses(&self) -> u64 {
        self.expected_statuses.values().copied().fold(self.calls.ok, u64::saturating_sub)
    }

    pub(crate) fn record_expected_status(&mut self, status: &str, count: u64) {
        match self.expected_statuses.get_mut(status) {
            Some(sum) => add_saturating(sum, count),
            None => drop(self.expected_statuses.insert(status.into(), count)),
        }
    }

    pub(crate) fn record_error(&mut self, status: &str, message: &str, count: u64) {
        match self.errors.get_mut(status) {
            Some(messages) => messages.record(message, count),
            None => self.errors.entry(status.into()).or_default().record(message, count),
        }
    }

    /// Applies `rewrite` to each text from the server, then truncates the text.
    pub(crate) fn rewrite_server_text(&mut self, rewrite: impl Fn(&str) -> String) {
        for counts in self.errors.values_mut().chain([&mut self.refused]) {
            for (text, count) in mem::take(&mut counts.0) {
                *counts
                    .0
                    .entry(text::truncate_text(&rewrite(&text), MAX_TEXT_CHARACTERS))
                    .or_default() += count;
            }
        }
    }

    /// Adds the measurements of `other`. Call [`Self::update_derived_fields`] afterwards.
    pub(super) fn add(&mut self, other: &Self) {
        self.calls.add(&other.calls);
        add_saturating(&mut self.attempts.sent, other.attempts.sent);
        add_saturating(&mut self.attempts.retries, other.attempts.retries);
        add_saturating(&mut self.attempts.resent, other.attempts.resent);
        add_saturating(&mut self.attempts.refused, other.attempts.refused);
        self.refused.add(&other.refused);
        for (status, messages) in &other.errors {
            self.errors.entry(status.clone()).or_default().add(messages);
        }
        for (status, count) in &other.expected_statuses {
            self.record_expected_status(status, *count);
        }
        for counts in &other.checks {
            match self.checks.iter_mut().find(|own| own.check == counts.check) {
                Some(own) => {
                    add_saturating(&mut own.passed, counts.passed);
                    add_saturating(&mut own.failed, counts.failed);
                }
                None => self.checks.push(counts.clone()),
            }
        }
        self.ok_latency_ms.add(&other.ok_latency_ms);
        self.failed_latency_ms.add(&other.failed_latency_ms);
        self.service_time_ms.add(&other.service_time_ms);
        if let Some(other) = &other.stream {
            let stream = self.stream.get_or_insert_default();
            add_saturating(&mut stream.messages_sent, other.messages_sent);
            add_saturating(&mut stream.messages_received, other.messages_received);
            stream.first_message_ms.add(&other.first_message_ms);
            stream.message_gap_ms.add(&other.message_gap_ms);
        }
    }

    pub(super) fn update_derived_fields(&mut self, seconds: f64, streaming_seconds: f64) {
        self.goodput_per_s = per_second(self.calls.ok, seconds);
        self.statuses =
            self.errors.iter().map(|(status, texts)| (status.clone(), texts.total())).collect();
        for (status, count) in &self.expected_statuses {
            add_saturating(self.statuses.entry(status.clone()).or_default(), *count);
        }
        let ok_count = self.count_ok_statuses();
        self.statuses.extend((ok_count > 0).then(|| ("OK".into(), ok_count)));
        self.latency_ms = self.ok_latency_ms.clone();
        self.latency_ms.add(&self.failed_latency_ms);
        if let Some(stream) = &mut self.stream {
            stream.sent_per_s = per_second(stream.messages_sent, streaming_seconds);
            stream.received_per_s = per_second(stream.messages_received, streaming_seconds);
        }
    }
}

/// Saturates, because the counts in a report file can have any value.
pub(super) fn add_saturating(count: &mut u64, amount: u64) {
    *count = count.saturating_add(amount);
}

pub(super) fn per_second(count: u64, seconds: f64) -> f64 {
    if seconds > 0.0 { count as f64 / seconds } else { 0.0 }
}
