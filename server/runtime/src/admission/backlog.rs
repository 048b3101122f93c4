//! The admitted calls that wait for their method's concurrency limit.
//!
//! A backend serves calls in the order that they reach it, so fairness is possible only for those
//! that have not reached it yet. They wait here, in the same kind of queue as for a handler thread.
//!
//! A call gets its ticket on admission, and is attached to it once its connection has built it.

use std::{
    mem,
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;

use super::overload::StandingQueueDetector;
use crate::{
    queue::{CallQueue, QueueEntry},
    types::{BacklogTicket, Flow, RefusalReason, WaitingCall},
};

/// An operation on a call that must not run under the admission lock.
pub(super) enum BacklogAction {
    Start(Arc<dyn WaitingCall>),
    Refuse(Arc<dyn WaitingCall>),
    Drop(Arc<dyn WaitingCall>),
}

impl BacklogAction {
    pub(super) fn run(self) {
        match self {
            Self::Start(call) => call.start(),
            Self::Refuse(call) => call.refuse(RefusalReason::Backlog),
            Self::Drop(call) => drop(call),
        }
    }
}

enum TicketState {
    /// `None` until the call is attached.
    Waiting(Option<Arc<dyn WaitingCall>>),
    Started {
        concurrency: u32,
    },
    Shed,
}

pub(super) struct Backlog {
    /// It may also contain the tickets of calls that were removed.
    queue: CallQueue<BacklogTicket>,
    removed_count: usize,
    /// A ticket stays until its call's permit is released.
    tickets: HashMap<BacklogTicket, TicketState>,
    started_count: usize,
    next_ticket: BacklogTicket,
    pub(super) standing_queue: StandingQueueDetector,
}

impl Default for Backlog {
    fn default() -> Self {
        Self {
            queue: CallQueue::new(),
            removed_count: 0,
            tickets: HashMap::default(),
            started_count: 0,
            next_ticket: BacklogTicket::FIRST,
            standing_queue: StandingQueueDetector::default(),
        }
    }
}

impl Backlog {
    pub(super) fn has_calls(&self) -> bool {
        self.queue.len() > 0
    }

    /// The number of calls that have a permit, but are waiting or were shed.
    pub(super) fn inactive_count(&self) -> u32 {
        (self.tickets.len() - self.started_count) as u32
    }

    /// Returns the number of calls with `timeout` that `flow` may add.
    pub(super) fn compute_capacity(&self, flow: Flow, timeout: Duration, now: Instant) -> usize {
        let is_standing = self.standing_queue.is_standing(timeout, now);
        self.queue.forecast_wait(flow, now).compute_capacity(timeout, is_standing)
    }

    pub(super) fn update_cost(&mut self, flow: Flow) {
        self.queue.update_cost(flow);
    }

    /// Returns the first of `count` consecutive tickets.
    pub(super) fn push_calls(
        &mut self,
        count: u32,
        flow: Flow,
        timeout: Option<Duration>,
        arrival: Instant,
    ) -> BacklogTicket {
        let first_ticket = self.next_ticket;
        self.next_ticket = first_ticket.add_offset(count);
        for ticket in (0..count).map(|offset| first_ticket.add_offset(offset)) {
            self.tickets.insert(ticket, TicketState::Waiting(None));
            // Each call has a permit, so `max_in_flight` limits the length.
            self.queue.push(QueueEntry { call: ticket, flow, arrival, timeout }, usize::MAX);
        }
        first_ticket
    }

    /// Returns the action that is already due for the call, if any.
    pub(super) fn attach_call(
        &mut self,
        ticket: BacklogTicket,
        call: Arc<dyn WaitingCall>,
    ) -> Option<BacklogAction> {
        match self.tickets.get_mut(&ticket) {
            Some(TicketState::Waiting(attached_call)) => {
                *attached_call = Some(call);
                None
            }
            Some(TicketState::Shed) => Some(BacklogAction::Refuse(call)),
            Some(TicketState::Started { .. }) | None => Some(BacklogAction::Start(call)),
        }
    }

    /// Removes a ticket, and applies `action` to its call if that is still waiting. Returns the
    /// concurrency at which the call started, if it did.
    pub(super) fn remove_call(
        &mut self,
        ticket: BacklogTicket,
        action: fn(Arc<dyn WaitingCall>) -> BacklogAction,
        actions: &mut Vec<BacklogAction>,
    ) -> Option<u32> {
        match self.tickets.remove(&ticket)? {
            TicketState::Started { concurrency } => {
                self.started_count -= 1;
                return Some(concurrency);
            }
            TicketState::Waiting(call) => {
                actions.extend(call.map(action));
                self.removed_count += 1;
                // Scan the queue only when enough tickets were removed to amortize it.
                if self.removed_count * 4 > self.queue.len() {
                    self.removed_count = 0;
                    self.queue.retain(|ticket| self.tickets.contains_key(ticket));
                }
            }
            TicketState::Shed => {}
        }
        None
    }

    /// Starts one call for each of `free_slots`, which range from the number of active calls to the
    /// limit.
    pub(super) fn start_calls(
        &mut self,
        mut free_slots: Range<u32>,
        actions: &mut Vec<BacklogAction>,
        now: Instant,
    ) {
        while !free_slots.is_empty()
            && let Some(ticket) = self.queue.pop(now)
        {
            let Some(state) = self.tickets.get_mut(&ticket) else { continue };
            free_slots.start += 1;
            self.started_count += 1;
            let call = state.end_wait(TicketState::Started { concurrency: free_slots.start });
            actions.extend(call.map(BacklogAction::Start));
        }
        self.refuse_shed_calls(actions, now);
    }

    pub(super) fn shed_infeasible(&mut self, actions: &mut Vec<BacklogAction>, now: Instant) {
        self.queue.shed_infeasible(now);
        self.refuse_shed_calls(actions, now);
    }

    fn refuse_shed_calls(&mut self, actions: &mut Vec<BacklogAction>, now: Instant) {
        for (ticket, _) in self.queue.shed.drain(..) {
            let Some(state) = self.tickets.get_mut(&ticket) else { continue };
            actions.extend(state.end_wait(TicketState::Shed).map(BacklogAction::Refuse));
            self.standing_queue.record_refusal(None, now);
        }
    }
}

impl TicketState {
    /// Changes to `state`, and returns the call if it was attached.
    fn end_wait(&mut self, state: Self) -> Option<Arc<dyn WaitingCall>> {
        match mem::replace(self, state) {
            Self::Waiting(call) => call,
            _ => None,
        }
    }
}
