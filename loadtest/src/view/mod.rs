//! Renders reports and progress. Text from a server is always escaped.

mod bins;
mod chart;
mod charts;
pub(crate) mod compare;
pub(crate) mod html;
pub(crate) mod junit;
pub(crate) mod progress;
pub(crate) mod summary;
mod table;
mod tables;
