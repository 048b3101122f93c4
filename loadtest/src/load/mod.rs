//! Load models, profiles and call schedules. Nothing here reads a clock.

mod arrivals;
mod capacity;
mod model;
mod profile;
mod schedule;
mod time;

pub use arrivals::Arrivals;
pub(crate) use capacity::CapacitySearch;
pub use model::{Load, Model};
pub use profile::{Profile, Stage};
pub use schedule::{Schedule, ScheduledCall};
pub use time::Nanos;
pub(crate) use time::{to_nanos, to_seconds};
