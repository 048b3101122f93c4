//! The result of a write transaction, and its conversion to a gRPC status.

use raincheck_proto::store::WriteResult;
use raincheck_store_common::{
    limits::MAX_MESSAGE_BYTES,
    trailers::{CURRENT_REVISION, FAILED_WRITE},
};
use raincheck_wire::refusal::PUSHBACK;
use smallvec::SmallVec;
use tonic::{Code, Status};

use crate::write_method::WriteMethod;

/// Limits the entries that one Commit reads. The rest of a message is for its other results.
pub(crate) const MAX_COMMIT_READ_BYTES: usize = MAX_MESSAGE_BYTES - (64 << 10);

pub(crate) type WriteResults = SmallVec<WriteResult, 1>;

pub(crate) type WriteOutcome = Result<WriteResults, WriteFailure>;

/// Why a transaction changed nothing. It is a protobuf message because idempotency records store
/// it.
#[derive(Clone, Copy, PartialEq, Eq, prost::Message)]
pub(crate) struct WriteFailure {
    #[prost(enumeration = "FailureKind", tag = "1")]
    pub(crate) kind: i32,
    /// The index of the write that failed.
    #[prost(uint32, tag = "2")]
    pub(crate) write_index: u32,
    /// The revision of that write's key before the transaction.
    #[prost(uint64, tag = "3")]
    pub(crate) current_revision: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
pub(crate) enum FailureKind {
    UnreadableRecord = 0,
    WrongRevision = 1,
    NotANumber = 2,
    Overflow = 3,
    ReusedKey = 4,
    ResponseTooLarge = 5,
    /// The batch, not this transaction, exceeded `MAX_BATCH_READ_BYTES`.
    BatchReadLimit = 6,
}

impl From<FailureKind> for WriteFailure {
    fn from(kind: FailureKind) -> Self {
        Self { kind: kind.into(), ..Self::default() }
    }
}

impl WriteFailure {
    /// Whether a retry should execute again, so that the failure must not be recorded.
    pub(crate) fn is_transient(&self) -> bool {
        self.kind() == FailureKind::BatchReadLimit
    }

    pub(crate) fn into_status(self, method: WriteMethod) -> Status {
        let (code, mut message) = match self.kind() {
            FailureKind::WrongRevision if self.current_revision == 0 => (
                Code::FailedPrecondition,
                "the revision condition failed: the key is absent".into(),
            ),
            FailureKind::WrongRevision => (
                Code::FailedPrecondition,
                format!(
                    "the revision condition failed: the key is at revision {}",
                    self.current_revision
                ),
            ),
            FailureKind::NotANumber => {
                (Code::FailedPrecondition, "the value is not a 64-bit decimal integer".into())
            }
            FailureKind::Overflow => (Code::OutOfRange, "the sum does not fit in 64 bits".into()),
            FailureKind::ResponseTooLarge => (
                Code::OutOfRange,
                format!("the entries read exceed the limit of {MAX_COMMIT_READ_BYTES} bytes"),
            ),
            FailureKind::BatchReadLimit => {
                let mut status = Status::unavailable("concurrent commits read too many bytes");
                status.metadata_mut().as_mut().insert(PUSHBACK, fastrand::u32(10..100).into());
                return status;
            }
            FailureKind::ReusedKey => {
                return Status::invalid_argument(
                    "idempotency-key was already used with another request; make a new key for each write",
                );
            }
            FailureKind::UnreadableRecord => {
                return Status::data_loss("the record of this idempotency-key cannot be read");
            }
        };
        let mut trailers = tonic::metadata::MetadataMap::new();
        if self.kind() == FailureKind::WrongRevision {
            trailers.insert(CURRENT_REVISION, self.current_revision.into());
        }
        if method == WriteMethod::Commit {
            trailers.insert(FAILED_WRITE, self.write_index.into());
            message = format!("writes[{}]: {message}", self.write_index);
        }
        Status::with_metadata(code, message, trailers)
    }
}
