//! What the connections of an I/O thread share. The thread lends it to one iteration at a time.

use std::sync::Arc;

use super::{
    incoming::IncomingCalls, inline_policy::InlineBudget, poll_pacer::PollPacer,
    round_timer::RoundTimer, stream_limit::ThreadLoad,
};
use crate::call::SharedCall;

#[derive(Default)]
pub(super) struct ThreadState {
    pub(super) incoming: IncomingCalls,
    /// The calls whose handlers the thread runs next.
    pub(super) inline_calls: Vec<Arc<SharedCall>>,
    pub(super) inline_budget: InlineBudget,
    pub(super) round_timer: RoundTimer,
    pub(super) load: ThreadLoad,
    pub(super) pacer: PollPacer,
}
