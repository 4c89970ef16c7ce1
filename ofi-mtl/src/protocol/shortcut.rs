//! Shortcuts for the common cases on shared memory. Each does what the general path would have done,
//! or declines and leaves everything as it was.

use super::send::{Outgoing, SendMode, Stage};
use crate::buffer::{SHORT, Sink, Source};
use crate::engine::{Engine, Group, MessageId, RequestId, Work};
use crate::link::credit::cost;
use crate::matching::Key;
use crate::transport::shm::UNKNOWN_WRITER;
use crate::wire::record::kind;
use crate::wire::split;
use crate::{Result, Status};

/// How often a blocking receive looks at the rings before it is posted: a few microseconds.
const LOOKS: usize = 200;
/// One blocking receive in this many makes full progress, so that nothing else starves.
const DIRECT_RUN: u64 = 256;

impl Engine {
    /// `None` if the send is already complete.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn send(
        &mut self,
        group: &Group,
        to: usize,
        tag: i32,
        source: Source,
        mode: SendMode,
    ) -> Result<Option<RequestId>> {
        // For a short message the compiler leaves no call in the shortcut.
        if source.len() <= SHORT && mode != SendMode::Synchronous && self.send_now(group, to, tag, source) {
            return Ok(None);
        }
        self.send_longer(group, to, tag, source, mode)
    }

    #[inline(never)]
    fn send_longer(
        &mut self,
        group: &Group,
        to: usize,
        tag: i32,
        source: Source,
        mode: SendMode,
    ) -> Result<Option<RequestId>> {
        if mode == SendMode::Synchronous {
            if let Some(id) = self.ssend_now(group, to, tag, source) {
                return Ok(Some(id));
            }
        } else if source.len() > SHORT && self.send_now(group, to, tag, source) {
            return Ok(None);
        }
        self.send_slowly(group, to, tag, source, mode)
    }

    /// Writes a synchronous message that fits one record of a ring, and books it while it travels.
    #[inline(always)]
    fn ssend_now(&mut self, group: &Group, to: usize, tag: i32, source: Source) -> Option<RequestId> {
        let (id, key) = (self.linked_peer_in(group, to)?, group.message(tag));
        let peer = &mut self.peers[id];
        // It will be waited for, so it needs no ration to bring the program back to the timers.
        let reserve = peer.account.reserve.checked_sub(cost(source.len()))?;
        let ticket = (peer.tickets.vacant_key() as u64).to_le_bytes();
        let outlet =
            peer.outlet.as_mut().filter(|_| source.len() < peer.short_limit && peer.backlog.is_empty())?;
        if !outlet.write(key.header(kind::SYNC), &ticket, source.bytes()) {
            return None;
        }
        peer.account.reserve = reserve;
        let send =
            self.add_send(id, Outgoing { stage: Stage::AwaitingAck, ..Outgoing::new(key, source, true) });
        self.issue_ticket(id, send);
        Some(send)
    }

    /// Sends a message that fits one record of a ring, with no request.
    #[inline(always)]
    fn send_now(&mut self, group: &Group, to: usize, tag: i32, source: Source) -> bool {
        if let Some(id) = self.linked_peer_in(group, to)
            && let peer = &mut self.peers[id]
            && source.len() < peer.short_limit
            && let Some(credit) = peer.account.credit.checked_sub(cost(source.len()))
            && peer.backlog.is_empty()
            && let Some(outlet) = &mut peer.outlet
            && outlet.write(group.message(tag).header(kind::EAGER), &[], source.bytes())
        {
            peer.account.credit = credit;
            self.counters.messages_sent += 1;
            return true;
        }
        false
    }

    /// Delivers up to `most` short messages from one ring to receives that wait for them, and books
    /// them all at once. Returns how many.
    #[inline(never)]
    pub(crate) fn deliver_run(&mut self, index: usize, most: usize) -> usize {
        let ring = self.inbox.as_mut().and_then(|inbox| inbox.hot.get_mut(index));
        let Some(ring) = ring.filter(|ring| ring.writer != UNKNOWN_WRITER) else { return 0 };
        let (peer, mut count, mut bytes, mut returned_space) = (ring.writer, 0, 0, false);
        let most = most.min(self.peers[peer].account.allowance / cost(SHORT));
        while count < most
            && let Some((header, Some(body))) = ring.peek()
            && header.kind() == kind::EAGER
            && body.len() <= SHORT
            && let Some(id) = self.posted.receive_for(Key::of(header)).map(RequestId)
            && let request = &mut self.requests[id]
            && let Work::Posted(sink) = request.work
            && body.len() <= sink.len()
        {
            sink.part(0, body.len()).fill(body.bytes());
            (request.peer, request.status) = (peer, Key::of(header).status(body.len()));
            self.requests.finish(id);
            self.posted.remove(id.0);
            returned_space |= ring.advance(header);
            (count, bytes) = (count + 1, bytes + body.len());
        }
        if count > 0 {
            self.counters.messages_received += count as u64;
            self.charge_and_refund(peer, count, bytes);
        }
        if returned_space {
            self.wake(peer);
        }
        count
    }

    /// Receives a short message with no request, if one is here or comes through shared memory within
    /// a moment. `None` if nothing was done.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn recv_now(
        &mut self,
        group: &Group,
        from: Option<usize>,
        tag: Option<i32>,
        sink: Sink,
    ) -> Option<Result<Status>> {
        if from.is_some_and(|rank| rank >= group.size()) || self.refusal.is_some() {
            return None;
        }
        let key = group.pattern(from, tag);
        if !self.unexpected.queue.is_empty()
            && let Some(message) = self.unexpected.queue.message_for(key)
        {
            return self.recv_held_now(MessageId(message), sink);
        }
        if !self.posted.is_empty() || !self.busy.is_empty() || self.fabric.poll_mask == 0 {
            return None;
        }
        if self.counters.messages_received.is_multiple_of(DIRECT_RUN) {
            self.progress();
            return None;
        }
        let inbox = self.inbox.as_ref()?;
        let mut looks = if self.shares_core { 1 } else { LOOKS };
        // Starting at a different ring each time is what makes any-source receives fair.
        let mut index =
            if inbox.hot.len() > 1 { self.counters.messages_received as usize % inbox.hot.len() } else { 0 };
        let (peer, header, body) = loop {
            let ring = inbox.hot.get(index)?;
            if let Some((header, body)) = ring.peek() {
                break (ring.writer, header, body?);
            }
            looks -= 1;
            if looks == 0 || inbox.bell_rang() {
                return None;
            }
            index += 1;
            if index == inbox.hot.len() {
                index = 0;
                // Without a pause, the next look takes the line away while the writer is filling it.
                std::hint::spin_loop();
            }
        };
        let (ticket, payload) = match header.kind() {
            kind::EAGER => (None, body.bytes()),
            kind::SYNC => {
                split::<u64>(body.bytes()).map(|(ticket, payload)| (Some(ticket as u32), payload))?
            }
            _ => return None,
        };
        let message = Key::of(header);
        if !key.accepts(message) || peer == UNKNOWN_WRITER || payload.len() > sink.len() {
            return None;
        }
        if let Some(outlet) = &self.peers[peer].outlet {
            outlet.expect_reply(payload.len());
        }
        self.charge(peer, payload.len())?;
        sink.fill(payload);
        self.note_delivery(peer, ticket, payload.len());
        if self.inbox.as_mut()?.hot[index].advance(header) {
            self.wake(peer);
        }
        Some(Ok(message.status(payload.len())))
    }
}
