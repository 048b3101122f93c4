//! Validates an expression against the schema, and resolves its names.
//!
//! The `cel` crate has no type checker, so a misspelled field would otherwise fail every call, and
//! a comparison of different types would silently be false.

use std::mem;

use anyhow::{Context, Result, bail, ensure};
use cel::{
    Env, IdedExpr,
    common::ast::{
        CallExpr, ComprehensionExpr, EntryExpr, Expr, LiteralValue, SelectExpr, operators,
    },
};
use prost_reflect::{EnumDescriptor, Kind};
use regex::Regex;

use super::{
    scope::{Root, Scope, Slot},
    types::{Type, find_field, list_oneof_numbers},
};
use crate::text;

/// Which fields of a message an expression reads.
#[derive(Clone, Default, PartialEq)]
pub(super) enum Usage {
    #[default]
    Unused,
    Fields(Vec<u32>),
    Whole,
}

/// What evaluation needs to know of an expression.
#[derive(Default)]
pub(super) struct Analysis {
    /// Indexed by [`Root`].
    pub(super) usage: [Usage; 2],
    pub(super) regexes: Vec<Regex>,
    /// Whether an input has no default value of its run-time type.
    pub(super) has_dynamic_input: bool,
}

pub(super) struct Analyzer<'a> {
    environment: &'a Env,
    scope: &'a Scope,
    /// The variables of the enclosing macros.
    locals: Vec<(String, Type)>,
    pub(super) analysis: Analysis,
}

impl<'a> Analyzer<'a> {
    pub(super) fn new(environment: &'a Env, scope: &'a Scope) -> Self {
        Self { environment, scope, locals: Vec::new(), analysis: Analysis::default() }
    }

    /// Returns the type of `expression`, and rewrites the forms that the interpreter lacks.
    pub(super) fn analyze(&mut self, expression: &mut IdedExpr) -> Result<Type> {
        if let Some((resolved, value_type)) = self.resolve_constant_name(&expression.expr)? {
            expression.expr = resolved;
            return Ok(value_type);
        }
        match &mut expression.expr {
            Expr::Literal(literal) => Ok(get_literal_type(literal)),
            Expr::Ident(name) => self.analyze_identifier(name),
            Expr::Select(select) if select.test => {
                self.analyze_selection(select)?;
                let name = Expr::Literal(LiteralValue::String(select.field.clone().into()));
                expression.expr = build_containment(name, mem::take(&mut select.operand.expr));
                Ok(Type::Bool)
            }
            Expr::Select(select) => self.analyze_selection(select),
            Expr::Call(call) => {
                let value_type = self.analyze_call(call)?;
                if let Some(rewritten) = self.precompile_regex(call)? {
                    expression.expr = rewritten;
                }
                Ok(value_type)
            }
            Expr::Comprehension(comprehension) => self.analyze_comprehension(comprehension),
            Expr::List(list) => {
                let types = self.analyze_all(&mut list.elements)?;
                let common = types.first().filter(|first| types.iter().all(|it| it == *first));
                Ok(Type::List(common.cloned().unwrap_or(Type::Dynamic).into()))
            }
            Expr::Map(map) => {
                for entry in &mut map.entries {
                    if let EntryExpr::MapEntry(entry) = &mut entry.expr {
                        self.analyze_all([&mut entry.key, &mut entry.value])?;
                    }
                }
                Ok(Type::Map(Type::Dynamic.into()))
            }
            Expr::Struct(_) | Expr::Unspecified => {
                bail!("message literals are not supported; compare the fields")
            }
        }
    }

