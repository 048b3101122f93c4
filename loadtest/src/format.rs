//! Formats numbers for display.

/// Formats an integer with thousands separators: `1,234,567`.
pub(crate) fn format_count(value: u64) -> String {
    let digits = value.to_string();
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    groups.join(",")
}

/// Formats `value` with three significant digits, or as an integer if that has more.
pub(crate) fn format_number(value: f64) -> String {
    match value {
        99.95.. => format_count(value.round() as u64),
        9.995.. => format!("{value:.1}"),
        0.0 => "0".into(),
        _ => format!("{value:.2}"),
    }
}

pub(crate) fn format_rate(per_second: f64) -> String {
    format!("{}/s", format_number(per_second))
}

/// Formats a duration in seconds, milliseconds or microseconds, by magnitude.
pub(crate) fn format_millis(time_ms: f64) -> String {
    match time_ms {
        999.5.. => format!("{} s", format_number(time_ms / 1e3)),
        0.9995.. => format!("{} ms", format_number(time_ms)),
        0.0 => "0".into(),
        _ => format!("{} µs", format_number(time_ms * 1e3)),
    }
}

pub(crate) fn format_optional_millis(time: Option<f64>) -> String {
    time.map_or_else(|| "-".into(), format_millis)
}

/// Formats a fraction as a percentage. Only exactly 0 gives 0%, and only exactly 1 gives 100%.
pub(crate) fn format_percent(fraction: f64) -> String {
    match fraction * 100.0 {
        percentage if percentage > 0.0 && percentage < 0.01 => "<0.01%".into(),
        99.9..100.0 => "99.9%".into(),
        percentage => format!("{}%", format_number(percentage)),
    }
}

/// Formats the relative change from `before` to `after`, which has none from zero.
pub(crate) fn format_change(before: f64, after: f64) -> Option<String> {
    (before > 0.0).then(|| format!("{:+.1}%", (after / before - 1.0) * 100.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_preserves_unit_and_extremes() {
        assert_eq!(
            [0.0421, 0.9999, 12.34, 1700.0].map(format_millis),
            ["42.1 µs", "1.00 ms", "12.3 ms", "1.70 s"]
        );
        assert_eq!(
            [0.0, 1e-7, 0.99999, 1.0].map(format_percent),
            ["0%", "<0.01%", "99.9%", "100%"]
        );
        assert_eq!(format_rate(1_234_567.8), "1,234,568/s");
    }
}
