//! The pieces of a rendezvous on the fabric. Each moves straight between users' buffers on one rail.
//!
//! The receiver leads: it posts a piece and then asks for it, or reads it. With several rails, a
//! piece that is interrupted is cancelled, reaped and asked for again under new match bits, its new
//! generation, so a stale copy matches nothing. The sender can only give notice.

use std::time::Duration;

use tag_layout::InternalKind;

use super::send::Stage;
use crate::engine::{Engine, PeerId, RequestId, Token};
use crate::link::rails::failure;
use crate::log::log;
use crate::transport::rail::{Filter, Label, Operation, Outcome, Refusal, RemoteKey};
use crate::wire::record::{Exposure, Grant, Header, kind};
use crate::{Error, ErrorKind};

/// How many pieces are asked of one peer at a time.
const WINDOW: usize = 8;
/// With several rails, messages are striped in pieces of these sizes.
const STRIPES: std::ops::RangeInclusive<usize> = 128 << 10..=4 << 20;
/// How long a piece may take to arrive once it has left, or a provider to let go of one. It doubles
/// with each attempt, in case the network is merely slow.
const PATIENCE: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Receive,
    Read,
    /// The epochs are the receiver's and this endpoint's, as the receiver knew them.
    Send {
        receiver_epoch: u32,
        sender_epoch: u32,
    },
    /// Stands for a read that the provider may still be serving from the buffer.
    Served,
}

#[derive(Clone, Copy)]
pub(crate) struct Piece {
    request: RequestId,
    peer: PeerId,
    role: Role,
    rail: usize,
    offset: usize,
    len: usize,
    bits: u64,
    operation: Option<Operation>,
    attempts: u32,
    /// When it is given up, and then when the provider is made to let go of it.
    due: Option<Duration>,
    given_up: bool,
}

impl Piece {
    fn new(request: RequestId, peer: PeerId, role: Role, rail: usize, offset: usize, len: usize) -> Self {
        Self {
            request,
            peer,
            role,
            rail,
            offset,
            len,
            bits: 0,
            operation: None,
            attempts: 0,
            due: None,
            given_up: false,
        }
    }

    fn is_inbound(&self) -> bool {
        matches!(self.role, Role::Receive | Role::Read)
    }

    fn patience(&self) -> Duration {
        PATIENCE * (1 << self.attempts.min(8))
    }
}

impl Engine {
    fn pieces_where(&self, wanted: impl Fn(&Piece) -> bool) -> Vec<u32> {
        self.pieces.iter().filter(|(_, piece)| wanted(piece)).map(|(index, _)| index as u32).collect()
    }

    fn queue_piece(&mut self, index: u32) {
        let peer = self.pieces[index as usize].peer;
        self.peers[peer].unissued_pieces.push_back(index);
        self.list(peer);
    }

    pub(crate) fn pump_pieces(&mut self, peer: PeerId) -> bool {
        while self.peers[peer].pieces_awaited < WINDOW
            && let Some(&id) = self.peers[peer].pulls.front()
        {
            self.cut_piece(peer, id);
        }
        let mut moved = false;
        // One rail's refusal holds up no piece on another.
        for _ in 0..self.peers[peer].unissued_pieces.len() {
            let Some(index) = self.peers[peer].unissued_pieces.pop_front() else { break };
            if self.issue(index) {
                moved = true;
            } else {
                self.peers[peer].unissued_pieces.push_back(index);
            }
        }
        moved
    }

    fn cut_piece(&mut self, peer: PeerId, id: RequestId) {
        let theirs = self.peers[peer].card.as_ref().map_or(u64::MAX, |card| card.max_msg_size);
        let (mut size, rails) = (self.card.max_msg_size.min(theirs).max(1) as usize, self.fabric.rails.len());
        let readable = self.requests[id].extra.as_ref().is_some_and(|extra| !extra.keys.is_empty());
        let role = if readable && self.policy.remote_read { Role::Read } else { Role::Receive };
        let incoming = self.incoming(id);
        if rails > 1 {
            size = size.min(incoming.expected.div_ceil(rails).clamp(*STRIPES.start(), *STRIPES.end()));
        }
        let (offset, len) = (incoming.requested, size.min(incoming.expected - incoming.requested));
        incoming.requested += len;
        incoming.pieces += 1;
        if incoming.requested == incoming.expected {
            self.peers[peer].pulls.pop_front();
        }
        let link = &mut self.peers[peer];
        link.pieces_awaited += 1;
        link.pieces_cut += 1;
        let index =
            self.pieces.insert(Piece::new(id, peer, role, link.pieces_cut as usize % rails, offset, len));
        self.queue_piece(index as u32);
    }