    fn analyze_all<'e>(
        &mut self,
        expressions: impl IntoIterator<Item = &'e mut IdedExpr>,
    ) -> Result<Vec<Type>> {
        expressions.into_iter().map(|expression| self.analyze(expression)).collect()
    }

    fn find_local(&self, name: &str) -> Option<&Type> {
        self.locals.iter().rfind(|(local, _)| local == name).map(|(_, value_type)| value_type)
    }

    /// The name of `expression`, if it is an identifier that no macro variable shadows.
    fn get_global_name<'e>(&self, expression: &'e Expr) -> Option<&'e str> {
        match expression {
            Expr::Ident(name) if self.find_local(name).is_none() => Some(name),
            _ => None,
        }
    }

    /// Resolves `row.NAME`, `vars.NAME`, their indexed forms, and `package.Enum.VALUE`.
    fn resolve_constant_name(&mut self, expression: &Expr) -> Result<Option<(Expr, Type)>> {
        let (operand, name) = match expression {
            Expr::Select(select) if !select.test => (&select.operand.expr, select.field.as_str()),
            Expr::Call(call) if call.func_name == operators::INDEX => {
                let Some(name) = get_string_literal(&call.args[1]) else { return Ok(None) };
                (&call.args[0].expr, name)
            }
            _ => return Ok(None),
        };
        let (slot, value_type) = match self.get_global_name(operand) {
            Some("row") => (Slot::Column(self.scope.get_rows()?.find_column(name)?), Type::String),
            Some("vars") => {
                let index = self.scope.find_variable(name)?;
                self.analysis.has_dynamic_input = true;
                (Slot::Variable(index), self.scope.variables[index].1.clone())
            }
            _ => {
                let pool = self.scope.get_method()?.parent_pool();
                let path = self.get_qualified_name(operand);
                let names = path.and_then(|path| pool.get_enum_by_name(&path));
                let resolve = |names| Ok((build_enum_literal(&names, name)?, Type::Enum(names)));
                return names.map(resolve).transpose();
            }
        };
        Ok(Some((Expr::Ident(slot.to_identifier()), value_type)))
    }

    fn get_qualified_name(&self, expression: &Expr) -> Option<String> {
        match expression {
            Expr::Select(select) => {
                Some(format!("{}.{}", self.get_qualified_name(&select.operand.expr)?, select.field))
            }
            _ => self.get_global_name(expression).map(String::from),
        }
    }

    fn get_root_type(&mut self, root: Root) -> Result<Type> {
        let method = self.scope.get_method()?;
        ensure!(
            matches!(root, Root::Response) || !method.is_client_streaming(),
            "request is not available, because the client streams"
        );
        let root_type = Type::from_kind(Kind::Message(root.get_descriptor(method)));
        self.analysis.has_dynamic_input |= root_type == Type::Dynamic;
        Ok(root_type)
    }

    fn analyze_identifier(&mut self, name: &str) -> Result<Type> {
        if let Some(local) = self.find_local(name) {
            return Ok(local.clone());
        }
        if let Some(root) = Root::from_name(name) {
            self.analysis.usage[root as usize] = Usage::Whole;
            return self.get_root_type(root);
        }
        ensure!(
            self.environment.types().find_type(name).is_some(),
            "unknown name {name}; write response.FIELD, request.FIELD, row.COLUMN or vars.NAME"
        );
        Ok(Type::Dynamic)
    }

    fn analyze_selection(&mut self, select: &mut SelectExpr) -> Result<Type> {
        let root = self.get_global_name(&select.operand.expr).and_then(Root::from_name);
        let operand_type = match root.map(|root| self.get_root_type(root)).transpose()? {
            Some(message @ Type::Message(_)) => message,
            _ => self.analyze(&mut select.operand)?,
        };
        let name = &select.field;
        let field_type = match operand_type {
            Type::Message(message) => {
                let field = find_field(&message, name).with_context(|| {
                    let known = message.fields().map(|field| field.name().to_owned());
                    let hint = text::suggest_correction(name, known);
                    format!("{} has no field {name}; {hint}", message.full_name())
                })?;
                match root.map(|root| &mut self.analysis.usage[root as usize]) {
                    Some(usage @ Usage::Unused) => {
                        *usage = Usage::Fields(list_oneof_numbers(&field))
                    }
                    Some(Usage::Fields(numbers)) => numbers.extend(list_oneof_numbers(&field)),
                    Some(Usage::Whole) | None => {}
                }
                Type::from_field(&field)
            }
            Type::Map(value_type) => *value_type,
            Type::Dynamic => Type::Dynamic,
            Type::List(_) => {
                bail!("a list has no field {name}; select an element, as in [0].{name}")
            }
            other => bail!("a value of type {other} has no field {name}"),
        };
        self.analysis.has_dynamic_input |= field_type == Type::Dynamic;
        Ok(field_type)
    }

    fn analyze_call(&mut self, call: &mut CallExpr) -> Result<Type> {
        let name = call.func_name.as_str();
        let namespace = call.target.as_ref().and_then(|target| self.get_global_name(&target.expr));
        let is_declared = |name: &str| self.environment.function(name).is_some();
        if !namespace.is_some_and(|namespace| is_declared(&format!("{namespace}.{name}"))) {
            let is_operator = !name.starts_with(char::is_alphabetic);
            ensure!(is_operator || is_declared(name), "unknown function {name}");
            self.analyze_all(call.target.as_deref_mut())?;
        }
        let types = self.analyze_all(&mut call.args)?;
        Ok(match (name, &types[..], &mut call.args[..]) {
            (
                operators::EQUALS
                | operators::NOT_EQUALS
                | operators::LESS
                | operators::LESS_EQUALS
                | operators::GREATER
                | operators::GREATER_EQUALS,
                [left_type, right_type],
                [left, right],
            ) => {
                ensure_nullable(left_type, right)?;
                ensure_nullable(right_type, left)?;
                let is_enum_name =
                    resolve_enum_name(left_type, right)? || resolve_enum_name(right_type, left)?;
                if !is_enum_name {
                    ensure_comparable(left_type, right_type)?;
                }
                Type::Bool
            }
            (operators::IN, [item_type, Type::List(element_type)], [_, list]) => {
                let mut has_enum_name = false;
                if let Expr::List(list) = &mut list.expr {
                    for element in &mut list.elements {
                        has_enum_name |= resolve_enum_name(item_type, element)?;
                    }
                }
                if !has_enum_name {
                    ensure_comparable(item_type, element_type)?;
                }
                Type::Bool
            }
            (operators::INDEX, [Type::List(element) | Type::Map(element), _], _) => {
                (**element).clone()
            }
            ("size" | "int" | "uint" | "double", ..) => Type::Number,
            ("string", ..) => Type::String,
            ("bytes", ..) => Type::Bytes,
            _ => Type::Dynamic,
        })
    }

    /// Rewrites `text.matches("pattern")`, for which the interpreter would compile the pattern in
    /// every call, to `text in REGEX`.
    fn precompile_regex(&mut self, call: &mut CallExpr) -> Result<Option<Expr>> {
        let (text, pattern) = match (call.func_name.as_str(), &mut call.target, &mut call.args[..])
        {
            ("matches", Some(text), [pattern]) => (&mut **text, pattern),
            ("matches", None, [text, pattern]) => (text, pattern),
            _ => return Ok(None),
        };
        let Some(pattern) = get_string_literal(pattern) else { return Ok(None) };
        let regex = Regex::new(pattern).map_err(|error| {
            // The lines before the last draw a caret under the pattern.
            let error = error.to_string();
            anyhow::anyhow!("{pattern:?}: regex {}", error.lines().last().unwrap_or_default())
        })?;
        let slot = Slot::Regex(self.analysis.regexes.len());
        self.analysis.regexes.push(regex);
        Ok(Some(build_containment(mem::take(&mut text.expr), Expr::Ident(slot.to_identifier()))))
    }

    fn analyze_comprehension(&mut self, comprehension: &mut ComprehensionExpr) -> Result<Type> {
        let ComprehensionExpr { iter_var, accu_var, loop_cond, loop_step, result, .. } =
            comprehension;
        let element_type = match self.analyze(&mut comprehension.iter_range)? {
            Type::List(element_type) => *element_type,
            Type::Map(_) | Type::Dynamic => Type::Dynamic,
            other => bail!("a macro needs a list or a map, got {other}"),
        };
        self.analyze(&mut comprehension.accu_init)?;
        let outer_count = self.locals.len();
        self.locals.extend([(accu_var.clone(), Type::Dynamic), (iter_var.clone(), element_type)]);
        self.analyze_all([loop_cond, loop_step, result])?;
        self.locals.truncate(outer_count);
        Ok(Type::Dynamic)
    }
}

