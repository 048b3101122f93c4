//! Parses environment variables by OpenTelemetry's rules: an empty value is the same as none,
//! keywords are case-insensitive, and an invalid value causes a warning and is ignored.

use std::{ffi::OsString, ops::RangeInclusive, time::Duration};

/// The largest integer that the specification requires support for.
pub(crate) const MAX_INTEGER: u64 = i32::MAX as u64;

pub(crate) struct Variables<'a> {
    lookup: &'a dyn Fn(&str) -> Option<OsString>,
    pub(crate) warnings: Vec<String>,
}

impl<'a> Variables<'a> {
    pub(crate) fn new(lookup: &'a dyn Fn(&str) -> Option<OsString>) -> Self {
        Self { lookup, warnings: Vec::new() }
    }

    /// Both signals read the general variables, so a repeated warning is dropped.
    pub(crate) fn add_warning(&mut self, warning: String) {
        if !self.warnings.contains(&warning) {
            self.warnings.push(warning);
        }
    }

    pub(crate) fn warn_ignored(&mut self, name: &str, value: &str, expected: &str) {
        self.add_warning(format!("{name}: ignoring {value:?}; expected {expected}"));
    }

    /// The name and value of the first of `names` that is set.
    pub(crate) fn find_first(&self, names: &[impl AsRef<str>]) -> Option<(String, OsString)> {
        names.iter().map(AsRef::as_ref).find_map(|name| {
            Some((name.into(), (self.lookup)(name).filter(|value| !value.is_empty())?))
        })
    }

    /// The first value among `names` that `parse` accepts.
    pub(crate) fn parse_first<T>(
        &mut self,
        names: &[impl AsRef<str>],
        expected: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Option<T> {
        names.iter().find_map(|name| {
            let (name, value) = self.find_first(&[name])?;
            let parsed = value.to_str().and_then(&parse);
            if parsed.is_none() {
                self.warn_ignored(&name, &value.to_string_lossy(), expected);
            }
            parsed
        })
    }

    pub(crate) fn parse_keyword<T: Copy>(
        &mut self,
        names: &[impl AsRef<str>],
        keywords: &[(&str, T)],
    ) -> Option<T> {
        let expected = Vec::from_iter(keywords.iter().map(|(keyword, _)| *keyword)).join(" or ");
        self.parse_first(names, &expected, |value| {
            Some(keywords.iter().find(|(keyword, _)| keyword.eq_ignore_ascii_case(value))?.1)
        })
    }

    /// Unlike other types, an invalid Boolean is false and does not defer to the next of `names`.
    pub(crate) fn parse_boolean(&mut self, names: &[impl AsRef<str>]) -> bool {
        let Some((name, _)) = self.find_first(names) else { return false };
        self.parse_keyword(&[name], &[("true", true), ("false", false)]).unwrap_or(false)
    }

    pub(crate) fn parse_integer(
        &mut self,
        names: &[impl AsRef<str>],
        range: RangeInclusive<u64>,
    ) -> Option<u64> {
        let expected = format!("an integer from {} to {}", range.start(), range.end());
        self.parse_first(names, &expected, |value| {
            value.parse().ok().filter(|number| range.contains(number))
        })
    }

    /// Zero is invalid, since an export loop would never sleep.
    pub(crate) fn parse_interval(&mut self, name: &str) -> Option<Duration> {
        self.parse_integer(&[name], 1..=MAX_INTEGER).map(Duration::from_millis)
    }

    /// Zero means no limit.
    pub(crate) fn parse_timeout(&mut self, names: &[impl AsRef<str>]) -> Option<Duration> {
        let millis = self.parse_integer(names, 0..=MAX_INTEGER)?;
        Some(Duration::from_millis(if millis == 0 { MAX_INTEGER } else { millis }))
    }

    /// The non-empty entries of a comma-separated list.
    pub(crate) fn parse_list(&self, name: &str) -> Vec<String> {
        let list = (self.lookup)(name).unwrap_or_default();
        let list = list.to_string_lossy();
        list.split(',').map(str::trim).filter(|entry| !entry.is_empty()).map(Into::into).collect()
    }
}
