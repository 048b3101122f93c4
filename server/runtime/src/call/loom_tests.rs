//! Loom tests, which explore every interleaving of concurrent operations on one call.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    task::Waker,
    time::Instant,
};

use loom::thread::spawn;
use tonic::{Code, Status};

use super::{
    handle::Call,
    keep_alive::KeepAlive,
    response::{ResponseEnd, ResponsePart},
    shared::{AbortReason, CallEvent, ConnectionHandle, SharedCall},
};
use crate::{
    memory::MemoryReservation,
    types::{AtomicServerPhase, CallCompletion, ExecutorKind, RunTimeSlot},
};

/// Records the call's requests to its connection.
#[derive(Default)]
struct MockConnection {
    ready_count: AtomicUsize,
    release_count: AtomicUsize,
    scheduled: Mutex<Vec<Arc<SharedCall>>>,
}

impl ConnectionHandle for MockConnection {
    fn mark_ready(&self) -> Option<Waker> {
        self.ready_count.fetch_add(1, SeqCst);
        None
    }

    fn schedule(&self, call: Arc<SharedCall>) {
        self.scheduled.lock().unwrap().push(call);
    }

    fn release_permit(&self, _: CallCompletion) {
        self.release_count.fetch_add(1, SeqCst);
    }

    fn server_phase(&self) -> Arc<AtomicServerPhase> {
        Arc::default()
    }

    fn force_reserve(&self, _: usize) -> MemoryReservation {
        MemoryReservation::default()
    }

    fn has_send_capacity(&self) -> bool {
        true
    }
}

#[derive(Clone)]
struct RaceFixture {
    call: Call,
    connection: Arc<MockConnection>,
}

impl RaceFixture {
    fn new() -> Self {
        Self::with_executor(ExecutorKind::Pool)
    }

    fn with_executor(executor: ExecutorKind) -> Self {
        let connection = Arc::new(MockConnection::default());
        Self {
            call: Call(SharedCall::new(
                connection.clone(),
                executor,
                RunTimeSlot::default(),
                Instant::now(),
                None,
                None,
            )),
            connection,
        }
    }

    /// Sets a handler that awaits `work` and then returns `code`.
    fn set_handler(&self, code: Code, work: impl Future<Output = ()> + Send + 'static) {
        let call = self.call.0.clone();
        self.call.0.set_task(Box::pin(async move {
            work.await;
            assert!(call.publish_response_part(&mut ResponsePart {
                end: Some((ResponseEnd::NoTrailers, code)),
                ..ResponsePart::default()
            }));
        }));
    }

    fn run(&self) {
        self.call.0.poll_task(&mut Instant::now());
    }

    fn run_scheduled(&self) {
        while let Some(call) = { self.connection.scheduled.lock().unwrap().pop() } {
            call.poll_task(&mut Instant::now());
        }
    }

    /// Returns the status that a connection would send if it polled the call now.
    fn take_status(&self) -> Option<Code> {
        match self.call.0.take_response_event(true) {
            CallEvent::Send(response_part) => response_part.end.map(|(_, code)| code),
            CallEvent::Abort(AbortReason::Fail(status)) => Some(status.code()),
            _ => None,
        }
    }

    /// The same, for a connection that polls only after `mark_ready`.
    fn take_notified_status(&self) -> Option<Code> {
        self.take_status().filter(|_| self.connection.ready_count.load(SeqCst) > 0)
    }

    fn close(&self) {
        let mut completion = Some(CallCompletion::new(
            crate::admission::simulation::new_test_permit(),
            None,
            Code::Cancelled,
            MemoryReservation::default(),
        ));
        self.call.0.close(&mut completion, Instant::now());
        if let Some(completion) = completion {
            self.connection.release_permit(completion);
        }
    }
}

/// Runs `first` on another thread, concurrently with `second`.
fn run_concurrently<T>(first: impl FnOnce() + Send + 'static, second: impl FnOnce() -> T) -> T {
    let thread = spawn(first);
    let result = second();
    thread.join().unwrap();
    result
}

#[test]
fn call_notifies_connection_in_any_completion_order() {
    loom::model(|| {
        let fixture = RaceFixture::new();
        let first = fixture.call.postpone().unwrap();
        let second = first.fork();
        fixture.set_handler(Code::Ok, async {});
        run_concurrently(
            || first.release(),
            || run_concurrently(|| second.release(), || fixture.run()),
        );
        assert_eq!(fixture.take_notified_status(), Some(Code::Ok));
    });
}

#[test]
fn forked_hold_delays_response_after_parent_release() {
    loom::model(|| {
        let fixture = RaceFixture::new();
        let parent = fixture.call.postpone().unwrap();
        fixture.set_handler(Code::Ok, async {});
        let (sender, receiver) = std::sync::mpsc::channel();
        let fork_and_release = move || {
            sender.send(parent.fork()).unwrap();
            parent.release();
        };
        let early = run_concurrently(fork_and_release, || {
            fixture.run();
            fixture.take_status()
        });
        assert_eq!((early, fixture.take_status()), (None, None));
        receiver.recv().unwrap().release();
        assert_eq!(fixture.take_notified_status(), Some(Code::Ok));
    });
}

