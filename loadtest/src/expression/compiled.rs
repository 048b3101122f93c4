//! Evaluates comparisons, logic, arithmetic and string tests on encoded messages, without allocating.
//!
//! `None` always means that the interpreter must decide, so errors are defined only there.

use std::cmp::Ordering;

use cel::{
    IdedExpr,
    common::ast::{CallExpr, Expr, LiteralValue, operators},
};
use prost_reflect::{FieldDescriptor, Kind};
use regex::Regex;

use super::{
    analyzer::get_string_literal,
    message::convert_value,
    scope::{Bindings, Root, Scope, Slot},
    types::{Type, find_field},
    value::Value,
    wire::{RawField, Selector},
};

pub(super) enum Node {
    Literal(Value<'static>),
    /// A scalar field, with its default value.
    Field(Path, Kind, Value<'static>),
    Presence(Path),
    ElementCount(Path),
    Column(usize),
    Variable(usize),
    Size(Box<Self>),
    Convert(fn(Value<'_>) -> Option<Value<'_>>, Box<Self>),
    /// An operation on two `int` or two `uint` values.
    Arithmetic(fn(i128, i128) -> Option<i128>, Box<[Self; 2]>),
    Not(Box<Self>),
    /// `&&` or `||`, with the value of the left operand that decides the result.
    Logic(bool, Box<[Self; 2]>),
    Equals(Box<[Self; 2]>),
    Order(fn(Ordering) -> bool, Box<[Self; 2]>),
    TextTest(fn(&str, &str) -> bool, Box<[Self; 2]>),
    Matches(Box<Self>, Regex),
    In(Box<Self>, Vec<Self>),
}

/// A field of a message, at any depth.
pub(super) struct Path {
    root: Root,
    parents: Vec<Selector>,
    last: Selector,
}

impl Path {
    fn scan<'a>(&self, bindings: &Bindings<'a>) -> Option<(usize, Option<RawField<'a>>)> {
        let root = self.root.get_bytes(bindings);
        self.last.scan(self.parents.iter().try_fold(root, |it, parent| parent.find_content(it))?)
    }
}

impl Node {
    pub(super) fn evaluate<'a>(
        &'a self,
        scope: &'a Scope,
        bindings: &Bindings<'a>,
    ) -> Option<Value<'a>> {
        Some(match self {
            Self::Literal(value) => value.to_borrowed(),
            Self::Field(path, kind, default) => match path.scan(bindings)?.1 {
                Some(field) => field.decode_scalar(kind)?,
                None => default.to_borrowed(),
            },
            Self::ElementCount(path) => Value::Int((path.scan(bindings)?.0 as i64).into()),
            Self::Column(index) => {
                Value::String(scope.rows.as_ref()?.get_cell(bindings.row_index, *index).into())
            }
            Self::Variable(index) => bindings.variables.get(*index)?.to_borrowed(),
            Self::Size(operand) => {
                Value::Int(operand.evaluate(scope, bindings)?.as_val().as_sizer()?.size())
            }
            Self::Convert(convert, operand) => convert(operand.evaluate(scope, bindings)?)?,
            Self::Arithmetic(operate, operands) => {
                match (
                    operands[0].evaluate(scope, bindings)?,
                    operands[1].evaluate(scope, bindings)?,
                ) {
                    (Value::Int(left), Value::Int(right)) => {
                        let result = operate((*left).into(), (*right).into())?;
                        Value::Int(i64::try_from(result).ok()?.into())
                    }
                    (Value::UInt(left), Value::UInt(right)) => {
                        let result = operate((*left).into(), (*right).into())?;
                        Value::UInt(u64::try_from(result).ok()?.into())
                    }
                    _ => return None,
                }
            }
            _ => Value::Bool(self.test(scope, bindings)?.into()),
        })
    }

