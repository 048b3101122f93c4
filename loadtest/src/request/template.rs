//! Text with `{{...}}` placeholders that are expanded for each call.

use std::{
    convert::Infallible,
    io::Write,
    ops::{Range, RangeInclusive},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use fastrand::Rng;
use rand_distr::{Distribution, Zipf};

use super::{
    call_seed::{CallInputs, CallSeed},
    call_variable::CallVariable,
};
use crate::{
    expression::{Scope, Type, Value},
    random::{self, RandomStream},
    text,
};

const MAX_RANDOM_BYTES: usize = 64 << 20;

/// Above this, an `f64` cannot represent every integer.
const MAX_ZIPF_KEYS: u64 = 1 << 53;

const USAGE: [&str; 10] = [
    "counter",
    "messageCounter",
    "uuid",
    "randomInt MIN MAX",
    "randomFloat MIN MAX",
    "randomString LENGTH",
    "randomBytes LENGTH",
    "zipf KEYS [EXPONENT]",
    "row.COLUMN",
    "vars.NAME",
];

/// ghz's `randomString 0` has a random length in this range.
const DEFAULT_STRING_LENGTHS: RangeInclusive<usize> = 2..=16;

/// The state from which one message's placeholders are expanded.
pub(super) struct TemplateContext<'a> {
    call: CallInputs<'a>,
    scope: &'a Scope,
    position: u64,
    random: Rng,
    /// If set, every range yields this boundary, to validate that the range fits its field.
    boundary: Option<Boundary>,
}

#[derive(Clone, Copy)]
enum Boundary {
    Lowest,
    Highest,
}

impl<'a> TemplateContext<'a> {
    pub(super) fn new(call: CallInputs<'a>, scope: &'a Scope, stream: RandomStream) -> Self {
        let position = if let RandomStream::Message(position) = stream { position } else { 0 };
        // Each step has its own random values.
        let seed = call.seed.seed ^ scope.step_index.reverse_bits();
        let random = random::new_call_rng(seed, call.seed.index, stream);
        Self { call, scope, position, random, boundary: None }
    }

    /// The boundary contexts with which a template is validated before the run.
    pub(super) fn boundary_contexts(scope: &'a Scope) -> [Self; 2] {
        [(0, Boundary::Lowest), (999, Boundary::Highest)].map(|(index, boundary)| {
            let call = CallSeed { index, ..CallSeed::default() }.into();
            Self {
                boundary: Some(boundary),
                ..Self::new(call, scope, RandomStream::Message(index))
            }
        })
    }

    /// The context with which the CSV row at `row_index` is validated before the run.
    pub(super) fn for_row(scope: &'a Scope, row_index: u64) -> Self {
        let call = CallSeed { request_index: row_index, ..CallSeed::default() }.into();
        Self::new(call, scope, RandomStream::Message(0))
    }

    /// Whether the values that earlier steps capture are known, which they are not before the run.
    pub(super) fn has_variables(&self) -> bool {
        self.call.variables.len() == self.scope.variables.len()
    }

    /// Returns the value of the variable `name`, if it is known.
    pub(super) fn get_variable(&self, name: &str) -> Result<Option<&'a Value<'static>>> {
        Ok(self.call.variables.get(self.scope.find_variable(name)?))
    }

    fn sample_range<T>(&mut self, lowest: T, highest: T, random: impl FnOnce(&mut Rng) -> T) -> T {
        match self.boundary {
            None => random(&mut self.random),
            Some(Boundary::Lowest) => lowest,
            Some(Boundary::Highest) => highest,
        }
    }
}

#[derive(Clone, Debug)]
enum Segment {
    Literal(String),
    Counter,
    MessageCounter,
    Uuid,
    /// The same UUID throughout a call.
    CallUuid,
    Integer(Range<i64>),
    Float(Range<f64>),
    String(usize),
    Bytes(usize),
    Zipf(u64, Zipf<f64>),
    Column(String),
    Variable(String),
    CallVariable(CallVariable),
}

#[derive(Clone, Debug)]
pub(super) struct Template {
    segments: Box<[Segment]>,
    /// The output must be UTF-8, which a variable of type `bytes` may not be.
    needs_utf8_validation: bool,
}

