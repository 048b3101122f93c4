//! [`Batch`]: the items that a worker has taken, and their calls.

use tonic::Status;
use tracing::Span;

use super::completion::Completion;
use crate::call::Call;

/// What a worker returns: one result for each item, in order, or an error that fails every call.
pub type BatchResult<R> = Result<Vec<Result<R, Status>>, Status>;

/// Items in the order of their submission. Dropping a batch fails its calls with INTERNAL.
#[derive(Debug)]
pub struct Batch<T, C> {
    /// The items, which a worker may take or change.
    pub items: Vec<T>,
    /// The hold or promise of each item.
    pub completions: Vec<C>,
}

impl<T, C: Completion> Batch<T, C> {
    pub(super) fn with_capacity(item_count: usize) -> Self {
        Self { items: Vec::with_capacity(item_count), completions: Vec::with_capacity(item_count) }
    }

    /// Completes the calls in order with `results`, and wakes the server's threads once. A call for
    /// which there is no result fails with INTERNAL.
    pub fn complete(self, results: impl IntoIterator<Item = Result<C::Output, Status>>) {
        crate::wake::batch(|| {
            for (completion, result) in self.completions.into_iter().zip(results) {
                completion.complete(result);
            }
        });
    }

    /// Fails every call with `status`.
    pub fn fail(self, status: Status) {
        self.complete(std::iter::repeat_with(|| Err(status.clone())));
    }
}

/// Returns the span from `create_span`, linked to and from each of `calls` that is sampled. If none
/// is, returns a disabled span without calling it.
pub fn link_span<'a>(
    calls: impl IntoIterator<Item = &'a Call>,
    create_span: impl FnOnce() -> Span,
) -> Span {
    let sampled: Vec<_> =
        calls.into_iter().map(Call::span).filter(|span| !span.is_none()).collect();
    if sampled.is_empty() {
        return Span::none();
    }
    let span = create_span();
    // Reading a span's context starts the span, so its own links are added before calls link to it.
    sampled.iter().for_each(|call| _ = span.follows_from(call));
    sampled.iter().for_each(|call| _ = call.follows_from(&span));
    span
}