    /// Evaluates a node whose value must be a boolean.
    pub(super) fn test<'a>(&'a self, scope: &'a Scope, bindings: &Bindings<'a>) -> Option<bool> {
        let evaluate = |node: &'a Self| node.evaluate(scope, bindings);
        let evaluate_text = |node| match evaluate(node)? {
            Value::String(text) => Some(text),
            _ => None,
        };
        Some(match self {
            Self::Presence(path) => path.scan(bindings)?.0 > 0,
            Self::Not(operand) => !operand.test(scope, bindings)?,
            Self::Logic(decisive, operands) => match operands[0].test(scope, bindings)? {
                left if left == *decisive => left,
                _ => operands[1].test(scope, bindings)?,
            },
            Self::Equals(operands) => {
                evaluate(&operands[0])?.as_val().equals(evaluate(&operands[1])?.as_val())
            }
            Self::Order(is_accepted, operands) => {
                let left = evaluate(&operands[0])?;
                let right = evaluate(&operands[1])?;
                is_accepted(left.as_val().as_comparer()?.compare(right.as_val()).ok()?)
            }
            Self::TextTest(test, operands) => {
                test(&evaluate_text(&operands[0])?, &evaluate_text(&operands[1])?)
            }
            Self::Matches(text, regex) => regex.is_match(&evaluate_text(text)?),
            Self::In(item, elements) => {
                let item = evaluate(item)?;
                elements.iter().try_fold(false, |is_found, element| {
                    Some(is_found | evaluate(element)?.as_val().equals(item.as_val()))
                })?
            }
            Self::Literal(_) | Self::Field(..) | Self::Variable(_) => match evaluate(self)? {
                Value::Bool(flag) => flag.into_inner(),
                _ => return None,
            },
            Self::ElementCount(_)
            | Self::Column(_)
            | Self::Size(_)
            | Self::Convert(..)
            | Self::Arithmetic(..) => return None,
        })
    }
}