    /// False if the piece has to wait.
    fn issue(&mut self, index: u32) -> bool {
        let piece = self.pieces[index as usize];
        let operation = match piece.role {
            Role::Send { receiver_epoch, sender_epoch } => {
                let known = self.frames(piece.peer).paths[piece.rail].card.epoch;
                // Each end hears of the other's reopening, and the receiver then asks again.
                if piece.given_up
                    || known > receiver_epoch
                    || self.card.rails[piece.rail].epoch != sender_epoch
                {
                    self.remove_piece(index, 0);
                    return true;
                }
                // A shunned rail is tried all the same, or each end would keep turning down the other's choice.
                let answer =
                    if known == receiver_epoch { self.send_piece(index) } else { Err(Refusal::Busy) };
                let failed = matches!(answer, Err(Refusal::Failed(_)));
                let operation = self.accepted(piece.peer, piece.rail, answer);
                if self.fabric.is_redundant()
                    && operation.is_none()
                    && (failed || !self.is_usable(piece.peer, piece.rail))
                {
                    self.give_notice(kind::RESTART, &piece);
                    self.remove_piece(index, 0);
                    return true;
                }
                operation
            }
            _ => self.fetch_piece(index),
        };
        self.pieces[index as usize].operation = operation;
        operation.is_some()
    }

    fn send_piece(&mut self, index: u32) -> Result<Operation, Refusal> {
        let Piece { request, peer, rail, offset, len, bits, .. } = self.pieces[index as usize];
        let label = Label { to: self.route(peer, rail).ok_or(Refusal::Busy)?, bits, data: None };
        let source = self.outgoing(request).source.part(offset, len);
        self.fabric.rails[rail].port.send(label, source, Token::Piece(index).pack())
    }

    fn fetch_piece(&mut self, index: u32) -> Option<Operation> {
        let Piece { request, peer, mut rail, offset, len, role, .. } = self.pieces[index as usize];
        if self.fabric.is_redundant() {
            rail = self.healthy_rail(peer, rail)?;
        }
        let (incoming, token) = (*self.incoming(request), Token::Piece(index).pack());
        let (sink, sender_epoch) =
            (incoming.sink.part(offset, len), self.frames(peer).paths.get(rail)?.card.epoch);
        self.pieces[index as usize].rail = rail;
        if role == Role::Read {
            let Exposure { at: RemoteKey { key, base }, epoch } = self.requests[request].extra().keys[rail];
            if epoch == u64::from(sender_epoch) {
                let (from, at) =
                    (self.route(peer, rail)?, RemoteKey { key, base: base.wrapping_add(offset as u64) });
                let answer = self.fabric.rails[rail].port.read(from, at, sink, token);
                return self.accepted(peer, rail, answer);
            }
            // The registration went with the endpoint that the sender has closed since.
            self.pieces[index as usize].role = Role::Receive;
        }
        let bits = self.internal_bits(InternalKind::Data, peer, self.peers[peer].next_generation);
        let answer =
            self.fabric.rails[rail].port.receive(Filter { from: None, bits, ignore: 0 }, sink, len, token);
        let operation = self.accepted(peer, rail, answer)?;
        self.peers[peer].next_generation += 1;
        self.pieces[index as usize].bits = bits;
        let [accepted, offset, len] = [incoming.expected, offset, len].map(|size| size as u64);
        let grant = Grant {
            accepted,
            offset,
            len,
            bits,
            rail: rail as u64,
            receiver_epoch: self.card.rails[rail].epoch,
            sender_epoch,
        };
        self.send_control(peer, Header::new(kind::CTS, [incoming.ticket?, 0, 0]), bytemuck::bytes_of(&grant));
        Some(operation)
    }

    pub(super) fn on_cts(&mut self, peer: PeerId, ticket: u32, grant: Grant) -> Option<()> {
        let id = self.ticket_holder(peer, ticket, &[Stage::Offered, Stage::Serving])?;
        let rails = self.peers[peer].frames.as_ref()?.paths.len() as u64;
        let is_data = matches!(
            self.layout.decode(grant.bits),
            Ok(tag_layout::Decoded::Internal { kind: InternalKind::Data, .. })
        );
        let max_len = self.card.max_msg_size;
        let outgoing = self.outgoing(id);
        let end = grant.offset.checked_add(grant.len)?;
        if !is_data
            || grant.rail >= rails
            || grant.len > max_len
            || end > grant.accepted
            || grant.accepted > outgoing.source.len() as u64
        {
            return None;
        }
        (outgoing.source, outgoing.stage) =
            (outgoing.source.part(0, grant.accepted as usize), Stage::Serving);
        outgoing.pieces += 1;
        let role = Role::Send { receiver_epoch: grant.receiver_epoch, sender_epoch: grant.sender_epoch };
        let mut piece = Piece {
            bits: grant.bits,
            ..Piece::new(id, peer, role, grant.rail as usize, grant.offset as usize, grant.len as usize)
        };
        if self.fabric.is_redundant() {
            piece.attempts = self.retire_pieces(id, Some(piece.offset));
        }
        let index = self.pieces.insert(piece);
        self.queue_piece(index as u32);
        Some(())
    }

