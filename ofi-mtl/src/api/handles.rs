//! The numbers that name the operations of [`raw`](super::raw), and are safe to use when stale.

use std::collections::VecDeque;
use std::num::NonZeroU64;

use super::hub::State;
use super::listeners::Listener;
use crate::engine::RequestId;
use crate::{Error, ErrorKind, Result, Status};

/// Names a non-blocking operation on one endpoint. A stale handle names nothing, until its slot
/// has been reused 2³¹ times.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Handle(NonZeroU64);

impl Handle {
    /// The handle as a number, which is never 0.
    #[inline]
    pub fn to_bits(self) -> u64 {
        self.0.get()
    }

    /// The inverse of [`to_bits`](Self::to_bits). Any number is safe, and 0 gives a stale handle.
    #[inline]
    pub fn from_bits(bits: u64) -> Self {
        Self(NonZeroU64::new(bits).unwrap_or(NonZeroU64::MAX))
    }

    #[inline]
    fn new(id: RequestId, generation: u32) -> Self {
        Self::from_bits(u64::from(generation) << 32 | u64::from(id.0))
    }
}

#[derive(Clone, Copy, Default)]
struct Slot {
    /// Odd while a handle names the request.
    generation: u32,
    cookie: u64,
}

/// Which of the engine's requests have handles, indexed by their ids.
#[derive(Default)]
pub(super) struct Handles {
    slots: Vec<Slot>,
    /// Those that the engine reported while someone else was listening.
    finished: VecDeque<Handle>,
}

impl Handles {
    #[inline]
    pub(super) fn find(&self, handle: Handle) -> Option<RequestId> {
        let (index, generation) = (handle.to_bits() as u32, (handle.to_bits() >> 32) as u32);
        let is_live = generation % 2 == 1 && self.slots.get(index as usize)?.generation == generation;
        is_live.then_some(RequestId(index))
    }

    #[inline]
    pub(super) fn of(&self, id: RequestId) -> Handle {
        Handle::new(id, self.slots[id.0 as usize].generation)
    }

    /// Gives the cookie.
    #[inline]
    pub(super) fn retire(&mut self, id: RequestId) -> u64 {
        let slot = &mut self.slots[id.0 as usize];
        slot.generation = slot.generation.wrapping_add(1);
        slot.cookie
    }

    pub(super) fn hold_finished(&mut self, id: RequestId) {
        self.drop_stale();
        self.finished.push_back(self.of(id));
    }

    pub(super) fn has_finished(&mut self) -> bool {
        self.drop_stale();
        !self.finished.is_empty()
    }

    fn drop_stale(&mut self) {
        while self.finished.front().is_some_and(|&handle| self.find(handle).is_none()) {
            self.finished.pop_front();
        }
    }
}

impl State {
    #[inline]
    pub(super) fn issue_handle(&mut self, id: RequestId, cookie: Option<u64>) -> Handle {
        let (slots, index) = (&mut self.handles.slots, id.0 as usize);
        if index >= slots.len() {
            slots.resize(index + 1, Slot::default());
        }
        let generation = slots[index].generation | 1;
        slots[index] = Slot { generation, cookie: cookie.unwrap_or(0) };
        if cookie.is_some() {
            self.listen(id, Listener::Raw);
        }
        Handle::new(id, generation)
    }

    #[inline]
    pub(super) fn take_by_handle(&mut self, handle: Handle) -> Option<Result<Status>> {
        let Some(id) = self.handles.find(handle) else { return Some(Err(stale())) };
        let result = self.engine.take(id)?;
        self.handles.retire(id);
        // Reports that nobody drains would otherwise pile up in the engine.
        self.route_finished();
        Some(result)
    }

    #[inline(always)]
    pub(super) fn next_with_cookie(&mut self) -> Option<RequestId> {
        loop {
            while let Some(handle) = self.handles.finished.pop_front() {
                if let Some(id) = self.handles.find(handle) {
                    return Some(id);
                }
            }
            let (id, cookie) = self.engine.next_finished()?;
            match Listener::from_cookie(cookie) {
                Listener::Raw => return Some(id),
                other => self.route(id, other),
            }
        }
    }
}

#[cold]
fn stale() -> Error {
    Error::new(
        ErrorKind::InvalidArgument,
        "this handle names no pending operation; its end is reported only once",
    )
}
