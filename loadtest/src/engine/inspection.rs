//! Evaluates a method's checks and captures on the response messages of one attempt.

use std::{borrow::Cow, mem};

use anyhow::Result;
use bytes::Bytes;
use raincheck_wire::{framing::PREFIX_BYTES, status::Code};

use super::outcome::AttemptOutcome;
use crate::{
    expression::{Bindings, Value},
    report::CheckCounts,
    request::{CallInputs, Method, unframe_message},
};

/// Allocates nothing for a fixed request whose responses each arrive in one chunk and pass.
#[derive(Default)]
pub(super) struct Inspection(Option<Box<State>>);

#[derive(Default)]
struct State {
    /// A templated request that an expression reads. Building it again could give another time.
    request: Option<Bytes>,
    /// The start of a message whose end has not arrived.
    partial_message: Vec<u8>,
    first_failure: Option<String>,
    /// The captures of the latest message, or why one of them failed.
    captured: Option<Result<Vec<Value<'static>>, String>>,
}

impl Inspection {
    pub(super) fn retain_request(&mut self, framed: Bytes) {
        self.get_state().request = Some(framed);
    }

    fn get_state(&mut self) -> &mut State {
        self.0.get_or_insert_default()
    }

    /// Inspects the next `message_count` messages, which `chunk` must complete. `counts` is empty
    /// for a call that is not measured.
    #[inline(never)]
    pub(super) fn inspect_chunk(
        &mut self,
        (chunk, message_count): (&[u8], u64),
        method: &Method,
        call: CallInputs,
        counts: &mut [CheckCounts],
    ) {
        let partial = self.0.as_mut().map(|state| mem::take(&mut state.partial_message));
        let mut buffer = partial.unwrap_or_default();
        let mut rest = chunk;
        if !buffer.is_empty() {
            buffer.extend_from_slice(chunk);
            if message_count == 0 {
                self.get_state().partial_message = buffer;
                return;
            }
            rest = &buffer;
        }
        for framed in (0..message_count).map_while(|_| split_message(&mut rest)) {
            if let Err(error) = self.inspect_message(framed, method, &call, counts) {
                self.get_state().first_failure.get_or_insert_with(|| format!("{error:#}"));
            }
        }
        if !rest.is_empty() {
            self.get_state().partial_message = rest.into();
        }
    }

    fn inspect_message(
        &mut self,
        framed: &[u8],
        method: &Method,
        call: &CallInputs,
        counts: &mut [CheckCounts],
    ) -> Result<()> {
        let Method { expectations, scope, .. } = method;
        let request = match self.0.as_ref().and_then(|state| state.request.as_ref()) {
            Some(retained) => Some(Cow::Borrowed(retained)),
            None if expectations.reads_request => Some(method.build_message(*call, 0)?),
            None => None,
        };
        let request =
            request.as_ref().map(|framed| unframe_message(framed, usize::MAX)).transpose()?;
        let bindings = Bindings {
            response: &unframe_message(framed, expectations.max_message_bytes)?,
            request: request.as_deref().unwrap_or_default(),
            row_index: call.seed.request_index,
            variables: call.variables,
        };
        let mut failure = None;
        for (index, check) in expectations.checks.iter().enumerate() {
            let result = check.test(scope, &bindings);
            let has_passed = matches!(result, Ok(true));
            if let Some(counts) = counts.get_mut(index) {
                *(if has_passed { &mut counts.passed } else { &mut counts.failed }) += 1;
            }
            if !has_passed && failure.is_none() {
                failure = Some(match result {
                    Ok(_) => check.source.clone(),
                    Err(error) => format!("{}: {error:#}", check.source),
                });
            }
        }
        if !expectations.captures.is_empty() {
            let values = expectations.captures.iter().map(|(name, program)| {
                let value = program.evaluate(scope, &bindings);
                value.map_err(|error| format!("cannot capture {name}: {error:#}"))
            });
            let captured = values.collect();
            self.get_state().captured = Some(captured);
        }
        if let Some(failure) = failure {
            self.get_state().first_failure.get_or_insert(failure);
        }
        Ok(())
    }

    /// Applies the method's expectations to `outcome`. On success, appends the captured values to
    /// `variables`.
    pub(super) fn apply_expectations(
        &mut self,
        outcome: &mut AttemptOutcome,
        method: &Method,
        variables: &mut Vec<Value<'static>>,
    ) {
        let expectations = &method.expectations;
        let (failure, captured) =
            self.0.take().map_or((None, None), |state| (state.first_failure, state.captured));
        match (outcome.code == Code::Ok, expectations.is_expected(outcome.code)) {
            (true, false) => outcome.fail_check("the status OK was not expected"),
            (false, true) => outcome.accept_server_status(),
            (true, true) | (false, false) => {}
        }
        if !outcome.is_success() {
            return;
        }
        match (failure, captured) {
            (Some(failure), _) | (None, Some(Err(failure))) => {
                outcome.fail_check(failure);
            }
            (None, Some(Ok(values))) => variables.extend(values),
            (None, None) if outcome.code == Code::Ok && !expectations.captures.is_empty() => {
                outcome.fail_check("the response has no message to capture");
            }
            (None, None) => {}
        }
    }
}

/// Removes the first framed message from `body`, if it is complete.
fn split_message<'a>(body: &mut &'a [u8]) -> Option<&'a [u8]> {
    let [_, length @ ..] = *body.first_chunk::<PREFIX_BYTES>()?;
    body.split_off(..PREFIX_BYTES + u32::from_be_bytes(length) as usize)
}
