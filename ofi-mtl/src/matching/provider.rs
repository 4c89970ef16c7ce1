//! Provider matching: each send is a tagged message, and each receive is posted with its ignore mask.
//!
//! A ticket rides in the CQ data of a synchronous send and of an RTS. An RTS has no payload, since the
//! buffer that it matches may be of any size; its length comes through the link.

use std::collections::{HashMap, VecDeque};

use tag_layout::{Decoded, Envelope, Family, Layout, Pattern, SendKind};

use super::Key;
use super::unexpected::{Body, Message};
use crate::buffer::{Growable, Sink, Source};
use crate::engine::{Engine, MessageId, NO_PEER, PeerId, RequestId, Token, Work};
use crate::link::rails::failure;
use crate::protocol::receive::truncated;
use crate::protocol::rendezvous::{Incoming, Terms};
use crate::protocol::send::{Outgoing, Stage, millis};
use crate::transport::rail::{Filter, Label, Operation, Outcome, Refusal, Tagged};
use crate::wire::record::{Header, kind};
use crate::{Error, ErrorKind, Result, Status};

/// How many milliseconds a provider gets to end an operation with a peer that is gone.
const PATIENCE: u32 = 300;
const PEEK_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(10);

/// A receive that the provider has, or is about to be given.
#[derive(Clone, Copy)]
pub(crate) struct Lodged {
    pub(crate) key: Key,
    pub(crate) sink: Sink,
    /// The message that a matched probe set aside for it.
    claim: Option<Operation>,
    operation: Option<Operation>,
    /// The attention at which it was withdrawn.
    withdrawn: Option<u32>,
}

enum Meeting {
    Offer(Terms),
    /// The RTS has matched this receive ahead of its offer.
    Receive(RequestId),
}

pub(crate) struct ProviderMatcher {
    /// How many users' receives may be pending.
    pub(crate) room: usize,
    lodged: usize,
    /// The low bits of the CQ data that hold the source, if the match bits do not.
    source_bits: u32,
    max_ticket: u64,
    /// Receives that the provider refused for now. No later one may pass them.
    deferred: VecDeque<RequestId>,
    meetings: HashMap<(PeerId, u32), Meeting>,
    peeks: u32,
    peeked: Option<Outcome>,
}

/// A message as its match bits and CQ data describe it.
struct Arrival {
    kind: SendKind,
    key: Key,
    ticket: u32,
    len: usize,
}

impl ProviderMatcher {
    pub(crate) fn new(room: usize, cq_data_bits: u32, source_bits: u32) -> Self {
        let max_ticket = (1 << (cq_data_bits - source_bits).min(32)) - 1;
        Self {
            room,
            lodged: 0,
            source_bits,
            max_ticket,
            deferred: VecDeque::new(),
            meetings: HashMap::new(),
            peeks: 0,
            peeked: None,
        }
    }

    pub(crate) fn names_senders_by_address(&self) -> bool {
        self.source_bits > 0
    }

    pub(crate) fn forget_requests(&mut self) {
        self.deferred.clear();
        self.meetings.clear();
    }

    pub(crate) fn max_ranks(&self, layout: Layout) -> usize {
        if self.source_bits > 0 { 1 << self.source_bits } else { layout.max_source() as usize + 1 }
    }
}

fn out_of_range(error: tag_layout::Error) -> Error {
    Error::new(
        ErrorKind::InvalidArgument,
        format!("{error}; stay within the endpoint's limits, or use OFI_MTL_MATCHING=host"),
    )
}

impl Engine {
    fn matcher(&mut self) -> &mut ProviderMatcher {
        self.provider.as_mut().expect("only reached under provider matching")
    }

    /// The source as far as the match bits hold it.
    fn source_in_bits(&self, key: Key) -> Option<u32> {
        key.source().filter(|_| self.layout.family() == Family::SourceInTag)
    }

    pub(crate) fn pattern_for(&self, key: Key) -> Result<Pattern> {
        self.layout.receive(key.context, self.source_in_bits(key), key.tag()).map_err(out_of_range)
    }

