//! Operations in progress, and how their owners learn that they have ended.

use std::any::Any;
use std::collections::VecDeque;
use std::ops::{Index, IndexMut};

use super::{Engine, NO_PEER, PeerId};
use crate::buffer::{Growable, Sink};
use crate::matching::provider::Lodged;
use crate::protocol::rendezvous::Incoming;
use crate::protocol::send::Outgoing;
use crate::transport::rail::Registration;
use crate::wire::record::Exposure;
use crate::{Error, ErrorKind, Result, Status};

/// Dense, and reused once its outcome has been taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RequestId(pub(crate) u32);

/// A message that a matched probe took.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct MessageId(pub(crate) u32);

#[derive(Clone, Copy)]
#[repr(u8)]
pub(crate) enum Work {
    Free {
        next: u32,
    },
    Done,
    /// A receive in the host's queue.
    Posted(Sink),
    /// A receive in the provider's queue.
    Lodged(Lodged),
    Receiving(Incoming),
    Sending(Outgoing),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Observer {
    /// The owner asks.
    Owner,
    /// The owner is told, through the queue of finished requests.
    Queue,
    Nobody,
}

/// What few requests need.
#[derive(Default)]
pub(crate) struct Extra {
    /// Owns the buffer of a request that its owner left.
    pub(crate) keep: Option<Box<dyn Any + Send>>,
    pub(crate) room: Option<Box<dyn Growable>>,
    /// By rail: a send's registrations, and a receive's keys to them.
    pub(crate) registrations: Vec<Registration>,
    pub(crate) keys: Box<[Exposure]>,
}

pub(crate) struct Request {
    pub(crate) work: Work,
    /// The other end, once it is known.
    pub(crate) peer: PeerId,
    observer: Observer,
    pub(crate) status: Status,
    /// Set ahead of the end while a transport still holds the buffer.
    pub(crate) error: Option<Error>,
    pub(crate) extra: Option<Box<Extra>>,
    cookie: u64,
}

impl Request {
    pub(crate) fn extra(&mut self) -> &mut Extra {
        self.extra.get_or_insert_default()
    }
}

const KEPT_SLOTS: usize = 1 << 14;

/// Providers never point in here, so the table may move as it grows.
pub(crate) struct Requests {
    slots: Vec<Request>,
    free: u32,
    finished: VecDeque<RequestId>,
}

impl Default for Requests {
    fn default() -> Self {
        Self { slots: Vec::new(), free: u32::MAX, finished: VecDeque::new() }
    }
}

impl Requests {
    #[inline(always)]
    pub(crate) fn add(&mut self, peer: PeerId, work: Work) -> RequestId {
        if self.free as usize >= self.slots.len() {
            self.grow();
        }
        let id = self.free;
        let slot = &mut self.slots[id as usize];
        let Work::Free { next } = slot.work else { unreachable!("only free slots are listed") };
        (slot.work, slot.peer, self.free) = (work, peer, next);
        RequestId(id)
    }

    #[cold]
    fn grow(&mut self) {
        let (work, status) = (Work::Free { next: u32::MAX }, Status::default());
        self.free = self.slots.len() as u32;
        self.slots.push(Request {
            work,
            peer: NO_PEER,
            observer: Observer::Owner,
            status,
            error: None,
            extra: None,
            cookie: 0,
        });
    }

    #[inline(always)]
    fn remove(&mut self, id: RequestId) -> Result<Status> {
        let slot = &mut self.slots[id.0 as usize];
        slot.work = Work::Free { next: std::mem::replace(&mut self.free, id.0) };
        slot.observer = Observer::Owner;
        if slot.extra.is_some() {
            drop_extra(slot);
        }
        if slot.error.is_some() { slot.error.take().map_or(Ok(slot.status), Err) } else { Ok(slot.status) }
    }

    /// Ends a request whose buffer no transport holds.
    #[inline(always)]
    pub(crate) fn finish(&mut self, id: RequestId) {
        let request = &mut self[id];
        request.work = Work::Done;
        if request.observer != Observer::Owner {
            self.tell_observer(id);
        }
    }

    #[inline(never)]
    fn tell_observer(&mut self, id: RequestId) {
        if self[id].observer == Observer::Queue { self.finished.push_back(id) } else { drop(self.remove(id)) }
    }

