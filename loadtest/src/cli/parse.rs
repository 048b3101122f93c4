//! Parsers for flag values.

use anyhow::{Context, Result};

/// Parses a fraction from 0 to 1, written as a decimal or a percentage.
pub(crate) fn parse_ratio(text: &str) -> Result<f64> {
    let (number, divisor) = text.strip_suffix('%').map_or((text, 1.0), |percent| (percent, 100.0));
    let ratio = number.parse::<f64>().ok().map(|number| number / divisor);
    ratio.filter(|ratio| (0.0..=1.0).contains(ratio)).with_context(|| {
        format!("expected a fraction from 0 to 100%, like 1% or 0.01, got {text:?}")
    })
}
