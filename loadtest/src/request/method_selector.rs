//! Assigns each call a method, and an index into that method's list of requests.
//!
//! The request index is the number of earlier calls to the same method. Every thread counts the
//! calls of all threads, so that the index depends only on the seed.

use super::{call_seed::CallSeed, workload::Workload};

pub(crate) struct MethodSelector<'a> {
    workload: &'a Workload,
    seed: u64,
    /// The number of calls counted so far, in total and per method.
    counted_calls: u64,
    call_counts: Vec<u64>,
    needs_counting: bool,
}

impl<'a> MethodSelector<'a> {
    pub(crate) fn new(workload: &'a Workload, seed: u64) -> Self {
        let methods = workload.methods();
        let has_list = methods.iter().any(|it| it.messages.len() > 1 || it.scope.rows.is_some());
        let call_counts = vec![0; methods.len()];
        let needs_counting = workload.entry_count() > 1 && has_list;
        Self { workload, seed, counted_calls: 0, call_counts, needs_counting }
    }

    /// Returns the method index and the seed of the call at `index`, which must not decrease
    /// between calls.
    pub(crate) fn select_method(&mut self, index: u64) -> (usize, CallSeed) {
        while self.needs_counting && self.counted_calls < index {
            self.call_counts[self.workload.choose_method(self.seed, self.counted_calls)] += 1;
            self.counted_calls += 1;
        }
        let method = self.workload.choose_method(self.seed, index);
        let request_index = if self.needs_counting { self.call_counts[method] } else { index };
        (method, CallSeed { seed: self.seed, index, request_index })
    }
}