    /// Drops the free slots that a burst left at the end, since timers look at every slot.
    pub(crate) fn shrink(&mut self) {
        let is_free = |slot: &Request| matches!(slot.work, Work::Free { .. });
        let used = self.slots.iter().rposition(|slot| !is_free(slot)).map_or(0, |last| last + 1);
        if self.slots.len() > KEPT_SLOTS.max(2 * used) {
            self.slots.truncate(used);
            self.finished.retain(|id| (id.0 as usize) < used);
            self.free = u32::MAX;
            for (id, slot) in self.slots.iter_mut().enumerate().rev().filter(|(_, slot)| is_free(slot)) {
                slot.work = Work::Free { next: std::mem::replace(&mut self.free, id as u32) };
            }
        }
    }

    pub(crate) fn ids(&self) -> impl Iterator<Item = RequestId> + use<> {
        (0..self.slots.len() as u32).map(RequestId)
    }

    pub(crate) fn get(&self, id: RequestId) -> Option<&Request> {
        self.slots.get(id.0 as usize)
    }
}

#[cold]
fn drop_extra(request: &mut Request) {
    request.extra = None;
}

impl Index<RequestId> for Requests {
    type Output = Request;
    #[inline(always)]
    fn index(&self, id: RequestId) -> &Request {
        &self.slots[id.0 as usize]
    }
}

impl IndexMut<RequestId> for Requests {
    #[inline(always)]
    fn index_mut(&mut self, id: RequestId) -> &mut Request {
        &mut self.slots[id.0 as usize]
    }
}

impl Engine {
    #[cold]
    pub(crate) fn finish_with(&mut self, id: RequestId, error: Error) {
        self.requests[id].error = Some(error);
        self.requests.finish(id);
    }

    pub(crate) fn is_detached(&self, id: RequestId) -> bool {
        self.requests[id].observer == Observer::Nobody
    }

    #[inline(always)]
    pub(crate) fn is_done(&self, id: RequestId) -> bool {
        matches!(self.requests[id].work, Work::Done)
    }

    /// The outcome, once the transport has let go of the buffer. That frees the id.
    #[inline(always)]
    pub(crate) fn take(&mut self, id: RequestId) -> Option<Result<Status>> {
        self.is_done(id).then(|| self.requests.remove(id))
    }

    /// The buffer of a finished `recv_growing`, ahead of `take`.
    pub(crate) fn take_room(&mut self, done: RequestId) -> Option<Box<dyn Growable>> {
        if self.is_done(done) { self.requests[done].extra.as_mut()?.room.take() } else { None }
    }

    /// The owner leaves: a send is still delivered, and a receive is cancelled or discarded.
    pub(crate) fn detach(&mut self, id: RequestId, keep: Option<Box<dyn Any + Send>>) {
        if self.take(id).is_none() {
            self.requests[id].observer = Observer::Nobody;
            if keep.is_some() {
                self.requests[id].extra().keep = keep;
            }
            self.cancel(id);
        }
    }

    /// Has `next_finished` yield the request once it is done, unless it is taken before.
    #[inline]
    pub(crate) fn notify(&mut self, id: RequestId, cookie: u64) {
        let request = &mut self.requests[id];
        request.cookie = cookie;
        if std::mem::replace(&mut request.observer, Observer::Queue) != Observer::Queue && self.is_done(id) {
            self.requests.finished.push_back(id);
        }
    }

    #[inline]
    pub(crate) fn next_finished(&mut self) -> Option<(RequestId, u64)> {
        loop {
            let id = self.requests.finished.pop_front()?;
            let request = &mut self.requests[id];
            if request.observer == Observer::Queue && matches!(request.work, Work::Done) {
                request.observer = Observer::Owner;
                return Some((id, request.cookie));
            }
        }
    }

    /// Withdraws a receive that has not matched. Only its outcome tells whether that worked.
    pub(crate) fn cancel(&mut self, id: RequestId) {
        if matches!(self.requests[id].work, Work::Posted(_) | Work::Lodged(_)) {
            let text = "the receive was cancelled before it matched; post another to get the message";
            self.withdraw(id, Error::new(ErrorKind::Cancelled, text));
        }
    }

    /// Ends a receive with `reason`, unless it has matched.
    pub(crate) fn withdraw(&mut self, id: RequestId, reason: Error) {
        match self.requests[id].work {
            Work::Posted(_) => {
                self.posted.remove(id.0);
                self.finish_with(id, reason);
            }
            Work::Lodged(_) => self.withdraw_from_provider(id, reason),
            _ => {}
        }
    }
}
