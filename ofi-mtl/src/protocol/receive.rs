//! Posting receives, and what happens when a message meets one, under host matching.

use super::rendezvous::Incoming;
use crate::buffer::{Growable, Sink};
use crate::engine::{Engine, Group, MessageId, NO_PEER, PeerId, RequestId, Work};
use crate::matching::Key;
use crate::matching::unexpected::{Body, Message};
use crate::wire::record::{Header, kind};
use crate::{Error, ErrorKind, Result, Status};

/// Where the rest of a long eager message goes.
#[derive(Clone, Copy)]
pub(crate) enum Assembly {
    Receive(RequestId),
    Held(MessageId),
}

#[cold]
pub(crate) fn truncated(status: Status, room: usize) -> Error {
    let Status { source, tag, bytes } = status;
    let text = format!(
        "a message of {bytes} bytes from rank {source} with tag {tag} did not fit in {room}; use a larger buffer, or probe for its length"
    );
    Error::new(ErrorKind::Truncated, text).with_status(status)
}

impl Engine {
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn recv(
        &mut self,
        group: &Group,
        from: Option<usize>,
        tag: Option<i32>,
        sink: Sink,
    ) -> Result<RequestId> {
        let peer = from.map_or(Some(NO_PEER), |rank| self.linked_peer_in(group, rank));
        match peer {
            Some(peer)
                if self.unexpected.queue.is_empty() && self.provider.is_none() && self.refusal.is_none() =>
            {
                let id = self.requests.add(peer, Work::Posted(sink));
                self.posted.push(id.0, group.pattern(from, tag));
                Ok(id)
            }
            _ => self.recv_slowly(group, from, tag, sink, None),
        }
    }

    /// A receive whose buffer is made when it matches.
    pub(crate) fn recv_growing(
        &mut self,
        group: &Group,
        from: Option<usize>,
        tag: Option<i32>,
        room: Box<dyn Growable>,
    ) -> Result<RequestId> {
        self.recv_slowly(group, from, tag, Sink::EMPTY, Some(room))
    }

    pub(crate) fn sender_in(&mut self, group: &Group, from: Option<usize>) -> Result<PeerId> {
        self.check_open()?;
        from.map_or(Ok(NO_PEER), |rank| self.peer_in(group, rank))
    }

    #[inline(never)]
    fn recv_slowly(
        &mut self,
        group: &Group,
        from: Option<usize>,
        tag: Option<i32>,
        sink: Sink,
        room: Option<Box<dyn Growable>>,
    ) -> Result<RequestId> {
        let (peer, key) = (self.sender_in(group, from)?, group.pattern(from, tag));
        if self.provider_matches(key.context) {
            return self.recv_on_provider(peer, key, sink, room);
        }
        let id = self.requests.add(peer, Work::Posted(sink));
        if room.is_some() {
            self.requests[id].extra().room = room;
        }
        match self.unexpected.claim(key) {
            Some(message) => self.receive_held(id, message, sink),
            None => self.posted.push(id.0, key),
        }
        Ok(id)
    }

    /// Receives the oldest message that `key` accepts, with no request. The inner `None` is for a
    /// message that is not all here, or does not fit.
    #[inline(never)]
    pub(super) fn recv_held_now(&mut self, key: Key, sink: Sink) -> Option<Option<Status>> {
        let id = MessageId(self.unexpected.queue.message_for(key)?);
        let Message { peer, ticket, len, ref body } = self.unexpected.messages[id.0 as usize];
        let Some(payload) = whole(body, len).filter(|_| len <= sink.len()) else { return Some(None) };
        sink.fill(payload);
        let status = self.unexpected.queue.key(id.0).status(len);
        self.unexpected.queue.remove(id.0);
        self.release_held(id);
        self.note_delivery(peer, ticket, len);
        self.after_user_match(peer);
        Some(Some(status))
    }

    /// Books an eager message's match, and tells a synchronous sender.
    #[inline(always)]
    pub(super) fn note_delivery(&mut self, peer: PeerId, ticket: Option<u32>, len: usize) {
        self.counters.messages_received += 1;
        self.refund(len);
        if let Some(ticket) = ticket {
            self.acknowledge(peer, ticket);
        }
    }

    #[inline(never)]
    pub(crate) fn acknowledge(&mut self, peer: PeerId, ticket: u32) {
        self.send_control(peer, Header::new(kind::SYNC_ACK, [ticket, 0, 0]), &[]);
    }

    #[inline(always)]
    fn after_user_match(&mut self, peer: PeerId) {
        if self.has_starved_peers() {
            self.feed_starved();
        }
        self.pump_if_listed(peer);
    }

    #[inline]
    fn release_held(&mut self, id: MessageId) {
        if let Body::Stored(buffer) = self.unexpected.messages.remove(id.0 as usize).body {
            self.unexpected.recycle(buffer);
        }
    }

    /// Records a match in the request, and returns where the message goes.
    #[inline(always)]
    pub(crate) fn bind(&mut self, id: RequestId, peer: PeerId, status: Status, sink: Sink) -> Sink {
        let request = &mut self.requests[id];
        (request.peer, request.status) = (peer, status);
        if status.bytes <= sink.len() { sink } else { self.bind_long(id, sink) }
    }

