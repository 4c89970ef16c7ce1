//! Looking at messages without receiving them, and throwing them away.

use crate::buffer::Sink;
use crate::engine::{Engine, Group, MessageId, NO_PEER, PeerId, Work};
use crate::matching::Key;
use crate::{Result, Status};

impl Engine {
    pub(crate) fn probe(
        &mut self,
        group: &Group,
        from: Option<usize>,
        tag: Option<i32>,
    ) -> Result<Option<Status>> {
        self.look(group, from, tag, |engine, peer, key| {
            if engine.provider_matches(key.context) {
                return engine.probe_provider(peer, key);
            }
            Ok(engine.unexpected.queue.message_for(key).map(|id| engine.unexpected.status(MessageId(id))))
        })
    }

    /// A matched probe: no other receive can get the message.
    pub(crate) fn claim(
        &mut self,
        group: &Group,
        from: Option<usize>,
        tag: Option<i32>,
    ) -> Result<Option<(MessageId, Status)>> {
        self.look(group, from, tag, |engine, peer, key| {
            let found = if engine.provider_matches(key.context) {
                engine.claim_on_provider(peer, key)?
            } else {
                engine.unexpected.claim(key)
            };
            Ok(found.map(|id| (id, engine.unexpected.status(id))))
        })
    }

    fn look<T>(
        &mut self,
        group: &Group,
        from: Option<usize>,
        tag: Option<i32>,
        find: impl Fn(&mut Self, PeerId, Key) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let (peer, key) = (self.sender_in(group, from)?, group.pattern(from, tag));
        if let Some(found) = find(self, peer, key)? {
            return Ok(Some(found));
        }
        // Asked before the last look, so that a sender's last message is found ahead of its end.
        let hope = if peer == NO_PEER { self.await_any(group) } else { self.await_peer(peer) };
        let arrived = self.progress();
        self.check_open()?;
        match if arrived { find(self, peer, key)? } else { None } {
            None => hope.map(|()| None),
            found => Ok(found),
        }
    }

    /// Cancels the unmatched receives on a context, and discards its unreceived messages, whose
    /// senders complete. The context's next channel then meets nothing of this one's.
    pub(crate) fn purge(&mut self, group: &Group) {
        for id in self.requests.ids() {
            let key = match self.requests[id].work {
                Work::Posted(_) => self.posted.key(id.0),
                Work::Lodged(lodged) => lodged.key,
                _ => continue,
            };
            if key.context == group.context() {
                self.cancel(id);
            }
        }
        let stale: Vec<_> =
            self.unexpected.queue.iter().filter(|(_, key)| key.context == group.context()).collect();
        for (id, _) in stale {
            self.unexpected.queue.remove(id);
            self.discard_message(MessageId(id));
        }
        if self.provider_matches(group.context()) {
            while let Some(message) = self.claim_any_on(group.context()) {
                self.discard_message(message);
            }
        }
    }

    fn discard_message(&mut self, message: MessageId) {
        let id = self.requests.add(NO_PEER, Work::Posted(Sink::EMPTY));
        self.receive_held(id, message, Sink::EMPTY);
        self.detach(id, None);
    }
}
