//! Stream identifiers (RFC 9113, section 5.1.1).

/// Identifies a stream within its connection. Ids are never reused.
#[derive(Clone, Copy, Debug, Default, Hash, PartialEq, Eq, PartialOrd, Ord)]
pub struct StreamId(u32);

impl StreamId {
    /// The id of frames that apply to the whole connection.
    pub(crate) const CONNECTION: Self = Self(0);

    pub(crate) const MAX: Self = Self((1 << 31) - 1);

    /// Ignores the reserved bit.
    pub(crate) fn from_wire(value: u32) -> Self {
        Self(value & Self::MAX.0)
    }

    pub(crate) fn is_client_initiated(self) -> bool {
        self.0 % 2 == 1
    }

    /// The lowest client-initiated id above this one, unless ids are exhausted.
    pub(crate) fn next_client_id(self) -> Option<Self> {
        Some(Self((self.0 + 1) | 1)).filter(|next| *next <= Self::MAX)
    }
}

impl From<StreamId> for u32 {
    fn from(stream_id: StreamId) -> Self {
        stream_id.0
    }
}
