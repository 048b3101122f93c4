//! An expression that is ready to be evaluated.

use anyhow::{Result, anyhow, bail, ensure};
use cel::{ExecutionError, IdedExpr};

use super::{
    analyzer::{Analysis, Analyzer, Usage},
    compiled::{Compiler, Node},
    interpreter::{ENVIRONMENT, interpret},
    scope::{Bindings, Root, Scope},
    types::Type,
    value::Value,
};

const MAX_SOURCE_BYTES: usize = 2000;

/// The parser's own limit of 96 overflows the stack of a debug build.
const MAX_NESTING_DEPTH: u16 = 24;

pub(crate) struct Program {
    pub(crate) source: String,
    pub(crate) result_type: Type,
    expression: IdedExpr,
    analysis: Analysis,
    pub(super) compiled: Option<Node>,
}

impl Program {
    /// Compiles an expression whose value is a boolean.
    pub(crate) fn compile_check(source: &str, scope: &Scope) -> Result<Self> {
        let program = Self::compile(source, scope)?;
        let is_boolean = matches!(program.result_type, Type::Bool | Type::Dynamic)
            && matches!(program.evaluate_defaults(scope)?, None | Some(Value::Bool(_)));
        ensure!(is_boolean, "the value is not a boolean; add a comparison, such as == 1");
        Ok(program)
    }

    /// Compiles an expression whose value is stored in a variable.
    pub(crate) fn compile_capture(source: &str, scope: &Scope) -> Result<Self> {
        let program = Self::compile(source, scope)?;
        if let list @ (Type::List(_) | Type::Map(_)) = &program.result_type {
            bail!("a variable cannot hold a {list}; select one element");
        }
        program.evaluate_defaults(scope)?;
        Ok(program)
    }

    fn compile(source: &str, scope: &Scope) -> Result<Self> {
        ensure!(
            source.len() <= MAX_SOURCE_BYTES,
            "the expression has {} bytes, more than {MAX_SOURCE_BYTES}",
            source.len()
        );
        let parser = ENVIRONMENT.parser().max_recursion_depth(MAX_NESTING_DEPTH);
        let mut expression =
            parser.parse(source).map_err(|errors| match errors.errors.first() {
                Some(error) => anyhow!("column {}: {}", error.pos.1, error.msg),
                None => anyhow!("syntax error"),
            })?;
        let mut analyzer = Analyzer::new(&ENVIRONMENT, scope);
        let result_type = analyzer.analyze(&mut expression)?;
        let analysis = analyzer.analysis;
        let compiled = Compiler { scope, regexes: &analysis.regexes }.compile(&expression);
        Ok(Self { source: source.trim().into(), result_type, expression, analysis, compiled })
    }

    /// Evaluates the expression on empty messages, which reveals arguments of the wrong type.
    /// Returns `None` if it needs other values, such as an element of a list.
    fn evaluate_defaults(&self, scope: &Scope) -> Result<Option<Value<'static>>> {
        let is_type_error = |error: &anyhow::Error| {
            matches!(
                error.downcast_ref(),
                Some(
                    ExecutionError::NoSuchOverload(_)
                        | ExecutionError::UnexpectedType { .. }
                        | ExecutionError::UnsupportedBinaryOperator(..)
                )
            )
        };
        match self.interpret(scope, &Bindings::default()) {
            _ if self.analysis.has_dynamic_input => Ok(None),
            Err(error) if is_type_error(&error) => Err(error),
            result => Ok(result.ok()),
        }
    }

    pub(crate) fn reads_request(&self) -> bool {
        self.analysis.usage[Root::Request as usize] != Usage::Unused
    }

    /// Evaluates a check. `scope` must be the one that it was compiled with.
    pub(crate) fn test(&self, scope: &Scope, bindings: &Bindings) -> Result<bool> {
        if let Some(result) = self.compiled.as_ref().and_then(|node| node.test(scope, bindings)) {
            return Ok(result);
        }
        match self.interpret(scope, bindings).map_err(redact_values)? {
            Value::Bool(result) => Ok(result.into_inner()),
            _ => bail!("the value is not a boolean"),
        }
    }

    /// Evaluates a capture. `scope` must be the one that it was compiled with.
    pub(crate) fn evaluate(&self, scope: &Scope, bindings: &Bindings) -> Result<Value<'static>> {
        match self.compiled.as_ref().and_then(|node| node.evaluate(scope, bindings)) {
            Some(value) => Ok(value.into_static()),
            None => self.interpret(scope, bindings).map_err(redact_values),
        }
    }

    pub(super) fn interpret(&self, scope: &Scope, bindings: &Bindings) -> Result<Value<'static>> {
        interpret(&self.expression, &self.analysis, scope, bindings)
    }
}

/// Removes the operands from an interpreter error, since reports must not contain request data.
fn redact_values(error: anyhow::Error) -> anyhow::Error {
    let Some(cause) = error.downcast_ref::<ExecutionError>() else { return error };
    match cause {
        // These name only functions and types.
        ExecutionError::NoSuchOverload(_) | ExecutionError::UnexpectedType { .. } => error,
        ExecutionError::NoSuchKey(_) => anyhow!("No such key"),
        ExecutionError::IndexOutOfBounds(_) => anyhow!("Index out of bounds"),
        ExecutionError::DivisionByZero(_) => anyhow!("Division by zero"),
        ExecutionError::RemainderByZero(_) => anyhow!("Remainder by zero"),
        ExecutionError::Overflow(operator, ..) => anyhow!("Overflow in '{operator}'"),
        ExecutionError::FunctionError { function, .. } => {
            anyhow!("Invalid argument of '{function}'")
        }
        ExecutionError::IterationBudgetExceeded { .. } => anyhow!("Too many iterations"),
        _ => anyhow!("Invalid operand"),
    }
}