impl Template {
    pub(super) fn has_placeholder(text: &str) -> bool {
        text.contains("{{")
    }

    /// Parses a template whose output may be any bytes.
    pub(super) fn parse_binary(mut text: &str) -> Result<Self> {
        let mut segments = Vec::new();
        while let Some((literal, rest)) = text.split_once("{{") {
            let (placeholder, rest) = rest.split_once("}}").context(
                "a {{ has no }}; close it, or pass --disable-template-data to send it verbatim",
            )?;
            segments.extend((!literal.is_empty()).then(|| Segment::Literal(literal.into())));
            segments.push(Segment::parse(placeholder)?);
            text = rest;
        }
        segments.extend((!text.is_empty()).then(|| Segment::Literal(text.into())));
        Ok(Self { segments: segments.into(), needs_utf8_validation: false })
    }

    /// Parses a template whose output is UTF-8.
    pub(super) fn parse_text(text: &str) -> Result<Self> {
        let template = Self::parse_binary(text)?;
        let is_text = !template.segments.iter().any(|segment| matches!(segment, Segment::Bytes(_)));
        ensure!(is_text, "randomBytes fits only bytes; use randomString here");
        Ok(Self { needs_utf8_validation: template.reads_variable(), ..template })
    }

    pub(super) fn reads_row(&self) -> bool {
        self.segments.iter().any(|segment| matches!(segment, Segment::Column(_)))
    }

    pub(super) fn reads_variable(&self) -> bool {
        self.segments.iter().any(|segment| matches!(segment, Segment::Variable(_)))
    }

    /// The variable's name, if the template is only `{{vars.NAME}}`.
    pub(super) fn as_variable(&self) -> Option<&str> {
        match &*self.segments {
            [Segment::Variable(name)] => Some(name),
            _ => None,
        }
    }

    /// The placeholders that read a CSV cell or a variable, each as a template.
    pub(super) fn iter_inputs(&self) -> impl Iterator<Item = Self> {
        let is_input = |it: &&Segment| matches!(it, Segment::Column(_) | Segment::Variable(_));
        let to_template =
            |it: &Segment| Self { segments: [it.clone()].into(), needs_utf8_validation: false };
        self.segments.iter().filter(is_input).map(to_template)
    }

    pub(super) fn render(&self, context: &mut TemplateContext, out: &mut Vec<u8>) -> Result<()> {
        let start = out.len();
        for segment in &self.segments {
            segment.render(context, out)?;
        }
        ensure!(
            !self.needs_utf8_validation || str::from_utf8(&out[start..]).is_ok(),
            "a variable has bytes that are not UTF-8, so it fits only a bytes field"
        );
        Ok(())
    }
}

impl Segment {
    fn parse(placeholder: &str) -> Result<Self> {
        let words: Vec<&str> = placeholder.split_whitespace().collect();
        let name = words.first().copied().unwrap_or_default();
        let length = |text: &str| text.parse().ok().filter(|length| *length <= MAX_RANDOM_BYTES);
        let zipf = |keys: &str, exponent: &str| {
            let keys = keys.parse().ok().filter(|keys| *keys <= MAX_ZIPF_KEYS)?;
            let exponent =
                exponent.parse().ok().filter(|exponent| (0.0..=100.0).contains(exponent));
            Some(Self::Zipf(keys, Zipf::new(keys as f64, exponent?).ok()?))
        };
        let segment = match words[..] {
            _ if let Some(column) = placeholder.trim().strip_prefix("row.") => {
                Some(Self::Column(column.into()))
            }
            [name] if let Some(name) = name.strip_prefix("vars.") => {
                Some(Self::Variable(name.into()))
            }
            [name] if let Some(variable) = CallVariable::from_name(name) => {
                Some(Self::CallVariable(variable))
            }
            ["counter" | ".RequestNumber"] => Some(Self::Counter),
            ["messageCounter"] => Some(Self::MessageCounter),
            ["uuid" | "newUUID"] => Some(Self::Uuid),
            [".UUID"] => Some(Self::CallUuid),
            ["randomInt", low, high] => parse_range(low, high).map(Self::Integer),
            ["randomFloat", low, high] => parse_range::<f64>(low, high)
                .filter(|range| (range.end - range.start).is_finite())
                .map(Self::Float),
            ["randomString", count] => length(count).map(Self::String),
            ["randomBytes", count] => length(count).map(Self::Bytes),
            ["zipf", keys] => zipf(keys, "1"),
            ["zipf", keys, exponent] => zipf(keys, exponent),
            _ => None,
        };
        let names = USAGE.map(|usage| usage.split(' ').next().unwrap_or(usage));
        let excerpt = text::truncate_text(placeholder.trim(), 60);
        match (segment, names.iter().position(|known| *known == name)) {
            (Some(segment), _) => Ok(segment),
            (None, Some(known)) => Err(anyhow!(
                "{{{{{excerpt}}}}} should be {{{{{}}}}}{}",
                USAGE[known],
                match USAGE[known].rsplit(' ').next() {
                    Some("MAX") => ", with MIN below MAX",
                    Some("LENGTH") => ", with a length of at most 64 MiB",
                    Some("[EXPONENT]") => ", with at least 1 key and an exponent from 0 to 100",
                    _ => "",
                }
            )),
            (None, None) => {
                let ghz_names = CallVariable::NAMED.map(|(name, _)| name);
                let names = names.into_iter().chain([".RequestNumber", ".UUID"]).chain(ghz_names);
                bail!(
                    "unknown template {{{{{excerpt}}}}}; {}",
                    text::suggest_correction(name, names)
                )
            }
        }
    }

