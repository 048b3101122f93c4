//! The rating of a caller's recent usage.

/// The higher a caller's or a flow's recent usage relative to the others, the lower its priority.
///
/// It decides who is refused at a shared limit. The order in a queue does not depend on it.
///
/// The serialized names describe the usage, and are part of `/status.json`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
pub(crate) enum Priority {
    #[serde(rename = "heavy")]
    Low,
    #[serde(rename = "medium")]
    Medium,
    #[serde(rename = "light")]
    High,
}
