//! A call that waits for its method's concurrency limit.

use std::{num::NonZeroU64, sync::Arc};

use super::refusal::RefusalReason;

/// Identifies a call in its method's backlog. A value is never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct BacklogTicket(NonZeroU64);

impl BacklogTicket {
    pub(crate) const FIRST: Self = Self(NonZeroU64::MIN);

    pub(crate) fn add_offset(self, offset: u32) -> Self {
        Self(self.0.saturating_add(offset.into()))
    }
}

/// What admission can do with a call in a backlog. Neither has an effect on a call that has ended.
pub(crate) trait WaitingCall: Send + Sync {
    fn start(self: Arc<Self>);
    fn refuse(&self, reason: RefusalReason);
}
