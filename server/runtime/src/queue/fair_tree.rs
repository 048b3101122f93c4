//! Hierarchical start-time fair queueing: between callers, then addresses, then methods.
//!
//! Each node serves the child with the lowest tag, and adds the cost of the call to that tag. So
//! backlogged children receive equal time, and one that uses less than its share is served next. A
//! child that becomes empty stays until its tag is the lowest, since it could otherwise reset its
//! tag by sending one call at a time.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, VecDeque},
    mem,
};

use foldhash::HashMap;
use slab::Slab;

use crate::types::FlowKey;

const ROOT: usize = 0;

/// Empty nodes are removed early if the tree has more nodes than this, beyond six for each call.
const MAX_EMPTY_NODES: usize = 4096;

/// The index of a flow's node. It is valid until the next insertion or selection.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct LeafIndex(usize);

/// Queues values of type `T`, and keeps a state `S` for each flow.
pub(super) struct FairTree<T, S> {
    nodes: Slab<Node<T, S>>,
    /// Maps a parent's index and a child's id to the child's index.
    indices: HashMap<(usize, u32), usize>,
    /// Orders children with equal tags.
    next_sequence: u64,
    /// The highest tag that a caller has had.
    max_caller_tag: u64,
    /// Most calls belong to the same flow as the previous one.
    last_inserted: Option<(FlowKey, LeafIndex)>,
    last_selected: Option<LeafIndex>,
}