    fn render(&self, context: &mut TemplateContext, out: &mut Vec<u8>) -> Result<()> {
        let CallSeed { seed, index, request_index } = context.call.seed;
        match self {
            Self::Literal(text) => out.extend_from_slice(text.as_bytes()),
            Self::Counter => write_decimal(index, out),
            Self::MessageCounter => write_decimal(context.position, out),
            Self::Uuid => write_uuid(context.random.u128(..), out),
            Self::CallUuid => {
                write_uuid(random::new_call_rng(seed, index, RandomStream::Call).u128(..), out);
            }
            Self::Column(name) => {
                let rows = context.scope.get_rows()?;
                out.extend(rows.get_cell(request_index, rows.find_column(name)?).as_bytes());
            }
            Self::Variable(name) => write_variable(name, context, out)?,
            Self::CallVariable(variable) => variable.render(&context.call, context.scope, out)?,
            Self::Integer(range) => {
                write_decimal(
                    context.sample_range(range.start, range.end - 1, |rng| rng.i64(range.clone())),
                    out,
                );
            }
            Self::Float(Range { start, end }) => {
                let number =
                    context.sample_range(*start, *end, |rng| start + rng.f64() * (end - start));
                // A `Duration` field rejects an exponent. The decimal point makes integer fields
                // reject the value.
                let point = if number.fract() == 0.0 { ".0" } else { "" };
                write!(out, "{number}{point}").expect("writing to a Vec cannot fail");
            }
            Self::String(0) => {
                let length = context.random.usize(DEFAULT_STRING_LENGTHS);
                write_alphanumeric(length, &mut context.random, out);
            }
            Self::String(length) => write_alphanumeric(*length, &mut context.random, out),
            Self::Bytes(length) => {
                let start = out.len();
                out.resize(start + length, 0);
                context.random.fill(&mut out[start..]);
            }
            Self::Zipf(keys, zipf) => {
                write_decimal(
                    context.sample_range(1, *keys, |rng| zipf.sample(&mut RngAdapter(rng)) as u64),
                    out,
                );
            }
        }
        Ok(())
    }
}

/// Writes a variable's value, or its placeholder if the value is not known yet.
fn write_variable(name: &str, context: &TemplateContext, out: &mut Vec<u8>) -> Result<()> {
    let index = context.scope.find_variable(name)?;
    match (context.call.variables.get(index), &context.scope.variables[index].1) {
        (Some(Value::Message(_)), _) | (_, Type::Message(_)) => {
            bail!("vars.{name} is a message, so it must be the whole value of a field of its type")
        }
        (Some(value), _) => value.write_to(out),
        (None, _) => write!(out, "{{{{vars.{name}}}}}")?,
    }
    Ok(())
}

fn parse_range<T: std::str::FromStr + PartialOrd>(low: &str, high: &str) -> Option<Range<T>> {
    Some(low.parse().ok()?..high.parse().ok()?).filter(|range| !range.is_empty())
}