fn convert_to_int(value: Value<'_>) -> Option<Value<'_>> {
    let number: i64 = match value {
        Value::Int(number) => *number,
        Value::UInt(number) => (*number).try_into().ok()?,
        Value::String(text) => text.parse().ok()?,
        _ => return None,
    };
    Some(Value::Int(number.into()))
}

fn convert_to_bytes(value: Value<'_>) -> Option<Value<'_>> {
    let Value::String(text) = value else { return None };
    Some(Value::Bytes(text.into()))
}

/// Compiles an expression that the analyzer has accepted.
pub(super) struct Compiler<'a> {
    pub(super) scope: &'a Scope,
    pub(super) regexes: &'a [Regex],
}

impl Compiler<'_> {
    pub(super) fn compile(&self, expression: &IdedExpr) -> Option<Node> {
        if let Some((path, field)) = self.compile_path(expression) {
            let kind = field.kind();
            let is_element = path.last.element_index.is_some();
            let default = if is_element { kind.default_value() } else { field.default_value() };
            let default = Value::from_val(&*convert_value(default))?;
            return kind.as_message().is_none().then(|| Node::Field(path, kind, default));
        }
        match &expression.expr {
            Expr::Literal(literal) => Value::from_val(&*literal.to_val()).map(Node::Literal),
            Expr::Ident(name) => match Slot::from_identifier(name)? {
                Slot::Column(index) => Some(Node::Column(index)),
                Slot::Variable(index) => Some(Node::Variable(index)),
                Slot::Regex(_) => None,
            },
            Expr::Call(call) => self.compile_call(call),
            _ => None,
        }
    }

    fn compile_call(&self, call: &CallExpr) -> Option<Node> {
        let operands: Vec<_> = call.target.as_deref().into_iter().chain(&call.args).collect();
        let (left, right) = match (call.func_name.as_str(), &operands[..]) {
            ("size", [operand]) => return self.compile_size(operand),
            ("int", [operand]) => {
                return Some(Node::Convert(convert_to_int, self.compile(operand)?.into()));
            }
            ("bytes", [operand]) => {
                return Some(Node::Convert(convert_to_bytes, self.compile(operand)?.into()));
            }
            (operators::LOGICAL_NOT, [operand]) => {
                return Some(Node::Not(self.compile(operand)?.into()));
            }
            (operators::IN, [item, container]) => return self.compile_containment(item, container),
            (_, [left, right]) => (left, right),
            _ => return None,
        };
        let operands = Box::new([self.compile(left)?, self.compile(right)?]);
        let is_method = call.target.is_some();
        Some(match call.func_name.as_str() {
            operators::LOGICAL_AND => Node::Logic(false, operands),
            operators::LOGICAL_OR => Node::Logic(true, operands),
            operators::EQUALS => Node::Equals(operands),
            operators::NOT_EQUALS => Node::Not(Node::Equals(operands).into()),
            operators::LESS => Node::Order(Ordering::is_lt, operands),
            operators::LESS_EQUALS => Node::Order(Ordering::is_le, operands),
            operators::GREATER => Node::Order(Ordering::is_gt, operands),
            operators::GREATER_EQUALS => Node::Order(Ordering::is_ge, operands),
            operators::ADD => Node::Arithmetic(i128::checked_add, operands),
            operators::SUBSTRACT => Node::Arithmetic(i128::checked_sub, operands),
            operators::MULTIPLY => Node::Arithmetic(i128::checked_mul, operands),
            operators::DIVIDE => Node::Arithmetic(i128::checked_div, operands),
            // In CEL, the lowest `int` modulo -1 overflows.
            operators::MODULO => {
                Node::Arithmetic(|it, divisor| (divisor > 0).then(|| it % divisor), operands)
            }
            "startsWith" if is_method => Node::TextTest(|it, part| it.starts_with(part), operands),
            "endsWith" if is_method => Node::TextTest(|it, part| it.ends_with(part), operands),
            "contains" if is_method => Node::TextTest(|it, part| it.contains(part), operands),
            _ => return None,
        })
    }

    fn compile_size(&self, operand: &IdedExpr) -> Option<Node> {
        match self.compile_path(operand) {
            Some((path, field)) if field.is_list() && path.last.element_index.is_none() => {
                Some(Node::ElementCount(path))
            }
            _ => Some(Node::Size(self.compile(operand)?.into())),
        }
    }

    fn compile_containment(&self, item: &IdedExpr, container: &IdedExpr) -> Option<Node> {
        if let Expr::List(list) = &container.expr {
            let elements = list.elements.iter().map(|element| self.compile(element));
            return Some(Node::In(self.compile(item)?.into(), elements.collect::<Option<_>>()?));
        }
        if let Expr::Ident(name) = &container.expr
            && let Some(Slot::Regex(index)) = Slot::from_identifier(name)
        {
            return Some(Node::Matches(self.compile(item)?.into(), self.regexes[index].clone()));
        }
        let (path, field) = self.select_field(container, get_string_literal(item)?)?;
        // Any other field is absent if it has its default value, even on the wire.
        (field.supports_presence() || field.is_list() || field.is_map())
            .then_some(Node::Presence(path))
    }

    /// Compiles a chain of field selections and constant indexes.
    fn compile_path(&self, expression: &IdedExpr) -> Option<(Path, FieldDescriptor)> {
        match &expression.expr {
            Expr::Select(select) => self.select_field(&select.operand, &select.field),
            Expr::Call(call) if call.func_name == operators::INDEX => {
                if let Some(key) = get_string_literal(&call.args[1]) {
                    return self.select_map_value(&call.args[0], key);
                }
                let Expr::Literal(LiteralValue::Int(index)) = &call.args[1].expr else {
                    return None;
                };
                let (mut path, field) = self.compile_path(&call.args[0])?;
                let previous = path.last.element_index.replace((*index.inner()).try_into().ok()?);
                (field.is_list() && previous.is_none()).then_some((path, field))
            }
            _ => None,
        }
    }

    fn select_map_value(&self, map: &IdedExpr, key: &str) -> Option<(Path, FieldDescriptor)> {
        let (Path { root, mut parents, mut last }, field) = self.compile_path(map)?;
        let entry = field.kind().as_message().filter(|_| field.is_map())?.clone();
        let key_field = Some(entry.map_entry_key_field()).filter(|it| it.kind() == Kind::String)?;
        last.map_key = Some((Selector::new(&key_field)?.into(), key.into()));
        parents.push(last);
        let value_field = entry.map_entry_value_field();
        Some((Path { root, parents, last: Selector::new(&value_field)? }, value_field))
    }

    fn select_field(&self, operand: &IdedExpr, name: &str) -> Option<(Path, FieldDescriptor)> {
        let (root, parents, kind) = match &operand.expr {
            Expr::Ident(root) => {
                let root = Root::from_name(root)?;
                (root, Vec::new(), Kind::Message(root.get_descriptor(self.scope.method.as_ref()?)))
            }
            _ => {
                let (Path { root, mut parents, last }, field) = self.compile_path(operand)?;
                if field.is_map() || field.is_list() != last.element_index.is_some() {
                    return None;
                }
                parents.push(last);
                (root, parents, field.kind())
            }
        };
        let Type::Message(message) = Type::from_kind(kind) else { return None };
        let field = find_field(&message, name)?;
        Some((Path { root, parents, last: Selector::new(&field)? }, field))
    }
}
