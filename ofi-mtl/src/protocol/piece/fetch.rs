//! The receiver's side: cutting a message into pieces, and asking for each or reading it.

use tag_layout::InternalKind;

use super::{Piece, Role};
use crate::engine::{Engine, PeerId, RequestId, Token};
use crate::transport::rail::{Filter, Operation, RemoteKey};
use crate::wire::record::{Exposure, Grant, Header, kind};

/// With several rails, messages are striped in pieces of these sizes.
const STRIPES: std::ops::RangeInclusive<usize> = 128 << 10..=4 << 20;

impl Engine {
    pub(super) fn cut_piece(&mut self, peer: PeerId, id: RequestId) {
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

    pub(super) fn fetch_piece(&mut self, index: u32) -> Option<Operation> {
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
}