    #[cold]
    fn bind_long(&mut self, id: RequestId, sink: Sink) -> Sink {
        let request = &mut self.requests[id];
        let room = request.extra.as_mut().and_then(|extra| extra.room.as_mut());
        let sink = room.map_or(sink, |room| room.make_room(request.status.bytes));
        if request.status.bytes > sink.len() {
            request.error = Some(truncated(request.status, sink.len()));
        }
        sink
    }

    /// Takes the oldest receive that accepts this message out of matching, and binds it.
    #[inline(always)]
    pub(super) fn match_posted(&mut self, peer: PeerId, key: Key, len: usize) -> Option<(RequestId, Sink)> {
        let id = RequestId(self.posted.receive_for(key)?);
        self.posted.remove(id.0);
        let Work::Posted(sink) = self.requests[id].work else {
            unreachable!("only posted receives are queued")
        };
        Some((id, self.bind(id, peer, key.status(len), sink)))
    }

    #[inline(always)]
    pub(super) fn on_eager(
        &mut self,
        peer: PeerId,
        key: Key,
        ticket: Option<u32>,
        payload: &[u8],
    ) -> Option<()> {
        self.charge(peer, payload.len())?;
        match self.match_posted(peer, key, payload.len()) {
            Some((id, sink)) => {
                sink.fill(payload);
                self.note_delivery(peer, ticket, payload.len());
                self.requests.finish(id);
            }
            None => _ = self.hold_eager(peer, key, ticket, payload, payload.len()),
        }
        Some(())
    }

    #[inline(never)]
    fn hold_eager(
        &mut self,
        peer: PeerId,
        key: Key,
        ticket: Option<u32>,
        start: &[u8],
        len: usize,
    ) -> MessageId {
        let body = self.unexpected.store(start, len);
        self.hold(key, Message { peer, ticket, len, body })
    }

    #[inline(always)]
    pub(super) fn hold(&mut self, key: Key, message: Message) -> MessageId {
        self.counters.unexpected_messages += 1;
        self.unexpected.push(key, message)
    }

    pub(super) fn on_long(&mut self, peer: PeerId, key: Key, len: u64, start: &[u8]) -> Option<()> {
        let len = u32::try_from(len)
            .ok()
            .filter(|&len| len as usize > start.len() && self.peers[peer].assembly.is_none())?
            as usize;
        self.charge(peer, len)?;
        self.peers[peer].assembly = Some(match self.match_posted(peer, key, len) {
            Some((id, sink)) => self.begin_assembly(id, sink, start, len),
            None => Assembly::Held(self.hold_eager(peer, key, None, start, len)),
        });
        Some(())
    }

    fn begin_assembly(&mut self, id: RequestId, sink: Sink, start: &[u8], len: usize) -> Assembly {
        sink.fill(start);
        self.note_delivery(NO_PEER, None, len);
        self.requests[id].work =
            Work::Receiving(Incoming { moved: start.len(), ..Incoming::new(sink, len, None) });
        Assembly::Receive(id)
    }

    pub(super) fn on_more(&mut self, peer: PeerId, bytes: &[u8]) -> Option<()> {
        let complete = match self.peers[peer].assembly? {
            Assembly::Receive(id) => self.append(id, bytes)?,
            Assembly::Held(id) => {
                let Message { len, body: Body::Stored(buffer), .. } =
                    &mut self.unexpected.messages[id.0 as usize]
                else {
                    return None;
                };
                (buffer.len() + bytes.len() <= *len).then(|| buffer.extend_from_slice(bytes))?;
                buffer.len() == *len
            }
        };
        if complete {
            self.peers[peer].assembly = None;
        }
        Some(())
    }

    /// Receives a message that a matched probe took.
    pub(crate) fn recv_claimed(&mut self, message: MessageId, sink: Sink) -> RequestId {
        let id = self.requests.add(NO_PEER, Work::Posted(sink));
        match self.check_open() {
            Ok(()) => self.receive_held(id, message, sink),
            Err(error) => self.finish_with(id, error),
        }
        id
    }

    /// `message` is out of the queue, and `id` is in none.
    pub(crate) fn receive_held(&mut self, id: RequestId, message: MessageId, sink: Sink) {
        let (key, status) = (self.unexpected.queue.key(message.0), self.unexpected.status(message));
        let Message { peer, ticket, len, body } = self.unexpected.messages.remove(message.0 as usize);
        if let Body::Claimed(claim) = body {
            return self.recv_claimed_on_provider(id, key, claim, sink);
        }
        let sink = self.bind(id, peer, status, sink);
        if let Some(payload) = whole(&body, len) {
            sink.fill(payload);
            self.note_delivery(peer, ticket, len);
            self.requests.finish(id);
        } else if let Body::Stored(start) = &body {
            self.peers[peer].assembly = Some(self.begin_assembly(id, sink, start, len));
            self.fail_if_severed(id);
        }
        match body {
            Body::Offered(keys) => self.begin_pull(id, sink, ticket.unwrap_or_default(), keys),
            Body::Stored(buffer) => self.unexpected.recycle(buffer),
            _ => {}
        }
        self.after_user_match(peer);
    }
}

/// A held message's bytes, if all are here.
#[inline(always)]
fn whole(body: &Body, len: usize) -> Option<&[u8]> {
    match body {
        Body::Inline(bytes) => bytes.get(..len),
        Body::Stored(buffer) => buffer.get(..len),
        _ => None,
    }
}