    fn filter_for(&mut self, peer: PeerId, key: Key) -> Result<Filter> {
        let Pattern { bits, ignore } = self.pattern_for(key)?;
        let directed = peer != NO_PEER && self.layout.family() == Family::SourceInData;
        Ok(Filter { from: if directed { self.route(peer, 0) } else { None }, bits, ignore })
    }

    fn arrival(&mut self, tagged: Tagged) -> Option<Arrival> {
        let Ok(Decoded::User(kind, Envelope { context, mut source, tag })) = self.layout.decode(tagged.bits)
        else {
            return None;
        };
        let ProviderMatcher { source_bits, max_ticket, .. } = *self.matcher();
        if source_bits > 0 {
            source = (tagged.data & ((1 << source_bits) - 1)) as u32;
        }
        let (key, ticket) =
            (Key::new(context, Some(source), Some(tag)), (tagged.data >> source_bits & max_ticket) as u32);
        Some(Arrival { kind, key, ticket, len: tagged.len })
    }

    fn sender_of(&mut self, key: Key) -> Result<PeerId> {
        let name = self.group_on(key.context).and_then(|group| group.name_of(key.source()? as usize));
        let name = name.ok_or_else(stray)?;
        self.peers.linked(name).map_or_else(|| self.connect_to(name), Ok)
    }

    pub(crate) fn start_on_provider(&mut self, peer: PeerId, id: RequestId) -> bool {
        let Outgoing { key, mut source, synchronous, ticket, .. } = *self.outgoing(id);
        let ProviderMatcher { source_bits, max_ticket, .. } = *self.matcher();
        let (kind, stage) = match () {
            _ if source.len() > self.policy.eager_limit => (SendKind::Rts, Stage::Offered),
            _ if synchronous => (SendKind::Sync, Stage::AwaitingAck),
            _ => (SendKind::Plain, Stage::Ended),
        };
        if kind != SendKind::Plain && ticket.is_none() {
            if self.peers[peer].tickets.vacant_key() as u64 > max_ticket {
                return false;
            }
            if kind == SendKind::Sync {
                self.issue_ticket(peer, id);
            } else if !self.write_offer(peer, id, Header::new(kind::OFFER, [0; 3])) {
                return false;
            }
        }
        if kind == SendKind::Rts {
            source = Source::EMPTY;
        }
        let (ticket, status) = (self.outgoing(id).ticket.map(u64::from), key.status(0));
        let data = if source_bits == 0 {
            ticket
        } else {
            Some(ticket.unwrap_or(0) << source_bits | u64::from(status.source))
        };
        let envelope =
            Envelope { context: key.context, source: self.source_in_bits(key).unwrap_or(0), tag: status.tag };
        let (Some(to), Ok(bits)) = (self.route(peer, 0), self.layout.send(kind, envelope)) else {
            return false;
        };
        let (label, rail) = (Label { to, bits, data }, &mut self.fabric.rails[0]);
        let answer = if source.len() <= rail.limits.inject_size {
            rail.port.inject(label, source.bytes()).map(|()| None)
        } else {
            rail.port.send(label, source, Token::Send(id).pack()).map(Some)
        };
        let Some(operation) = self.accepted(peer, 0, answer) else { return false };
        self.peers[peer].health.exchanged = true;
        let outgoing = self.outgoing(id);
        (outgoing.operation, outgoing.stage) = (operation, stage);
        if stage == Stage::Ended {
            self.end_send(id);
        }
        true
    }

    pub(crate) fn provider_send_ended(&mut self, id: RequestId, outcome: Outcome) {
        let (peer, outgoing) = (self.requests[id].peer, self.outgoing(id));
        outgoing.operation = None;
        let ended = outgoing.stage == Stage::Ended;
        match (failure(outcome), self.peers[peer].health.refuses_sends.clone()) {
            (Some(_), Some(verdict)) => self.requests[id].error = Some(verdict),
            (Some(error), None) => {
                // The send ends with the verdict on its peer.
                self.outgoing(id).stage = Stage::Serving;
                return self.path_failed(peer, 0, error, true);
            }
            (None, _) => {}
        }
        if ended {
            self.end_send(id);
        }
    }