#[test]
fn hold_failure_applies_unless_handler_failed() {
    for (returned, expected) in [(Code::Ok, Code::Aborted), (Code::NotFound, Code::NotFound)] {
        loom::model(move || {
            let fixture = RaceFixture::new();
            let failing = fixture.call.postpone().unwrap();
            let releasing = failing.fork();
            fixture.set_handler(returned, async {});
            let fail = || failing.fail(Status::aborted(""));
            run_concurrently(fail, || run_concurrently(|| releasing.release(), || fixture.run()));
            assert_eq!(fixture.take_notified_status(), Some(expected));
        });
    }
}

#[test]
fn late_postpone_holds_response_or_returns_error() {
    loom::model(|| {
        let fixture = RaceFixture::new();
        fixture.set_handler(Code::Ok, async {});
        let runner = fixture.clone();
        let hold = run_concurrently(move || runner.run(), || fixture.call.postpone());
        assert_eq!(fixture.take_status().is_none(), hold.is_ok());
    });
}

#[test]
fn permit_is_released_once_after_last_hold() {
    loom::model(|| {
        let fixture = RaceFixture::new();
        let hold = fixture.call.postpone().unwrap();
        fixture.set_handler(Code::Ok, async {});
        let holder = fixture.connection.clone();
        let closer = fixture.clone();
        let release = move || {
            assert_eq!(holder.release_count.load(SeqCst), 0);
            hold.release();
        };
        run_concurrently(release, || run_concurrently(move || closer.close(), || fixture.run()));
        fixture.run_scheduled();
        assert_eq!(fixture.connection.release_count.load(SeqCst), 1);
    });
}

#[test]
fn keep_alive_retains_permit_and_allows_holds() {
    loom::model(|| {
        let fixture = RaceFixture::new();
        let closer = fixture.clone();
        let run_detached = || {
            let Some(keep_alive) = KeepAlive::acquire(&fixture.call) else { return };
            let hold = fixture.call.postpone().unwrap();
            drop(keep_alive);
            assert_eq!(fixture.connection.release_count.load(SeqCst), 0);
            hold.release();
        };
        run_concurrently(move || closer.close(), run_detached);
        assert_eq!(fixture.connection.release_count.load(SeqCst), 1);
    });
}

#[test]
fn promise_fulfilled_during_poll_resumes_handler() {
    loom::model(|| {
        let fixture = RaceFixture::new();
        let (promise, answer) = fixture.call.defer::<u8>().unwrap();
        fixture.set_handler(Code::Ok, async { assert_eq!(answer.await.unwrap(), 7) });
        run_concurrently(|| promise.fulfil(7), || fixture.run());
        fixture.run_scheduled();
        assert_eq!(fixture.take_notified_status(), Some(Code::Ok));
    });
}

#[test]
fn cancelled_handler_is_dropped() {
    loom::model(|| {
        let fixture = RaceFixture::new();
        let liveness_token = Arc::new(());
        let token = liveness_token.clone();
        fixture.set_handler(Code::Ok, async move {
            let _token = token;
            std::future::pending().await
        });
        let closer = fixture.clone();
        run_concurrently(move || closer.close(), || fixture.run());
        fixture.run_scheduled();
        assert_eq!(
            (Arc::strong_count(&liveness_token), fixture.connection.release_count.load(SeqCst)),
            (1, 1)
        );
    });
}

/// Returns an inline call whose handler has been polled once, and what resumes that handler.
fn start_inline_call() -> (RaceFixture, tokio::sync::oneshot::Sender<()>) {
    let fixture = RaceFixture::with_executor(ExecutorKind::InlineIfShort);
    let (sender, receiver) = tokio::sync::oneshot::channel();
    fixture.set_handler(Code::Ok, async { _ = receiver.await });
    fixture.run();
    (fixture, sender)
}

#[test]
fn connection_learns_of_a_woken_inline_handler_exactly_once() {
    loom::model(|| {
        let (fixture, sender) = start_inline_call();
        let takes_run = || matches!(fixture.call.0.take_response_event(true), CallEvent::Run);
        let is_taken_unprompted = run_concurrently(|| drop(sender), takes_run);
        let is_notified = fixture.connection.ready_count.load(SeqCst) > 0;
        assert_eq!([is_notified, takes_run()], [!is_taken_unprompted; 2]);
    });
}

#[test]
fn closed_inline_call_is_dropped_on_a_handler_thread() {
    loom::model(|| {
        let (fixture, sender) = start_inline_call();
        run_concurrently(|| drop(sender), || fixture.close());
        fixture.run_scheduled();
        assert_eq!(fixture.connection.release_count.load(SeqCst), 1);
    });
}

#[test]
fn drain_aborts_a_held_long_lived_call_whenever_its_handler_returns() {
    loom::model(|| {
        let fixture = RaceFixture::new();
        let _hold = fixture.call.postpone().unwrap();
        fixture.set_handler(Code::Ok, async {});
        let call = fixture.call.0.clone();
        run_concurrently(move || call.terminate_long_lived(), || fixture.run());
        assert!(matches!(
            fixture.call.0.take_response_event(true),
            CallEvent::Abort(AbortReason::Refuse(_))
        ));
    });
}
