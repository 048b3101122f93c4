//! The calls in flight on a connection. They are inspected only on demand, so registering a call
//! costs just one slab entry.

use std::sync::Arc;

use parking_lot::Mutex;
use slab::Slab;

use crate::{
    call::SharedCall,
    types::{CallerId, MethodId},
};

/// One connection's calls, from admission until their last hold ends.
pub(crate) type CallRegistry = Mutex<Slab<CallRegistryEntry>>;

#[derive(Clone)]
pub(crate) struct CallRegistryEntry {
    pub(crate) call: Arc<SharedCall>,
    pub(crate) method: MethodId,
    pub(crate) caller: CallerId,
}