    pub(crate) fn recv_on_provider(
        &mut self,
        peer: PeerId,
        key: Key,
        mut sink: Sink,
        mut room: Option<Box<dyn Growable>>,
    ) -> Result<RequestId> {
        self.pattern_for(key)?;
        let ProviderMatcher { lodged, room: limit, .. } = *self.matcher();
        if lodged >= limit {
            let text = format!(
                "the provider holds at most {limit} pending receives; complete some first, or use OFI_MTL_MATCHING=host"
            );
            return Err(Error::new(ErrorKind::Limit, text));
        }
        if let Some(room) = &mut room {
            sink = room.make_room(self.policy.eager_limit);
        }
        let id = self.requests.add(peer, Work::Done);
        if room.is_some() {
            self.requests[id].extra().room = room;
        }
        self.lodge(id, Lodged { key, sink, claim: None, operation: None, withdrawn: None });
        Ok(id)
    }

    pub(crate) fn recv_claimed_on_provider(&mut self, id: RequestId, key: Key, claim: Operation, sink: Sink) {
        self.requests[id].peer = self.sender_of(key).unwrap_or(NO_PEER);
        self.lodge(id, Lodged { key, sink, claim: Some(claim), operation: None, withdrawn: None });
    }

    fn lodge(&mut self, id: RequestId, lodged: Lodged) {
        self.requests[id].work = Work::Lodged(lodged);
        self.matcher().lodged += 1;
        self.matcher().deferred.push_back(id);
        self.fabric.poll_mask = 0;
        self.lodge_deferred();
    }

    pub(crate) fn lodge_deferred(&mut self) -> bool {
        let mut moved = false;
        while let Some(&id) = self.matcher().deferred.front()
            && let Work::Lodged(lodged) = self.requests[id].work
        {
            let (longest, token) = (self.policy.eager_limit, Token::Receive(id).pack());
            let answer = match lodged.claim {
                Some(claim) => self.fabric.rails[0].port.receive_claimed(claim, lodged.sink, longest, token),
                None => match self.filter_for(self.requests[id].peer, lodged.key) {
                    Ok(filter) => self.fabric.rails[0].port.receive(filter, lodged.sink, longest, token),
                    Err(error) => Err(Refusal::Failed(error)),
                },
            };
            match answer {
                Ok(operation) => {
                    self.requests[id].work = Work::Lodged(Lodged { operation: Some(operation), ..lodged })
                }
                Err(Refusal::Failed(error)) => self.provider_receive_ended(id, Outcome::Failed(error)),
                Err(Refusal::Busy) => {
                    self.fabric.needs_care = true;
                    break;
                }
            }
            self.matcher().deferred.pop_front();
            moved = true;
        }
        moved
    }

    /// Only the completion tells whether a cancel took effect, so `reason` waits in the request.
    pub(crate) fn withdraw_from_provider(&mut self, id: RequestId, reason: Error) {
        let request = &mut self.requests[id];
        let Work::Lodged(lodged @ Lodged { withdrawn: None, .. }) = &mut request.work else { return };
        let peer_gone = reason.rank().is_some();
        match lodged.operation {
            // A message that was delivered before its sender went may be waiting for this receive.
            None if peer_gone || lodged.claim.is_some() => {}
            None => {
                self.matcher().deferred.retain(|&other| other != id);
                self.provider_receive_ended(id, Outcome::Failed(reason));
            }
            Some(operation) => {
                (lodged.withdrawn, request.error) = (Some(millis(self.timers.attention)), Some(reason));
                if lodged.claim.is_none() {
                    self.fabric.rails[0].port.cancel(operation);
                }
            }
        }
    }

