//! Tells tasks, threads and collections that their requests have finished.

use std::collections::VecDeque;
use std::task::Waker;
use std::time::{Duration, Instant};

use super::hub::{State, Visit};
use super::watcher::{Seat, Wakers, Watcher};
use crate::engine::RequestId;

/// Who hears of a request's end. It travels in the engine's cookie, so it needs no table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Listener {
    Sleeper(Seat),
    Queue(QueueId, u32),
    Raw,
    /// The request has no buffer, and its outcome is thrown away.
    Nobody,
}

impl Listener {
    #[inline]
    pub(super) fn to_cookie(self) -> u64 {
        match self {
            Self::Sleeper(Seat(seat)) => seat << 2,
            Self::Queue(QueueId(queue), key) => u64::from(key) << 32 | u64::from(queue) << 2 | 1,
            Self::Raw => 2,
            Self::Nobody => 3,
        }
    }

    #[inline]
    pub(super) fn from_cookie(cookie: u64) -> Self {
        match cookie & 3 {
            0 => Self::Sleeper(Seat(cookie >> 2)),
            1 => Self::Queue(QueueId(cookie as u32 >> 2), (cookie >> 32) as u32),
            2 => Self::Raw,
            _ => Self::Nobody,
        }
    }
}

/// What should end a sleep.
#[derive(Clone, Copy)]
pub(crate) enum Interest {
    Request(RequestId),
    Queue(QueueId),
    /// Whatever another thread does or finds on this endpoint.
    Anything,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct QueueId(u32);

/// The keys of a collection's finished requests, oldest first.
#[derive(Default)]
struct Queue {
    keys: VecDeque<u32>,
    sleeper: Option<Seat>,
}

#[derive(Default)]
pub(super) struct Listeners {
    /// False only if the watcher and `due` hold no waker. The hot path reads nothing else here.
    has_wakers: bool,
    watcher: Watcher,
    due: Wakers,
    /// Those with an interest in anything.
    curious: Vec<Seat>,
    queues: Vec<Queue>,
    free_queues: Vec<QueueId>,
    /// Since when no future has finished, and whether that has been reported.
    stalled: Option<(Instant, bool)>,
}

impl Listeners {
    #[inline]
    pub(super) fn has_wakers(&self) -> bool {
        self.has_wakers
    }

    pub(super) fn recycle(&mut self, emptied: Wakers) {
        if self.due.is_empty() {
            self.due = emptied;
        }
    }

    /// Takes a sleeper's waker back without calling it.
    #[inline]
    pub(super) fn vacate(&mut self, seat: &mut Option<Seat>) {
        if let Some(seat) = seat.take() {
            self.curious.retain(|&other| other != seat);
            self.due.discard(self.watcher.remove(seat));
        }
    }

    #[inline]
    pub(super) fn note_progress(&mut self, happened: bool) {
        if happened && !self.curious.is_empty() {
            self.wake_curious();
        }
    }

    #[cold]
    fn wake_curious(&mut self) {
        for seat in self.curious.drain(..) {
            self.due.wake(self.watcher.remove(seat));
        }
    }

    pub(super) fn note_future_finished(&mut self) {
        self.stalled = None;
    }

    pub(super) fn open_queue(&mut self) -> QueueId {
        self.free_queues.pop().unwrap_or_else(|| {
            self.queues.push(Queue::default());
            QueueId(self.queues.len() as u32 - 1)
        })
    }

    /// Every request of the queue must have been taken or detached.
    pub(super) fn close_queue(&mut self, queue: QueueId) {
        self.queues[queue.0 as usize].keys.clear();
        self.free_queues.push(queue);
    }

    pub(super) fn push(&mut self, queue: QueueId, key: u32) {
        let queue = &mut self.queues[queue.0 as usize];
        queue.keys.push_back(key);
        if let Some(seat) = queue.sleeper.take() {
            self.due.wake(self.watcher.remove(seat));
        }
    }

    /// The caller stops the watcher, once it has unlocked the state.
    pub(super) fn take_watcher(&mut self) -> Watcher {
        std::mem::take(&mut self.watcher)
    }
}

impl State {
    pub(super) fn listen(&mut self, id: RequestId, listener: Listener) {
        self.engine.notify(id, listener.to_cookie());
    }

    /// Hands each finished request to its listener.
    pub(super) fn route_finished(&mut self) {
        while let Some((id, cookie)) = self.engine.next_finished() {
            self.route(id, Listener::from_cookie(cookie));
        }
    }

    pub(super) fn route(&mut self, id: RequestId, listener: Listener) {
        match listener {
            Listener::Sleeper(seat) => self.listeners.due.wake(self.listeners.watcher.remove(seat)),
            Listener::Queue(queue, key) => self.listeners.push(queue, key),
            Listener::Raw => self.handles.hold_finished(id),
            Listener::Nobody => drop(self.engine.take(id)),
        }
    }

    pub(super) fn pop_finished(&mut self, queue: QueueId) -> Option<u32> {
        self.route_finished();
        self.listeners.queues[queue.0 as usize].keys.pop_front()
    }

    /// Arranges for `waker` to be called. Follows a `progress`, in the same visit.
    pub(super) fn seat(&mut self, interest: Interest, waker: Waker) -> Option<Seat> {
        let listeners = &mut self.listeners;
        listeners.has_wakers = true;
        let Some(longest) = self.engine.prepare_sleep(&mut self.fds) else {
            listeners.due.wake(Some(waker));
            listeners.watcher.hand_over(None);
            return None;
        };
        // With no thread to be had, the sleeper polls instead.
        let seat = listeners.watcher.add(waker, &self.fds, longest);
        let seat = seat.map_err(|waker| listeners.due.wake(Some(waker))).ok()?;
        match interest {
            Interest::Request(id) => self.listen(id, Listener::Sleeper(seat)),
            Interest::Queue(queue) => listeners.queues[queue.0 as usize].sleeper = Some(seat),
            Interest::Anything => listeners.curious.push(seat),
        }
        Some(seat)
    }

    pub(super) fn due_wakers(&mut self, visit: Visit) -> Option<Wakers> {
        self.route_finished();
        let listeners = &mut self.listeners;
        if visit == Visit::Passing {
            listeners.wake_curious();
            // The visit may have undone `prepare_sleep`, so someone must come and repeat it.
            let needs_driver = !listeners.due.wakes_anyone();
            listeners.watcher.hand_over(needs_driver.then_some(&mut listeners.due));
        }
        listeners.has_wakers = !listeners.watcher.is_empty();
        (!listeners.due.is_empty()).then(|| std::mem::take(&mut listeners.due))
    }

    /// `Config::report_after` for futures, which together count as one wait.
    pub(super) fn report_if_futures_stall(&mut self) {
        let Some(limit) = self.report_after else { return };
        let (since, reported) = self.listeners.stalled.get_or_insert_with(|| (Instant::now(), false));
        let waited = since.elapsed();
        if waited >= limit && !std::mem::replace(reported, true) {
            self.report(waited);
        }
    }

    #[cold]
    pub(super) fn report(&self, waited: Duration) {
        let snapshot = self.engine.snapshot();
        self.engine.log().write_always(format_args!("still waiting after {waited:.1?}\n{snapshot}"));
    }
}
