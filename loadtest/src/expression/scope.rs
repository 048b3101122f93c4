//! The names that a call's expressions and templates can use, and their values in one call.

use std::sync::Arc;

use anyhow::{Context, Result};
use prost_reflect::MethodDescriptor;

use super::{types::Type, value::Value};
use crate::{rows::Rows, text};

/// What is known of a step before the run.
#[derive(Clone, Default)]
pub(crate) struct Scope {
    pub(crate) method: Option<MethodDescriptor>,
    pub(crate) step_index: u64,
    pub(crate) rows: Option<Arc<Rows>>,
    /// The variables that earlier steps capture, in order. A later one shadows an earlier one.
    pub(crate) variables: Vec<(String, Type)>,
}

impl Scope {
    pub(crate) fn get_method(&self) -> Result<&MethodDescriptor> {
        self.method.as_ref().context("the request has no method")
    }

    pub(crate) fn get_rows(&self) -> Result<&Rows> {
        self.rows.as_deref().context("row needs a CSV file; pass --csv, or set csv in the scenario")
    }

    pub(crate) fn find_variable(&self, name: &str) -> Result<usize> {
        self.variables.iter().rposition(|(known, _)| known == name).with_context(|| {
            let known = self.variables.iter().map(|(known, _)| known);
            let hint = text::suggest_correction(name, known);
            format!("no earlier step captures a variable {name:?}; {hint}")
        })
    }
}

/// The values of one evaluation.
#[derive(Clone, Copy, Default)]
pub(crate) struct Bindings<'a> {
    /// The encoded messages, without frame or compression.
    pub(crate) response: &'a [u8],
    pub(crate) request: &'a [u8],
    /// The index of the CSV row, modulo the row count.
    pub(crate) row_index: u64,
    /// The values of [`Scope::variables`].
    pub(crate) variables: &'a [Value<'static>],
}

/// One of a call's messages.
#[derive(Clone, Copy)]
pub(super) enum Root {
    Response,
    Request,
}

impl Root {
    pub(super) fn from_name(name: &str) -> Option<Self> {
        match name {
            "response" => Some(Self::Response),
            "request" => Some(Self::Request),
            _ => None,
        }
    }

    pub(super) fn get_descriptor(
        self,
        method: &MethodDescriptor,
    ) -> prost_reflect::MessageDescriptor {
        match self {
            Self::Response => method.output(),
            Self::Request => method.input(),
        }
    }

    pub(super) fn get_bytes<'a>(self, bindings: &Bindings<'a>) -> &'a [u8] {
        match self {
            Self::Response => bindings.response,
            Self::Request => bindings.request,
        }
    }
}

/// A value that the analyzer has resolved to an index. Its identifier cannot be written in CEL.
#[derive(Clone, Copy)]
pub(super) enum Slot {
    Column(usize),
    Variable(usize),
    Regex(usize),
}

impl Slot {
    pub(super) fn to_identifier(self) -> String {
        match self {
            Self::Column(index) => format!("@c{index}"),
            Self::Variable(index) => format!("@v{index}"),
            Self::Regex(index) => format!("@x{index}"),
        }
    }

    pub(super) fn from_identifier(name: &str) -> Option<Self> {
        let (kind, index) = name.strip_prefix('@')?.split_at_checked(1)?;
        let index = index.parse().ok()?;
        match kind {
            "c" => Some(Self::Column(index)),
            "v" => Some(Self::Variable(index)),
            "x" => Some(Self::Regex(index)),
            _ => None,
        }
    }
}
