//! What a call's response must satisfy, and what later steps take from it.

use std::collections::HashSet;

use anyhow::{Context, Result, ensure};
use raincheck_wire::status::{self, Code};

use crate::{
    expression::{Program, Scope},
    text,
};

/// The default limit on a response message that is buffered for an expression.
const MAX_DECODED_BYTES: usize = 64 << 20;

/// The expectations as the command line or a scenario gives them.
#[derive(Clone, Default)]
pub(crate) struct ExpectationSpec {
    /// Empty means OK.
    pub(crate) codes: Vec<Code>,
    pub(crate) checks: Vec<String>,
    /// The name and the expression of each variable.
    pub(crate) captures: Vec<(String, String)>,
}

pub(crate) struct Expectations {
    codes: Vec<Code>,
    pub(crate) checks: Vec<Program>,
    pub(crate) captures: Vec<(String, Program)>,
    pub(crate) max_message_bytes: usize,
    /// Whether a call succeeds exactly if its status is OK.
    pub(crate) is_default: bool,
    pub(crate) reads_response: bool,
    pub(crate) reads_request: bool,
}

impl ExpectationSpec {
    pub(super) fn compile(
        self,
        scope: &Scope,
        max_message_bytes: Option<usize>,
    ) -> Result<Expectations> {
        let compile_check = |source: &String| {
            let context = || format!("the check {:?}", text::truncate_text(source, 200));
            Program::compile_check(source, scope).with_context(context)
        };
        let mut sources = HashSet::new();
        let unique_sources = self.checks.iter().filter(|&source| sources.insert(source.trim()));
        let checks: Vec<_> = unique_sources.map(compile_check).collect::<Result<_>>()?;
        let compile_capture = |(name, source): (String, String)| {
            let program = Program::compile_capture(&source, scope);
            Ok((name.clone(), program.with_context(|| format!("the capture {name}"))?))
        };
        let captures: Vec<_> =
            self.captures.into_iter().map(compile_capture).collect::<Result<_>>()?;
        let reads_response = !checks.is_empty() || !captures.is_empty();
        let codes = if self.codes.is_empty() { vec![Code::Ok] } else { self.codes };
        ensure!(
            !reads_response || codes.contains(&Code::Ok),
            "checks and captures read the response of an OK call; add OK to expect-status"
        );
        let mut programs = checks.iter().chain(captures.iter().map(|(_, program)| program));
        let default_max_bytes = if reads_response { MAX_DECODED_BYTES } else { usize::MAX };
        Ok(Expectations {
            max_message_bytes: max_message_bytes.unwrap_or(default_max_bytes),
            is_default: !reads_response && codes == [Code::Ok],
            reads_request: programs.any(Program::reads_request),
            reads_response,
            codes,
            checks,
            captures,
        })
    }
}

impl Expectations {
    pub(crate) fn is_expected(&self, code: Code) -> bool {
        self.codes.contains(&code)
    }
}

/// Parses the name of a status code, in any case.
pub(crate) fn parse_status_code(name: &str) -> Result<Code> {
    let code = status::parse_code_name(&name.trim().to_uppercase());
    code.with_context(|| text::suggest_correction(name, status::CODE_NAMES))
}
