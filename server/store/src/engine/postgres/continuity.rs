//! Decides whether the database may have been rewound, so that revisions must continue from the
//! clock.
//!
//! A restored backup or a promoted standby can lack revisions that were already issued. This
//! replica may not have seen those revisions, so it trusts only a database server that has run
//! without interruption since this replica's last change.

#[derive(Debug, Default)]
pub(super) struct Continuity {
    highest_revision: u64,
    /// The start time of the server that committed this replica's last change, or `None` after a
    /// disconnect.
    trusted_server_start: Option<u64>,
}

impl Continuity {
    pub(super) fn may_be_rewound(&self, revision: u64, server_start: u64) -> bool {
        revision < self.highest_revision || self.trusted_server_start != Some(server_start)
    }

    /// Records a revision that the database has reached.
    pub(super) fn record_revision(&mut self, revision: u64) {
        self.highest_revision = self.highest_revision.max(revision);
    }

    /// Records a change that this replica has committed.
    pub(super) fn record_commit(&mut self, revision: u64, server_start: u64) {
        self.record_revision(revision);
        self.trusted_server_start = Some(server_start);
    }

    pub(super) fn record_disconnect(&mut self) {
        self.trusted_server_start = None;
    }

    pub(super) fn highest_revision(&self) -> u64 {
        self.highest_revision
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_uninterrupted_server_is_trusted() {
        let mut continuity = Continuity::default();
        assert!(continuity.may_be_rewound(10, 1));
        continuity.record_commit(20, 1);
        assert!(!continuity.may_be_rewound(20, 1));
        assert!(continuity.may_be_rewound(20, 2));
        continuity.record_revision(30);
        assert!(continuity.may_be_rewound(29, 1));
        continuity.record_disconnect();
        assert!(continuity.may_be_rewound(30, 1));
    }
}