fn write_decimal(number: impl itoa::Integer, out: &mut Vec<u8>) {
    out.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
}

fn write_uuid(random: u128, out: &mut Vec<u8>) {
    let uuid = uuid::Builder::from_random_bytes(random.to_le_bytes()).into_uuid();
    out.extend_from_slice(uuid.hyphenated().encode_lower(&mut [0; 36]).as_bytes());
}

/// Derives eight characters from each random `u64`, as digits in base 62.
fn write_alphanumeric(length: usize, random: &mut Rng, out: &mut Vec<u8>) {
    const ALPHABET: &[u8; 62] = b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
    let start = out.len();
    out.resize(start + length, 0);
    for chunk in out[start..].chunks_mut(8) {
        let mut fraction = random.u64(..);
        for character in chunk {
            let scaled = u128::from(fraction) * 62;
            *character = ALPHABET[(scaled >> 64) as usize];
            fraction = scaled as u64;
        }
    }
}

/// Adapts `fastrand`'s generator to `rand_distr`.
struct RngAdapter<'a>(&'a mut Rng);

impl rand_core::TryRng for RngAdapter<'_> {
    type Error = Infallible;

    fn try_next_u32(&mut self) -> Result<u32, Infallible> {
        Ok(self.0.u32(..))
    }

    fn try_next_u64(&mut self) -> Result<u64, Infallible> {
        Ok(self.0.u64(..))
    }

    fn try_fill_bytes(&mut self, bytes: &mut [u8]) -> Result<(), Infallible> {
        self.0.fill(bytes);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    fn render_samples(template: &str, seed: u64) -> Vec<String> {
        let template = Template::parse_text(template).unwrap();
        let render = |index| {
            let mut out = Vec::new();
            let call = CallSeed { seed, index, request_index: 0 }.into();
            let scope = Scope::default();
            let mut context = TemplateContext::new(call, &scope, RandomStream::Message(0));
            template.render(&mut context, &mut out).unwrap();
            String::from_utf8(out).unwrap()
        };
        (0..10_000).map(render).collect()
    }

    #[test]
    fn random_values_are_unique_and_deterministic() {
        for template in ["{{uuid}}", "{{randomString 12}}", "{{randomFloat 0 1}}"] {
            assert_eq!(render_samples(template, 1), render_samples(template, 1));
            let all = [render_samples(template, 1), render_samples(template, 2)].concat();
            assert_eq!(all.iter().collect::<HashSet<_>>().len(), 20_000, "{template}");
        }
        assert_eq!(render_samples("a{{ counter }}b{{.RequestNumber}}", 1)[7], "a7b7");
    }

    #[test]
    fn numbers_follow_their_distributions() {
        let integers: HashSet<_> = render_samples("{{randomInt -1 2}}", 1).into_iter().collect();
        assert_eq!(integers, ["-1", "0", "1"].map(String::from).into());
        // With three keys, the Zipf probabilities are 6/11, 3/11 and 2/11.
        let keys = render_samples("{{zipf 3}}", 1);
        for (key, expected) in [("1", 5454), ("2", 2727), ("3", 1818)] {
            assert!(keys.iter().filter(|sampled| *sampled == key).count().abs_diff(expected) < 200);
        }
    }

    #[test]
    fn zero_length_string_has_random_length() {
        let samples = render_samples("{{randomString 0}}", 1);
        let lengths: HashSet<_> = samples.iter().map(String::len).collect();
        assert_eq!(lengths, (2..=16).collect());
    }

    #[test]
    fn invalid_template_error_includes_hint() {
        for (template, hint) in [
            ("{{conter}}", "did you mean counter?"),
            ("{{randomInt 5 5}}", "MIN below MAX"),
            ("{{randomFloat 0 inf}}", "MIN below MAX"),
            ("{{randomString 99999999999}}", "64 MiB"),
            ("{{zipf 0}}", "at least 1 key"),
            ("{{randomBytes 4}}", "use randomString"),
            ("{{uuid", "has no }}"),
        ] {
            let error = Template::parse_text(template).unwrap_err().to_string();
            assert!(error.contains(hint), "{error}");
        }
    }
}
