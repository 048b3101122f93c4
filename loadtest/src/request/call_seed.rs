use crate::expression::Value;

/// Determines a call's random values, and its request and CSV row.
#[derive(Clone, Copy, Default)]
pub(crate) struct CallSeed {
    pub(crate) seed: u64,
    pub(crate) index: u64,
    /// The index into the method's list of requests and into its CSV rows, modulo their lengths.
    pub(crate) request_index: u64,
}

/// The inputs of a call's metadata and messages, apart from the clock.
#[derive(Clone, Copy, Default)]
pub(crate) struct CallInputs<'a> {
    pub(crate) seed: CallSeed,
    /// The values that earlier steps captured. Empty when input is validated, and in a dry run.
    pub(crate) variables: &'a [Value<'static>],
    /// Distinguishes the calls that a thread has in flight.
    pub(crate) call_key: usize,
    pub(crate) thread_index: usize,
}

impl From<CallSeed> for CallInputs<'_> {
    fn from(seed: CallSeed) -> Self {
        Self { seed, ..Self::default() }
    }
}