    pub(crate) fn piece_ended(&mut self, index: u32, outcome: Outcome) {
        let piece = self.pieces[index as usize];
        self.pieces[index as usize].operation = None;
        if matches!(outcome, Outcome::Matched(data) if data.len != piece.len) {
            self.remove_piece(index, 0);
            return self.peer_broke_protocol(piece.peer);
        }
        let (redundant, severed) = (self.fabric.is_redundant(), self.peers[piece.peer].health.is_severed());
        let Some(error) = failure(outcome) else {
            self.counters.pieces_read += u64::from(piece.role == Role::Read);
            if redundant && !piece.is_inbound() && !piece.given_up {
                self.give_notice(kind::SENT, &piece);
            }
            return self.remove_piece(index, piece.len);
        };
        if !piece.given_up {
            self.path_failed(piece.peer, piece.rail, error, true);
        }
        if redundant && !severed {
            self.restart(index);
        } else {
            // The request ends with the verdict on its peer.
            self.remove_piece(index, 0);
        }
    }

    /// Tries again with a piece that the provider no longer holds.
    fn restart(&mut self, index: u32) {
        let piece = self.pieces[index as usize];
        if !piece.is_inbound() {
            if !piece.given_up {
                self.give_notice(kind::RESTART, &piece);
            }
            return self.remove_piece(index, 0);
        }
        if piece.role == Role::Read {
            self.incoming(piece.request).abandoned_rails |= 1 << piece.rail;
        }
        log!(
            self.log,
            Debug,
            "asking {} again for {} bytes that were on rail {}",
            self.peers[piece.peer].name,
            piece.len,
            piece.rail
        );
        self.counters.pieces_restarted += 1;
        let rail = (piece.rail + 1) % self.fabric.rails.len();
        self.pieces[index as usize] = Piece {
            attempts: piece.attempts + 1,
            ..Piece::new(piece.request, piece.peer, piece.role, rail, piece.offset, piece.len)
        };
        self.queue_piece(index);
    }

    /// Counts the bytes that a piece moved, and ends its request if that was the last of it.
    fn remove_piece(&mut self, index: u32, moved: usize) {
        let piece = self.pieces.remove(index as usize);
        let (id, peer, redundant) = (piece.request, piece.peer, self.fabric.is_redundant());
        if !piece.is_inbound() {
            let outgoing = self.outgoing(id);
            outgoing.pieces -= 1;
            outgoing.moved += moved;
            // With several rails, only the receiver's FIN shows delivery.
            if outgoing.stage == Stage::Ended || (!redundant && outgoing.moved >= outgoing.source.len()) {
                self.end_send(id);
            }
            return;
        }
        self.peers[peer].pieces_awaited -= 1;
        self.list(peer);
        let incoming = self.incoming(id);
        incoming.pieces -= 1;
        incoming.moved += moved;
        let incoming = *incoming;
        if incoming.pieces == 0 && (incoming.failed || incoming.moved == incoming.expected) {
            if let Some(ticket) = incoming.ticket.filter(|_| redundant || piece.role == Role::Read) {
                self.send_control(
                    peer,
                    Header::new(kind::FIN, [ticket, incoming.abandoned_rails.into(), 0]),
                    &[],
                );
            }
            self.finish(id);
        }
    }

    fn give_notice(&mut self, kind: u8, piece: &Piece) {
        self.send_control(piece.peer, Header::new(kind, [0; 3]), &piece.bits.to_le_bytes());
    }

    /// A notice about a piece that has arrived, or was asked for again, is stale and refused by silence.
    fn noticed(&self, peer: PeerId, bits: u64) -> Option<u32> {
        let current = |piece: &Piece| {
            piece.peer == peer && piece.role == Role::Receive && piece.bits == bits && !piece.given_up
        };
        self.pieces
            .iter()
            .find(|(_, piece)| current(piece) && piece.operation.is_some() && self.fabric.is_redundant())
            .map(|(index, _)| index as u32)
    }

    pub(super) fn on_piece_sent(&mut self, peer: PeerId, bits: u64) {
        if let Some(index) = self.noticed(peer, bits) {
            let piece = &mut self.pieces[index as usize];
            piece.due = Some(self.timers.attention + piece.patience());
        }
    }