    /// Ends an operation that the provider keeps although its peer is gone. True if it did.
    pub(crate) fn abandon_if_stuck(&mut self, id: RequestId) -> bool {
        let (peer, now) = (self.requests[id].peer, millis(self.timers.attention));
        let severed = peer != NO_PEER && self.peers[peer].health.is_severed();
        let Some(verdict) = severed.then(|| self.peers[peer].health.refuses_sends.clone()).flatten() else {
            return false;
        };
        let (operation, since) = match &mut self.requests[id].work {
            Work::Sending(Outgoing { operation: Some(operation), doomed, .. }) => {
                (*operation, *doomed.get_or_insert(now))
            }
            Work::Lodged(Lodged { operation: Some(operation), withdrawn: Some(since), .. }) => {
                (*operation, *since)
            }
            _ => return false,
        };
        if now.wrapping_sub(since) < PATIENCE || !self.reclaim(peer, 0, operation) {
            return false;
        }
        match self.requests[id].work {
            Work::Sending(_) => self.provider_send_ended(id, Outcome::Failed(verdict)),
            _ => self.provider_receive_ended(id, Outcome::Failed(verdict)),
        }
        true
    }

    pub(crate) fn provider_receive_ended(&mut self, id: RequestId, outcome: Outcome) {
        let Work::Lodged(Lodged { sink, operation, .. }) = self.requests[id].work else { return };
        self.matcher().lodged -= 1;
        let (peer, reason) = (self.requests[id].peer, self.requests[id].error.take());
        let delivered = match outcome {
            Outcome::Matched(tagged) => self.deliver(id, sink, tagged),
            Outcome::Failed(error) if peer != NO_PEER && operation.is_some() && reason.is_none() => {
                // The sender failed in mid-message, so the receive ends with the verdict on it.
                self.requests[id].work = Work::Receiving(Incoming::new(Sink::EMPTY, 0, None));
                self.path_failed(peer, 0, error, true);
                self.fail_if_severed(id);
                Ok(())
            }
            other => Err(reason.or(failure(other)).unwrap_or_else(stray)),
        };
        if let Err(error) = delivered {
            self.finish_with(id, error);
        }
    }

    fn deliver(&mut self, id: RequestId, sink: Sink, tagged: Tagged) -> Result<()> {
        let Arrival { kind, key, ticket, len } = self.arrival(tagged).ok_or_else(stray)?;
        let mut peer = self.requests[id].peer;
        if peer == NO_PEER && kind != SendKind::Plain {
            peer = self.sender_of(key)?;
        }
        if peer != NO_PEER {
            self.peers[peer].health.heard = true;
        }
        (self.requests[id].peer, self.requests[id].status) = (peer, key.status(len));
        if kind == SendKind::Rts {
            self.requests[id].work = Work::Receiving(Incoming::new(sink, 0, Some(ticket)));
            if !self.fail_if_severed(id) {
                self.bring_together(peer, ticket, Meeting::Receive(id)).ok_or_else(stray)?;
            }
            return Ok(());
        }
        self.counters.messages_received += 1;
        if kind == SendKind::Sync {
            self.acknowledge(peer, ticket);
        }
        if len > sink.len() {
            return Err(truncated(key.status(len), sink.len()));
        }
        self.finish(id);
        Ok(())
    }

    pub(crate) fn on_offer(&mut self, peer: PeerId, body: &[u8]) -> Option<()> {
        let terms = self.read_terms(body).filter(|_| self.provider.is_some())?;
        self.bring_together(peer, terms.ticket, Meeting::Offer(terms))
    }

    /// An RTS and its offer come in either order. `None` if one came twice.
    fn bring_together(&mut self, peer: PeerId, ticket: u32, new: Meeting) -> Option<()> {
        match (self.matcher().meetings.remove(&(peer, ticket)), new) {
            (None, new) => drop(self.matcher().meetings.insert((peer, ticket), new)),
            (Some(Meeting::Offer(terms)), Meeting::Receive(id))
            | (Some(Meeting::Receive(id)), Meeting::Offer(terms)) => {
                let (status, sink) =
                    (Status { bytes: terms.len, ..self.requests[id].status }, self.incoming(id).sink);
                let sink = self.bind(id, peer, status, sink);
                self.begin_pull(id, sink, ticket, terms.keys);
            }
            (Some(old), _) => {
                self.matcher().meetings.insert((peer, ticket), old);
                return None;
            }
        }
        Some(())
    }