struct Node<T, S> {
    parent: usize,
    id: u32,
    /// The number of values in this subtree.
    len: usize,
    non_empty_child_count: usize,
    /// The tag of the child that was served last.
    virtual_time: u64,
    children: BinaryHeap<Reverse<Child>>,
    /// Only a leaf uses these two.
    values: VecDeque<T>,
    state: S,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Child {
    tag: u64,
    sequence: u64,
    index: usize,
}

impl<T, S: Default> Node<T, S> {
    fn new(parent: usize, id: u32) -> Self {
        Self {
            parent,
            id,
            len: 0,
            non_empty_child_count: 0,
            virtual_time: 1,
            children: BinaryHeap::new(),
            values: VecDeque::new(),
            state: S::default(),
        }
    }
}

impl<T, S: Default> FairTree<T, S> {
    pub(super) fn new() -> Self {
        let mut nodes = Slab::new();
        nodes.insert(Node::new(ROOT, 0));
        Self {
            nodes,
            indices: HashMap::default(),
            next_sequence: 0,
            max_caller_tag: 0,
            last_inserted: None,
            last_selected: None,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.nodes[ROOT].len
    }

    pub(super) fn values(&self, leaf: LeafIndex) -> &VecDeque<T> {
        &self.nodes[leaf.0].values
    }

    pub(super) fn state(&self, leaf: LeafIndex) -> &S {
        &self.nodes[leaf.0].state
    }

    pub(super) fn state_mut(&mut self, leaf: LeafIndex) -> &mut S {
        &mut self.nodes[leaf.0].state
    }

    pub(super) fn find_leaf(&self, key: FlowKey) -> Option<LeafIndex> {
        self.find_path(key)[3].map(LeafIndex)
    }

    /// The leaves that were last inserted into and last selected.
    pub(super) fn list_recent_leaves(&self) -> impl Iterator<Item = LeafIndex> {
        self.last_inserted.map(|(_, leaf)| leaf).into_iter().chain(self.last_selected)
    }

    pub(super) fn list_non_empty_leaves(&self) -> Vec<LeafIndex> {
        let non_empty = self.nodes.iter().filter(|(_, node)| !node.values.is_empty());
        non_empty.map(|(index, _)| LeafIndex(index)).collect()
    }

    /// The number of values that would be served before a new one of `key`, if all costs were equal.
    pub(super) fn count_values_ahead(&self, key: FlowKey) -> usize {
        let mut position = 1;
        let mut is_child_empty = true;
        for node in self.find_path(key).into_iter().rev().flatten().map(|index| &self.nodes[index])
        {
            let child_count = node.non_empty_child_count + usize::from(is_child_empty);
            position = ((position + node.values.len()) * child_count).min(node.len + 1);
            is_child_empty = node.len == 0;
        }
        position - 1
    }

    /// A flow that is not in the tree starts as if it had just been charged `initial_cost`.
    pub(super) fn push(&mut self, key: FlowKey, initial_cost: u64, value: T) -> LeafIndex {
        // What a caller was charged in an earlier busy period must not delay it in this one.
        if self.len() == 0 {
            let root = &mut self.nodes[ROOT];
            root.virtual_time = root.virtual_time.max(self.max_caller_tag);
        }
        let leaf = match self.last_inserted {
            Some((last_key, leaf)) if last_key == key => leaf,
            _ => self.find_or_insert_leaf(key, initial_cost),
        };
        self.last_inserted = Some((key, leaf));
        self.update_values(leaf, |values| values.push_back(value));
        leaf
    }

    /// Returns the leaf to serve next, which is not empty.
    pub(super) fn select_leaf(&mut self) -> Option<LeafIndex> {
        if self.len() == 0 {
            return None;
        }
        let mut index = ROOT;
        while let Some(&Reverse(Child { index: child, .. })) = self.nodes[index].children.peek() {
            if self.nodes[child].len > 0 {
                index = child;
            } else {
                self.nodes[index].children.pop();
                self.remove_subtree(child);
            }
        }
        self.last_selected = Some(LeafIndex(index));
        self.last_selected
    }

    /// Adds `cost` to the tags on the path to `leaf`, which must have just been selected.
    pub(super) fn charge_selected(&mut self, leaf: LeafIndex, cost: u64) {
        let mut index = leaf.0;
        while index != ROOT {
            index = self.nodes[index].parent;
            let node = &mut self.nodes[index];
            if let Some(mut child) = node.children.peek_mut() {
                node.virtual_time = node.virtual_time.max(child.0.tag);
                child.0.tag = node.virtual_time + cost;
                if index == ROOT {
                    self.max_caller_tag = self.max_caller_tag.max(child.0.tag);
                }
            }
        }
    }

    /// Follows the child with the most values at each level.
    pub(super) fn find_longest_leaf(&self) -> LeafIndex {
        let find_longest_child = |index: usize| {
            let children = self.nodes[index].children.iter().map(|child| child.0.index);
            children.max_by_key(|child| self.nodes[*child].len)
        };
        let mut index = ROOT;
        while let Some(child) = find_longest_child(index) {
            index = child;
        }
        LeafIndex(index)
    }

    /// Applies `update` to the values of `leaf`, and corrects the counts of its ancestors.
    pub(super) fn update_values<R>(
        &mut self,
        leaf: LeafIndex,
        update: impl FnOnce(&mut VecDeque<T>) -> R,
    ) -> R {
        let mut node = &mut self.nodes[leaf.0];
        let result = update(&mut node.values);
        let (previous_len, len) = (node.len, node.values.len());
        let mut index = leaf.0;
        loop {
            let was_non_empty = node.len > 0;
            node.len = node.len + len - previous_len;
            if index == ROOT {
                return result;
            }
            let is_non_empty = node.len > 0;
            index = node.parent;
            node = &mut self.nodes[index];
            node.non_empty_child_count += usize::from(is_non_empty);
            node.non_empty_child_count -= usize::from(was_non_empty);
        }
    }

    /// The nodes from the root to the leaf of `key`, as far as they exist.
    fn find_path(&self, key: FlowKey) -> [Option<usize>; 4] {
        let find_child = |parent: Option<usize>, id| self.indices.get(&(parent?, id)).copied();
        let caller = find_child(Some(ROOT), key.caller);
        let address = find_child(caller, key.address);
        [Some(ROOT), caller, address, find_child(address, key.index)]
    }

    fn find_or_insert_leaf(&mut self, key: FlowKey, initial_cost: u64) -> LeafIndex {
        if self.nodes.len() > MAX_EMPTY_NODES + 6 * self.len() {
            self.remove_empty_descendants(ROOT);
        }
        let path = [key.caller, key.address, key.index];
        LeafIndex(
            path.into_iter()
                .fold(ROOT, |parent, id| self.find_or_insert_child(parent, id, initial_cost)),
        )
    }

    fn find_or_insert_child(&mut self, parent: usize, id: u32, initial_cost: u64) -> usize {
        *self.indices.entry((parent, id)).or_insert_with(|| {
            let index = self.nodes.insert(Node::new(parent, id));
            let node = &mut self.nodes[parent];
            self.next_sequence += 1;
            // Without a cost, it precedes even the children whose tag is the virtual time.
            let tag = if initial_cost == 0 {
                node.virtual_time - 1
            } else {
                node.virtual_time + initial_cost
            };
            node.children.push(Reverse(Child { tag, sequence: self.next_sequence, index }));
            index
        })
    }

    fn remove_empty_descendants(&mut self, index: usize) {
        let mut children = mem::take(&mut self.nodes[index].children);
        children.retain(|Reverse(child)| {
            let is_retained = self.nodes[child.index].len > 0;
            match is_retained {
                true => self.remove_empty_descendants(child.index),
                false => self.remove_subtree(child.index),
            }
            is_retained
        });
        self.nodes[index].children = children;
    }

    /// The subtree must be empty, and its parent must no longer list it.
    fn remove_subtree(&mut self, index: usize) {
        let node = self.nodes.remove(index);
        self.indices.remove(&(node.parent, node.id));
        self.last_inserted.take_if(|(_, leaf)| leaf.0 == index);
        self.last_selected.take_if(|leaf| leaf.0 == index);
        node.children.into_iter().for_each(|child| self.remove_subtree(child.0.index));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    type Tree = FairTree<FlowKey, ()>;

    fn new_key([caller, address, index]: [u32; 3]) -> FlowKey {
        FlowKey { caller, address, index }
    }

    fn pop_key(tree: &mut Tree, compute_cost: impl Fn(FlowKey) -> u64) -> Option<FlowKey> {
        let leaf = tree.select_leaf()?;
        let key = tree.update_values(leaf, VecDeque::pop_front)?;
        tree.charge_selected(leaf, compute_cost(key));
        Some(key)
    }

    #[test]
    fn time_is_shared_by_caller_then_address_then_method() {
        let mut tree = Tree::new();
        let keys = [[1, 1, 0], [2, 1, 1], [2, 2, 2], [2, 2, 3]].map(new_key);
        let costs = [10, 50, 1, 25];
        let mut times = [0; 4];
        // One call at a time, so each flow is empty after each of its calls.
        keys.into_iter().for_each(|key| _ = tree.push(key, 0, key));
        while times.iter().sum::<u64>() < 80_000 {
            let key = pop_key(&mut tree, |key| costs[key.index as usize]).unwrap();
            times[key.index as usize] += costs[key.index as usize];
            tree.push(key, 0, key);
        }
        assert_eq!(times.map(|time| (time + 500) / 1000), [40, 20, 10, 10]);
    }

    #[test]
    fn new_flow_precedes_backlogged_flows() {
        let mut tree = Tree::new();
        let keys = (0..1000).map(|call| new_key([call % 100, 0, 0]));
        keys.for_each(|key| _ = tree.push(key, 0, key));
        (0..150).for_each(|_| _ = pop_key(&mut tree, |_| 10));
        let new_flow = new_key([100, 0, 0]);
        tree.push(new_flow, 0, new_flow);
        assert_eq!(pop_key(&mut tree, |_| 10), Some(new_flow));
    }

    #[test]
    fn random_operations_keep_counts_and_node_bound() {
        let mut random = fastrand::Rng::with_seed(5);
        let mut tree = Tree::new();
        for _ in 0..30_000 {
            let key = new_key([random.u32(..5000), random.u32(..3), random.u32(..3)]);
            tree.push(key, 0, key);
            if tree.len() > 10 {
                let removed = match random.u8(..100) {
                    0 => pop_key(&mut tree, |_| 1000),
                    _ => tree.update_values(tree.find_longest_leaf(), VecDeque::pop_back),
                };
                assert!(removed.is_some());
            }
            assert!(tree.nodes.len() <= MAX_EMPTY_NODES + 70);
            assert_eq!(tree.indices.len() + 1, tree.nodes.len());
        }
        assert_eq!(std::iter::from_fn(|| pop_key(&mut tree, |_| 1)).count(), 10);
        assert!(tree.nodes.iter().all(|(_, node)| node.len + node.non_empty_child_count == 0));
    }

    #[test]
    fn charge_ends_with_its_busy_period() {
        let key = |id| FlowKey { caller: id, address: id, index: id };
        let serve_next = |tree: &mut FairTree<u32, ()>, cost| {
            let leaf = tree.select_leaf().unwrap();
            tree.charge_selected(leaf, cost);
            tree.update_values(leaf, VecDeque::pop_front).unwrap()
        };
        let mut tree = FairTree::new();
        tree.push(key(0), 0, 0);
        serve_next(&mut tree, 5_000_000);
        for id in [1, 1, 1, 1, 0] {
            tree.push(key(id), 10, id);
        }
        assert!([(); 2].map(|()| serve_next(&mut tree, 10)).contains(&0));
    }
}
