//! Lets part of a handler keep running after its client has cancelled.

use super::handle::Call;

/// While it exists, the call keeps its admission permit and accepts new holds, even after its client
/// has cancelled. Unlike a hold, it does not delay the response.
pub(crate) struct KeepAlive(Call);

impl KeepAlive {
    /// Returns `None` if `call` is already finished, since its permit may have been released.
    pub(crate) fn acquire(call: &Call) -> Option<Self> {
        call.0.acquire_keep_alive().then(|| Self(call.clone()))
    }
}

impl Drop for KeepAlive {
    fn drop(&mut self) {
        self.0.0.release_keep_alive();
    }
}
