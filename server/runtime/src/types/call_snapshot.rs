//! The state of a call, as the admin port and the metrics report it.

use std::{panic::Location, time::Instant};

/// A call's state at one instant.
pub(crate) struct CallSnapshot {
    pub(crate) phase: &'static str,
    pub(crate) is_long_lived: bool,
    pub(crate) is_cancelled: bool,
    /// The name, source location and creation time of each open hold, up to a maximum number.
    pub(crate) holds: Vec<(&'static str, &'static Location<'static>, Instant)>,
    /// The number of open holds, including those that `holds` omits.
    pub(crate) hold_count: usize,
}
