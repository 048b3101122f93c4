//! Evaluates any expression with the `cel` crate, on the decoded fields that it reads.

use std::{
    borrow::Cow,
    sync::{Arc, LazyLock},
};

use anyhow::{Context as _, Result};
use cel::{
    Context, Env, ExecutionError, IdedExpr,
    common::{
        traits::Container,
        types::{CelString, Type},
        value::{CowVal, Val},
    },
    context::VariableResolver,
};
use prost_reflect::DynamicMessage;
use regex::Regex;

use super::{
    analyzer::{Analysis, Usage},
    message::convert_value,
    scope::{Bindings, Root, Scope, Slot},
    value::Value,
    wire,
};

pub(super) static ENVIRONMENT: LazyLock<Arc<Env>> = LazyLock::new(|| {
    let mut environment = Env::stdlib().with_optional_support(false);
    environment.add_extension(cel::extensions::strings).expect("the extension is added once");
    environment.into()
});

static REGEX_TYPE: Type = Type::new_struct_type("regex");

/// Evaluates `expression`, whose value must be a scalar or a message.
pub(super) fn interpret(
    expression: &IdedExpr,
    analysis: &Analysis,
    scope: &Scope,
    bindings: &Bindings,
) -> Result<Value<'static>> {
    let decode = |root: Root| decode_message(root, &analysis.usage[root as usize], scope, bindings);
    let messages = [decode(Root::Response)?, decode(Root::Request)?];
    let resolver = Resolver { messages, regexes: &analysis.regexes, scope, bindings };
    let mut context = Context::with_env(ENVIRONMENT.clone());
    context.set_variable_resolver(&resolver);
    let value = cel::Value::resolve_val(expression, &context)?;
    Value::from_val(&*value).with_context(|| {
        format!("expected a scalar or a message, got a value of type {}", value.get_type().name())
    })
}

fn decode_message(
    root: Root,
    usage: &Usage,
    scope: &Scope,
    bindings: &Bindings,
) -> Result<Option<Box<dyn Val>>> {
    let bytes = root.get_bytes(bindings);
    let bytes = match usage {
        Usage::Unused => return Ok(None),
        Usage::Whole => Cow::Borrowed(bytes),
        // The decoder describes why a message cannot be filtered.
        Usage::Fields(numbers) => {
            wire::filter_fields(bytes, numbers).map_or(bytes.into(), Cow::Owned)
        }
    };
    let message = DynamicMessage::decode(root.get_descriptor(scope.get_method()?), &*bytes)?;
    Ok(Some(convert_value(prost_reflect::Value::Message(message))))
}

struct Resolver<'a> {
    /// Indexed by [`Root`].
    messages: [Option<Box<dyn Val>>; 2],
    regexes: &'a [Regex],
    scope: &'a Scope,
    bindings: &'a Bindings<'a>,
}

impl VariableResolver for Resolver<'_> {
    fn resolve<'b>(&'b self, name: &str) -> Option<CowVal<'b, 'b>> {
        if let Some(root) = Root::from_name(name) {
            return Some(CowVal::Borrowed(self.messages[root as usize].as_deref()?));
        }
        Some(match Slot::from_identifier(name)? {
            Slot::Column(index) => {
                let cell = self.scope.rows.as_ref()?.get_cell(self.bindings.row_index, index);
                CowVal::owned(CelString::from(cell))
            }
            Slot::Variable(index) => CowVal::Borrowed(self.bindings.variables.get(index)?.as_val()),
            Slot::Regex(index) => CowVal::owned(RegexValue(&self.regexes[index])),
        })
    }
}

/// A regular expression, as the set of the strings that it matches.
#[derive(Clone, Copy, Debug)]
struct RegexValue<'a>(&'a Regex);

impl Val for RegexValue<'_> {
    fn get_type(&self) -> &Type {
        &REGEX_TYPE
    }

    fn cel_type() -> &'static Type {
        &REGEX_TYPE
    }

    fn as_container(&self) -> Option<&dyn Container> {
        Some(self)
    }

    fn clone_as_boxed<'v>(&self) -> Box<dyn Val + 'v>
    where
        Self: 'v,
    {
        Box::new(*self)
    }
}

impl Container for RegexValue<'_> {
    fn contains(&self, value: &dyn Val) -> Result<bool, ExecutionError> {
        let text = value.downcast_ref::<CelString>().ok_or_else(|| {
            let got = value.get_type().name().into();
            ExecutionError::UnexpectedType { got, want: "string".into() }
        })?;
        Ok(self.0.is_match(text))
    }
}
