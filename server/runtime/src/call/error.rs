//! The error of postponing a response.

use tonic::Status;

/// Why a response cannot be postponed. `?` converts it into a [`Status`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CallError {
    /// The request did not come through a Raincheck server or [`crate::testing`].
    #[error(
        "the response cannot be postponed: the request did not come through a Raincheck server"
    )]
    NoCall,
    /// The response has been sent, or the call was cancelled or timed out.
    #[error("the response cannot be postponed: the call has already ended")]
    Answered,
}

impl From<CallError> for Status {
    fn from(error: CallError) -> Self {
        Self::internal(error.to_string())
    }
}
