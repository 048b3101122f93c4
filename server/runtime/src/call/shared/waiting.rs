//! The operations that admission performs on a call in a backlog.

use std::sync::Arc;

use super::{event::AbortReason, state::SharedCall};
use crate::{
    types::{RefusalReason, WaitingCall},
    wake,
};

impl WaitingCall for SharedCall {
    fn start(self: Arc<Self>) {
        self.connection.schedule(self.clone());
    }

    fn refuse(&self, reason: RefusalReason) {
        let connection_waker = self.abort_if_not_started(AbortReason::Refuse(reason));
        connection_waker.into_iter().for_each(wake::defer_wake);
    }
}