    /// The offers stay, so that a probe can still describe their messages.
    pub(crate) fn forget_offers(&mut self, peer: PeerId) {
        if let Some(provider) = &mut self.provider {
            provider
                .meetings
                .retain(|&(from, _), meeting| from != peer || matches!(meeting, Meeting::Offer(_)));
        }
    }

    pub(crate) fn peek_ended(&mut self, serial: u32, outcome: Outcome) {
        if self.matcher().peeks == serial {
            self.matcher().peeked = Some(outcome);
        }
    }

    fn peek(&mut self, filter: Filter, claim: bool) -> Result<Option<(Operation, Tagged)>> {
        // A deferred receive has the first right to whatever is there.
        if !self.matcher().deferred.is_empty() || self.fabric.rails.is_empty() {
            return Ok(None);
        }
        self.fabric.poll_mask = 0;
        let serial = self.matcher().peeks.wrapping_add(1);
        self.matcher().peeks = serial;
        let operation = match self.fabric.rails[0].port.peek(filter, claim, Token::Peek(serial).pack()) {
            Ok(operation) => operation,
            Err(Refusal::Busy) => return Ok(None),
            Err(Refusal::Failed(error)) => return Err(error),
        };
        let deadline = (self.clock)() + PEEK_TIMEOUT;
        while (self.clock)() < deadline {
            self.poll();
            match self.matcher().peeked.take() {
                Some(Outcome::Matched(tagged)) => return Ok(Some((operation, tagged))),
                Some(other) => return failure(other).map_or(Ok(None), Err),
                None => self.check_open()?,
            }
        }
        Err(Error::new(ErrorKind::Transport, "the provider did not answer a peek; use OFI_MTL_MATCHING=host"))
    }

    /// The oldest message that passes the filter, once its length is known.
    fn inspect(&mut self, filter: Filter) -> Result<Option<(Key, usize)>> {
        let Some((_, tagged)) = self.peek(filter, false)? else { return Ok(None) };
        let Arrival { kind, key, ticket, len } = self.arrival(tagged).ok_or_else(stray)?;
        if kind != SendKind::Rts {
            return Ok(Some((key, len)));
        }
        let peer = self.sender_of(key)?;
        Ok(match self.matcher().meetings.get(&(peer, ticket)) {
            Some(Meeting::Offer(terms)) => Some((key, terms.len)),
            // Its length will never come, and it must not hide the messages behind it.
            _ => self.peers[peer].health.is_severed().then_some((key, 0)),
        })
    }

    pub(crate) fn probe_provider(&mut self, peer: PeerId, key: Key) -> Result<Option<Status>> {
        let filter = self.filter_for(peer, key)?;
        Ok(self.inspect(filter)?.map(|(key, len)| key.status(len)))
    }

    pub(crate) fn claim_on_provider(&mut self, peer: PeerId, key: Key) -> Result<Option<MessageId>> {
        let filter = self.filter_for(peer, key)?;
        let Some((key, len)) = self.inspect(filter)? else { return Ok(None) };
        // Naming the source and the tag finds the same message again, whatever has arrived since.
        let peer = self.sender_of(key)?;
        let filter = self.filter_for(peer, key)?;
        Ok(self.peek(filter, true)?.map(|(claim, _)| self.set_aside(key, len, claim)))
    }

    pub(crate) fn claim_any_on(&mut self, context: u32) -> Option<MessageId> {
        let Pattern { bits, ignore } = self.layout.whole_context(context).ok()?;
        let (claim, tagged) = self.peek(Filter { from: None, bits, ignore }, true).ok()??;
        let Arrival { key, len, .. } = self.arrival(tagged)?;
        Some(self.set_aside(key, len, claim))
    }

    fn set_aside(&mut self, key: Key, len: usize, claim: Operation) -> MessageId {
        let id = self
            .unexpected
            .push(key, Message { peer: NO_PEER, ticket: None, len, body: Body::Claimed(claim) });
        self.unexpected.queue.remove(id.0);
        id
    }
}

fn stray() -> Error {
    let text = "a receive matched a message that no member of its channel can have sent; keep other jobs off this address, or use OFI_MTL_MATCHING=host";
    Error::new(ErrorKind::Protocol, text)
}
