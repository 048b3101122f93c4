//! The name by which a mark, a quota or a timeout selects methods.

/// Selects one method, written `package.Service/Method`, or all methods of a `package.Service`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct MethodSelector(pub(super) String);

impl MethodSelector {
    pub(crate) fn new(name: &str) -> Self {
        Self(name.trim_matches('/').to_owned())
    }

    pub(crate) fn name(&self) -> &str {
        &self.0
    }

    pub(crate) fn service(&self) -> &str {
        self.0.split_once('/').map_or(&self.0, |(service, _)| service)
    }

    pub(crate) fn covers(&self, path: &str) -> bool {
        let suffix = path.strip_prefix('/').and_then(|path| path.strip_prefix(&self.0));
        suffix.is_some_and(|suffix| suffix.is_empty() || suffix.starts_with('/'))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn selector_matches_only_complete_names() {
        for name in ["a.B", "/a.B", "a.B/Get", "/a.B/Get"] {
            assert!(MethodSelector::new(name).covers("/a.B/Get"), "{name}");
            assert_eq!(MethodSelector::new(name).service(), "a.B");
        }
        assert!(!MethodSelector::new("a.B/Get").covers("/a.B/GetAll"));
        assert!(!MethodSelector::new("a.B").covers("/a.Big/Get"));
    }
}
