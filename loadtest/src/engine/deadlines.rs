//! Calls in the order of their deadlines.
//!
//! All calls have the same timeout, so they are inserted in deadline order, and a linked list does
//! in O(1) what a heap does in O(log n). Unlike a queue, the list retains nothing of a finished
//! call. Only retried timeouts and later steps are out of order, and are stored in a tree.

use std::collections::BTreeSet;

use crate::load::Nanos;

pub(super) struct Deadlines {
    /// A circular doubly linked list. Node 0 is the sentinel, and key `k` is node `k + 1`.
    ring: Vec<Node>,
    /// The out-of-order deadlines. Their nodes in `ring` link to themselves.
    postponed: BTreeSet<(Nanos, usize)>,
}

#[derive(Clone, Copy, Default)]
struct Node {
    deadline: Nanos,
    previous: usize,
    next: usize,
}

impl Deadlines {
    pub(super) fn new() -> Self {
        Self { ring: vec![Node::default()], postponed: BTreeSet::new() }
    }

    /// Adds a call whose deadline is no earlier than that of any pushed before.
    pub(super) fn push(&mut self, key: usize, deadline: Nanos) {
        let node = key + 1;
        let previous = self.ring[0].previous;
        debug_assert!(self.ring[previous].deadline <= deadline);
        if self.ring.len() <= node {
            self.ring.resize(node + 1, Node::default());
        }
        self.ring[node] = Node { deadline, previous, next: 0 };
        self.ring[previous].next = node;
        self.ring[0].previous = node;
    }

    /// Changes the deadline of `key`, which must be present.
    pub(super) fn postpone(&mut self, key: usize, deadline: Nanos) {
        self.remove(key);
        self.ring[key + 1] = Node { deadline, previous: key + 1, next: key + 1 };
        self.postponed.insert((deadline, key));
    }

    pub(super) fn remove(&mut self, key: usize) {
        let Node { deadline, previous, next } = self.ring[key + 1];
        if next == key + 1 {
            self.postponed.remove(&(deadline, key));
        } else {
            self.ring[previous].next = next;
            self.ring[next].previous = previous;
        }
    }

    /// The key with the earliest deadline, and that deadline.
    pub(super) fn first(&self) -> Option<(usize, Nanos)> {
        let node = self.ring[0].next;
        let in_ring = node.checked_sub(1).map(|key| (self.ring[node].deadline, key));
        let (deadline, key) = in_ring.into_iter().chain(self.postponed.first().copied()).min()?;
        Some((key, deadline))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, btree_map::Entry};

    use super::*;

    #[test]
    fn deadlines_match_sorted_map_model() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut list = Deadlines::new();
        let mut model = BTreeMap::new();
        for now in 0..10_000 {
            let key = random.usize(..20);
            if let Entry::Vacant(entry) = model.entry(key) {
                list.push(key, *entry.insert(now << 32));
            } else if random.bool() {
                model.remove(&key);
                list.remove(key);
            } else {
                model.insert(key, (now << 32) + random.u64(..50 << 32));
                list.postpone(key, model[&key]);
            }
            let first = model.iter().min_by_key(|(_, deadline)| **deadline);
            assert_eq!(list.first(), first.map(|(key, deadline)| (*key, *deadline)));
        }
    }

    #[test]
    fn push_does_not_traverse_postponed_deadlines() {
        let mut list = Deadlines::new();
        for key in 0..100 {
            list.push(key, key as Nanos);
            list.postpone(key, 1000);
        }
        list.push(100, 100);
        assert_eq!((list.ring[0].previous, list.postponed.len()), (101, 100));
        assert_eq!(list.first(), Some((100, 100)));
    }
}