fn get_literal_type(literal: &LiteralValue) -> Type {
    match literal {
        LiteralValue::Boolean(_) => Type::Bool,
        LiteralValue::Bytes(_) => Type::Bytes,
        LiteralValue::String(_) => Type::String,
        LiteralValue::Double(_) | LiteralValue::Int(_) | LiteralValue::UInt(_) => Type::Number,
        LiteralValue::Null => Type::Dynamic,
    }
}

pub(super) fn get_string_literal(expression: &IdedExpr) -> Option<&str> {
    match &expression.expr {
        Expr::Literal(LiteralValue::String(text)) => Some(text.inner()),
        _ => None,
    }
}

/// Builds `item in container`.
fn build_containment(item: Expr, container: Expr) -> Expr {
    let args = [item, container].map(|expr| IdedExpr { id: 0, expr }).into();
    Expr::Call(CallExpr { func_name: operators::IN.into(), target: None, args })
}

fn build_enum_literal(names: &EnumDescriptor, name: &str) -> Result<Expr> {
    let value = names.get_value_by_name(name).with_context(|| {
        let hint = text::suggest_correction(name, names.values().map(|it| it.name().to_owned()));
        format!("{} has no value {name}; {hint}", names.full_name())
    })?;
    Ok(Expr::Literal(LiteralValue::Int(i64::from(value.number()).into())))
}

/// If `expression` is a string that is compared with an enum, replaces it with its number.
fn resolve_enum_name(other_type: &Type, expression: &mut IdedExpr) -> Result<bool> {
    let (Type::Enum(names), Some(name)) = (other_type, get_string_literal(expression)) else {
        return Ok(false);
    };
    expression.expr = build_enum_literal(names, name)?;
    Ok(true)
}

/// An unset field has its default value, so only a wrapper or a JSON value can equal null.
fn ensure_nullable(value_type: &Type, other: &IdedExpr) -> Result<()> {
    ensure!(
        *value_type == Type::Dynamic || !matches!(other.expr, Expr::Literal(LiteralValue::Null)),
        "a value of type {value_type} is never null; test presence with has(), as in has(response.user)"
    );
    Ok(())
}

fn ensure_comparable(left: &Type, right: &Type) -> Result<()> {
    ensure!(
        left.is_comparable_to(right),
        "cannot compare {left} with {right}; convert one with int(), string() or bytes()"
    );
    Ok(())
}
