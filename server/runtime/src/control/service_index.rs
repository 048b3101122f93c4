//! The services and methods of a server, so that a misspelled mark, quota or timeout is an error.

use crate::{admission::MethodSelector, error::Error};

pub(crate) struct ServiceIndex {
    /// `None` if the server has `Routes`, which do not expose their service names.
    pub(crate) services: Option<Vec<&'static str>>,
    /// The paths of the methods that have protobuf descriptors.
    pub(crate) method_paths: Vec<String>,
}

impl ServiceIndex {
    pub(crate) fn validate_selector(&self, selector: &MethodSelector) -> Result<(), Error> {
        let service = selector.service();
        let covers_any =
            |selector: &MethodSelector| self.method_paths.iter().any(|path| selector.covers(path));
        let (name, kind) = if self.services.as_ref().is_some_and(|all| !all.contains(&service)) {
            (service, "services")
        } else if covers_any(&MethodSelector::new(service)) && !covers_any(selector) {
            (selector.name(), "methods")
        } else {
            return Ok(());
        };
        Err(Error::InvalidSetting(format!(
            "a mark, quota or timeout names {name:?}, which is not one of the server's {kind}"
        )))
    }
}
