//! The weighted mix of methods in a run.

use anyhow::Result;

use super::{
    method::{Message, Method},
    spec::{EntrySpec, SharedCallOptions},
};
use crate::random::{self, RandomStream};

/// The entries of a run, mixed by weight. An entry is one method, or a sequence of steps.
pub(crate) struct Workload {
    /// The steps of all entries, in order.
    methods: Vec<Method>,
    /// The index in `methods` of each entry's first step.
    first_indexes: Vec<usize>,
    /// The cumulative weights of the entries.
    weights: Vec<f64>,
}

impl Workload {
    /// `entries` must not be empty, and each needs a step and a positive weight.
    pub(crate) fn prepare(entries: Vec<EntrySpec>, options: &SharedCallOptions) -> Result<Self> {
        let mut workload = Self { methods: vec![], first_indexes: vec![], weights: vec![] };
        for entry in entries {
            workload.first_indexes.push(workload.methods.len());
            workload.weights.push(workload.weights.last().unwrap_or(&0.0) + entry.weight);
            workload.methods.extend(entry.prepare(options)?);
        }
        Ok(workload)
    }

    pub(super) fn entry_count(&self) -> usize {
        self.weights.len()
    }

    #[inline]
    pub(crate) fn methods(&self) -> &[Method] {
        &self.methods
    }

    /// The maximum memory that the request of one in-flight call uses. Fixed requests are shared.
    pub(crate) fn max_request_bytes_per_call(&self) -> usize {
        let get_request_bytes = |method: &Method, message: &Message| match message {
            Message::Fixed(framed) if method.client_streams => framed.len(),
            Message::Fixed(_) => 0,
            Message::Templated(encoder) => encoder.size_hint(),
        };
        let sizes = self.methods.iter().flat_map(|method| {
            method.messages.iter().map(move |message| get_request_bytes(method, message))
        });
        sizes.max().unwrap_or(0)
    }

    /// Returns the index in [`methods`](Self::methods) of the first step of the call at `index`.
    pub(super) fn choose_method(&self, seed: u64, index: u64) -> usize {
        match &self.weights[..] {
            [] | [_] => 0,
            [bounds @ .., sum] => {
                let point = random::new_call_rng(seed, index, RandomStream::Method).f64() * sum;
                self.first_indexes[bounds.partition_point(|bound| *bound <= point)]
            }
        }
    }
}
