//! Messages that have arrived and not been received.

use slab::Slab;

use super::Key;
use super::queue::Arrived;
use crate::buffer::fill;
use crate::engine::{MessageId, PeerId};
use crate::transport::rail::Operation;
use crate::wire::record::Exposure;

pub(crate) const INLINE: usize = 16;
/// Buffers of up to `CLASSES` times `CLASS_BYTES` are kept for reuse, `SPARE_BYTES` in all.
const CLASS_BYTES: usize = 64;
const CLASSES: usize = 128;
const SPARE_BYTES: usize = 1 << 20;

pub(crate) enum Body {
    Inline([u8; INLINE]),
    /// Shorter than the message while the rest is on its way.
    Stored(Vec<u8>),
    /// Still at the sender, with a key for each rail if it may be read.
    Offered(Option<Box<[Exposure]>>),
    /// Set aside in the provider by a matched probe.
    Claimed(Operation),
}

pub(crate) struct Message {
    pub(crate) peer: PeerId,
    /// What the sender waits to hear back, if it does.
    pub(crate) ticket: Option<u32>,
    pub(crate) len: usize,
    pub(crate) body: Body,
}

#[derive(Default)]
pub(crate) struct Unexpected {
    /// The messages that a receive can still match. Those that a matched probe took are not in it.
    pub(crate) queue: Arrived,
    pub(crate) messages: Slab<Message>,
    spares: Vec<Vec<Vec<u8>>>,
    spare_bytes: usize,
}

impl Unexpected {
    /// A body that holds `start`, with room for the rest of `len` bytes.
    #[inline]
    pub(crate) fn store(&mut self, start: &[u8], len: usize) -> Body {
        if len <= INLINE && start.len() == len {
            let mut bytes = [0; INLINE];
            bytes[..len].copy_from_slice(start);
            return Body::Inline(bytes);
        }
        let class = len.div_ceil(CLASS_BYTES);
        let spare = self.spares.get_mut(class).and_then(Vec::pop);
        self.spare_bytes -= spare.as_ref().map_or(0, Vec::capacity);
        let mut buffer = spare.unwrap_or_else(|| Vec::with_capacity(class * CLASS_BYTES));
        buffer.extend_from_slice(start);
        Body::Stored(buffer)
    }

    pub(crate) fn recycle(&mut self, mut buffer: Vec<u8>) {
        let class = buffer.capacity() / CLASS_BYTES;
        if class <= CLASSES && self.spare_bytes + buffer.capacity() <= SPARE_BYTES {
            if self.spares.len() <= class {
                self.spares.resize(class + 1, Vec::new());
            }
            buffer.clear();
            self.spare_bytes += buffer.capacity();
            self.spares[class].push(buffer);
        }
    }

    #[inline]
    pub(crate) fn push(&mut self, key: Key, message: Message) -> MessageId {
        let id = self.messages.insert(message) as u32;
        self.queue.push(id, key);
        MessageId(id)
    }

    /// Holds a whole message of at most `INLINE` bytes, whose sender waits for no answer.
    #[inline(never)]
    pub(crate) fn push_inline(&mut self, key: Key, peer: PeerId, bytes: &[u8]) {
        let entry = self.messages.vacant_entry();
        let id = entry.key() as u32;
        let message = Message { peer, ticket: None, len: bytes.len(), body: Body::Inline([0; INLINE]) };
        // Filled in place, since moving bytes that were just stored in parts stalls the processor.
        if let Body::Inline(room) = &mut entry.insert(message).body {
            fill(room, bytes);
        }
        self.queue.push(id, key);
    }

    /// Takes the oldest message that `receive` accepts out of matching.
    #[inline]
    pub(crate) fn claim(&mut self, receive: Key) -> Option<MessageId> {
        let id = self.queue.message_for(receive)?;
        self.queue.remove(id);
        Some(MessageId(id))
    }

    #[inline]
    pub(crate) fn status(&self, id: MessageId) -> crate::Status {
        self.queue.key(id.0).status(self.messages[id.0 as usize].len)
    }
}