    pub(super) fn on_restart(&mut self, peer: PeerId, bits: u64) {
        if let Some(index) = self.noticed(peer, bits) {
            self.shun(peer, self.pieces[index as usize].rail);
            self.give_up(index);
        }
    }

    /// Asks the provider for the piece back, and sets the time after which it is made to let go.
    fn give_up(&mut self, index: u32) {
        let piece = &mut self.pieces[index as usize];
        if !std::mem::replace(&mut piece.given_up, true) {
            piece.due = Some(self.timers.attention + piece.patience());
            if let (Role::Receive, Some(operation)) = (piece.role, piece.operation) {
                self.fabric.rails[piece.rail].port.cancel(operation);
            }
        }
    }

    /// Gives up a send's pieces, or those at one offset. Returns the number of the next attempt.
    pub(super) fn retire_pieces(&mut self, send: RequestId, offset: Option<usize>) -> u32 {
        let stale = self.pieces_where(|piece| {
            piece.request == send && offset.is_none_or(|offset| piece.offset == offset)
        });
        stale.iter().for_each(|&index| self.give_up(index));
        stale.iter().map(|&index| self.pieces[index as usize].attempts + 1).max().unwrap_or(0)
    }

    /// Keeps a send's buffer from its owner until these rails have been reopened.
    pub(super) fn hold_until_reopened(&mut self, send: RequestId, rails: u32) {
        let offered = self.requests[send].extra.as_ref().map_or(0, |extra| extra.registrations.len());
        for rail in (0..offered).filter(|rail| rails >> rail & 1 != 0) {
            self.outgoing(send).pieces += 1;
            self.pieces.insert(Piece {
                given_up: true,
                ..Piece::new(send, self.requests[send].peer, Role::Served, rail, 0, 0)
            });
            self.reopen_soon(rail);
        }
    }

    pub(crate) fn has_pieces_on(&self, peer: PeerId, rail: usize) -> bool {
        self.pieces
            .iter()
            .any(|(_, piece)| piece.peer == peer && piece.rail == rail && piece.operation.is_some())
    }

    /// The peer has reopened this rail, so what was on it will not arrive.
    pub(crate) fn interrupt_pieces(&mut self, peer: PeerId, rail: usize) {
        for index in
            self.pieces_where(|piece| piece.peer == peer && piece.rail == rail && piece.operation.is_some())
        {
            self.give_up(index);
        }
    }

    /// This endpoint has reopened the rail, so the provider holds none of its pieces.
    pub(crate) fn release_pieces(&mut self, rail: usize) {
        for index in self.pieces_where(|piece| {
            piece.rail == rail && (piece.operation.is_some() || piece.role == Role::Served)
        }) {
            if self.peers[self.pieces[index as usize].peer].health.is_severed() {
                self.remove_piece(index, 0);
            } else {
                self.restart(index);
            }
        }
    }

    /// Gives up every piece of a severed peer.
    pub(crate) fn drop_pieces(&mut self, peer: PeerId) {
        while let Some(index) = self.peers[peer].unissued_pieces.pop_front() {
            self.remove_piece(index, 0);
        }
        for index in self.pieces_where(|piece| piece.peer == peer) {
            self.pieces[index as usize].attempts = 0;
            self.give_up(index);
        }
    }

    pub(crate) fn tend_pieces(&mut self) -> bool {
        let now = self.timers.attention;
        let mut worked = false;
        for index in self.pieces_where(|piece| piece.due.is_some_and(|due| due <= now)) {
            let Some(&Piece { peer, rail, given_up, operation: Some(operation), .. }) =
                self.pieces.get(index as usize)
            else {
                continue;
            };
            if !given_up {
                self.shun(peer, rail);
                self.give_up(index);
            } else if self.reclaim(peer, rail, operation) {
                self.remove_piece(index, 0);
                worked = true;
            }
        }
        worked
    }

    /// Gets a buffer back from a provider that does not let go. False if that ends its operation in
    /// another way: only a closed endpoint is sure not to touch a buffer while the peer lives.
    pub(crate) fn reclaim(&mut self, peer: PeerId, rail: usize, operation: Operation) -> bool {
        let (name, health) = (self.peers[peer].name, &self.peers[peer].health);
        if health.is_severed() && !health.is_cut_off() {
            self.fabric.rails[rail].port.abandon(operation);
            return true;
        }
        let text = format!(
            "the link to {name} failed in the middle of a transfer, and the only rail had to be closed to free its buffer; check the network, or add a rail with OFI_MTL_RAILS"
        );
        self.rail_broke(rail, Error::new(ErrorKind::Unreachable, text).with_rank(name.rank));
        false
    }
}
