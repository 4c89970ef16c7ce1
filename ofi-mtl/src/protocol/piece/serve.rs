//! The sender's side: sending the pieces that the receiver asks for.

use tag_layout::InternalKind;

use super::{Piece, Role};
use crate::engine::{Engine, PeerId, Token};
use crate::protocol::send::Stage;
use crate::transport::rail::{Label, Operation, Refusal};
use crate::wire::record::{Grant, kind};

impl Engine {
    pub(crate) fn on_cts(&mut self, peer: PeerId, ticket: u32, grant: Grant) -> Option<()> {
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

    /// False if the piece has to wait. The epochs are as the receiver knew them.
    pub(super) fn serve_piece(&mut self, index: u32, receiver_epoch: u32, sender_epoch: u32) -> bool {
        let piece @ Piece { peer, rail, .. } = self.pieces[index as usize];
        let known = self.frames(peer).paths[rail].card.epoch;
        // Each end hears of the other's reopening, and the receiver then asks again.
        if piece.given_up || known > receiver_epoch || self.card.rails[rail].epoch != sender_epoch {
            self.remove_piece(index, 0);
            return true;
        }
        // A shunned rail is tried all the same, or each end would keep turning down the other's choice.
        let answer = if known == receiver_epoch { self.send_piece(index) } else { Err(Refusal::Busy) };
        let failed = matches!(answer, Err(Refusal::Failed(_)));
        if let Some(operation) = self.accepted(peer, rail, answer) {
            self.pieces[index as usize].operation = Some(operation);
        } else if self.fabric.is_redundant() && (failed || !self.is_usable(peer, rail)) {
            self.give_notice(kind::RESTART, &piece);
            self.remove_piece(index, 0);
        } else {
            return false;
        }
        true
    }

    fn send_piece(&mut self, index: u32) -> Result<Operation, Refusal> {
        let Piece { request, peer, rail, offset, len, bits, .. } = self.pieces[index as usize];
        let label = Label { to: self.route(peer, rail).ok_or(Refusal::Busy)?, bits, data: None };
        let source = self.outgoing(request).source.part(offset, len);
        self.fabric.rails[rail].port.send(label, source, Token::Piece(index).pack())
    }
}
