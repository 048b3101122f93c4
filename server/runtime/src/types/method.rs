//! The identity of a method, and how its calls are limited and run.

/// The index of a method in the admission controller's method table.
#[derive(Clone, Copy, Debug)]
pub(crate) struct MethodId(pub(crate) u32);

impl MethodId {
    pub(crate) fn index(self) -> usize {
        self.0 as usize
    }
}

/// The limit that a call counts against.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LimitClass {
    Regular,
    LongLived,
    Critical,
}

/// The executor on which a call's handler runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ExecutorKind {
    Pool,
    Critical,
    /// The I/O thread of the call's connection, because the method is marked so.
    Inline,
    /// That I/O thread too, for as long as the method's handler is short.
    InlineIfShort,
}

impl ExecutorKind {
    pub(crate) fn is_inline(self) -> bool {
        matches!(self, Self::Inline | Self::InlineIfShort)
    }
}

/// The index at which the run time of a method's handler is estimated.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct RunTimeSlot(pub(crate) u16);

impl RunTimeSlot {
    /// The slot for the method's polls that only buffer part of a request message.
    pub(crate) fn to_buffering_slot(self) -> Self {
        Self(self.0 | 1)
    }
}
