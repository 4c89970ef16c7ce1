//! The pieces of a rendezvous on the fabric. Each moves straight between users' buffers on one rail.
//!
//! The receiver leads: it posts a piece and then asks for it, or reads it. With several rails, a
//! piece that is interrupted is cancelled, reaped and asked for again under new match bits, its new
//! generation, so a stale copy matches nothing. The sender can only give notice.

mod fetch;
mod recovery;
mod serve;

use std::time::Duration;

use super::send::Stage;
use crate::engine::{Engine, PeerId, RequestId};
use crate::link::rails::failure;
use crate::transport::rail::{Operation, Outcome};
use crate::wire::record::{Header, kind};

/// How many pieces are asked of one peer at a time: more where a provider takes only small ones, so
/// that `WINDOW_BYTES` move in a round trip.
const WINDOWS: std::ops::RangeInclusive<u64> = 8..=64;
const WINDOW_BYTES: u64 = 1 << 20;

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
}

impl Engine {
    fn queue_piece(&mut self, index: u32) {
        let peer = self.pieces[index as usize].peer;
        self.peers[peer].unissued_pieces.push_back(index);
        self.list(peer);
    }

    fn piece_window(&self) -> usize {
        (WINDOW_BYTES / self.card.max_msg_size.max(1)).clamp(*WINDOWS.start(), *WINDOWS.end()) as usize
    }

    pub(crate) fn pump_pieces(&mut self, peer: PeerId) -> bool {
        while let Some(&id) = self.peers[peer].pulls.front()
            && self.peers[peer].pieces_awaited < self.piece_window()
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

    /// False if the piece has to wait.
    fn issue(&mut self, index: u32) -> bool {
        if let Role::Send { receiver_epoch, sender_epoch } = self.pieces[index as usize].role {
            return self.serve_piece(index, receiver_epoch, sender_epoch);
        }
        let operation = self.fetch_piece(index);
        self.pieces[index as usize].operation = operation;
        operation.is_some()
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
            self.requests.finish(id);
        }
    }
}
