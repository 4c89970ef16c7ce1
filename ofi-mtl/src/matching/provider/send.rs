//! Users' sends as tagged messages.

use tag_layout::{Envelope, SendKind};

use super::ProviderMatcher;
use crate::buffer::Source;
use crate::engine::{Engine, PeerId, RequestId, Token};
use crate::link::rails::failure;
use crate::protocol::send::{Outgoing, Stage};
use crate::transport::rail::{Label, Outcome};
use crate::wire::record::{Header, kind};

impl Engine {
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
        // At an unexpected message from a sender that it has no address for, tcp stops reading, so a
        // HELLO behind that message would never be seen.
        if !self.greet(peer) {
            return false;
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
}
