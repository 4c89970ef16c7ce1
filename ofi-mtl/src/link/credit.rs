//! Credits: they cap what an endpoint holds for unexpected messages, over all peers.
//!
//! What is held, plus the credit that peers have, never exceeds the limit. A sender that runs short
//! asks for more and waits. Only when it is refused do its sends become rendezvous, so matching
//! goes on, and a program that stays under the limit never notices.

use std::time::Duration;

use crate::engine::{Engine, PeerId};
use crate::wire::record::{Header, kind};

/// What holding a message takes beside its bytes.
const BOOKKEEPING: usize = 192;
/// An active peer is kept supplied with this much.
const WINDOWS: std::ops::RangeInclusive<usize> = 256 << 10..=2 << 20;
/// The most that the fast path spends between two looks at the clock.
const MAX_RATION: usize = 64 << 10;

#[inline(always)]
pub(crate) fn cost(len: usize) -> usize {
    cost_of(1, len)
}

#[inline(always)]
pub(crate) fn cost_of(messages: usize, bytes: usize) -> usize {
    bytes + messages * BOOKKEEPING
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Plea {
    #[default]
    None,
    Made,
    Refused,
}

#[derive(Default)]
pub(crate) struct Account {
    /// With `reserve`, what this endpoint may still send to the peer. The fast path sees only this.
    pub(crate) credit: usize,
    pub(crate) reserve: usize,
    /// When the fast path was last given credit, and how much.
    ration: (Duration, usize),
    plea: Plea,
    /// What the peer may still send here.
    pub(crate) allowance: usize,
    starved: bool,
}

impl Account {
    /// Lets the fast path spend about as much as the program sends before the clock moves. It reads
    /// no clock itself, so running out is what brings a program that only sends back to the timers.
    pub(crate) fn ration(&mut self, now: Duration) {
        let (last, bytes) = self.ration;
        let bytes = if now == last { (4 * bytes + cost(0)).min(MAX_RATION) } else { 0 };
        let total = self.credit.saturating_add(self.reserve);
        (self.ration, self.credit, self.reserve) =
            ((now, bytes), total.min(bytes), total.saturating_sub(bytes));
    }
}

pub(crate) struct Credits {
    /// Negative if more peers came than the job's size foretold.
    free: i64,
    initial: usize,
    window: usize,
    low_water: usize,
    starved: Vec<PeerId>,
}

/// Whether a send may go eagerly.
pub(crate) enum Spend {
    Granted,
    Wait,
    Refused,
}

impl Credits {
    /// Half of the limit is shared out at the start, so that a first send needs no round trip.
    pub(crate) fn new(limit: usize, job_size: u32) -> Self {
        let (limit, peers) = (limit.min(i64::MAX as usize / 2), job_size.max(1) as usize);
        let initial = (limit / 2 / peers).min(*WINDOWS.end());
        // Credit is never taken back, so every peer's window has to fit the limit at once.
        let window = initial.max((limit / peers.max(4)).min(*WINDOWS.start()));
        Self {
            free: (limit - initial * peers) as i64,
            initial,
            window,
            low_water: window / 2,
            starved: Vec::new(),
        }
    }

    pub(crate) fn initial(&self) -> u32 {
        self.initial as u32
    }

    pub(crate) fn open_account(&mut self, foreseen: bool) -> Account {
        if !foreseen {
            self.free -= self.initial as i64;
        }
        Account { allowance: self.initial, ..Account::default() }
    }

    pub(crate) fn forget_starved(&mut self) {
        self.starved.clear();
    }

    pub(crate) fn close_account(&mut self, account: &mut Account) {
        self.free += std::mem::take(&mut account.allowance) as i64;
    }
}

impl Engine {
    /// Says whether there is credit for `len` bytes, and asks for it if not. Takes none.
    pub(crate) fn check_credit(&mut self, peer: PeerId, len: usize) -> Spend {
        let account = &mut self.peers[peer].account;
        let drawn = cost(len).saturating_sub(account.credit).min(account.reserve);
        (account.credit, account.reserve) = (account.credit + drawn, account.reserve - drawn);
        match account.plea {
            _ if account.credit >= cost(len) => return Spend::Granted,
            Plea::Refused => return Spend::Refused,
            Plea::Made => {}
            Plea::None => {
                account.plea = Plea::Made;
                self.send_control(peer, Header::new(kind::WANT_CREDIT, [cost(len) as u32, 0, 0]), &[]);
            }
        }
        Spend::Wait
    }

    pub(crate) fn on_credit(&mut self, peer: PeerId, bytes: u32) {
        let account = &mut self.peers[peer].account;
        account.reserve = account.reserve.saturating_add(bytes as usize);
        account.plea = if bytes == 0 { Plea::Refused } else { Plea::None };
    }

    pub(crate) fn on_want_credit(&mut self, peer: PeerId, needed: u32) {
        // If it has enough, a grant crossed its plea.
        let short = (needed as usize).saturating_sub(self.peers[peer].account.allowance);
        if short == 0 || self.grant(peer, short) {
            return;
        }
        if !std::mem::replace(&mut self.peers[peer].account.starved, true) {
            self.credits.starved.push(peer);
        }
        self.send_control(peer, Header::new(kind::CREDIT, [0; 3]), &[]);
    }

    /// Fills the peer's window as far as the limit allows, if that gives it `least` or more.
    #[cold]
    fn grant(&mut self, peer: PeerId, least: usize) -> bool {
        let account = &mut self.peers[peer].account;
        let wanted = self.credits.window.saturating_sub(account.allowance).max(least);
        let bytes = (wanted as i64).min(self.credits.free);
        if bytes < least.max(1) as i64 {
            return false;
        }
        self.credits.free -= bytes;
        account.allowance += bytes as usize;
        self.send_control(peer, Header::new(kind::CREDIT, [bytes as u32, 0, 0]), &[]);
        true
    }

    /// Books an eager message's arrival. `None` if the peer had no credit for it.
    #[inline(always)]
    pub(crate) fn charge(&mut self, peer: PeerId, len: usize) -> Option<()> {
        self.debit(peer, cost(len))
    }

    #[inline(always)]
    fn debit(&mut self, peer: PeerId, cost: usize) -> Option<()> {
        let account = &mut self.peers[peer].account;
        account.allowance = account.allowance.checked_sub(cost)?;
        if account.allowance < self.credits.low_water {
            self.grant(peer, self.credits.low_water / 2);
        }
        Some(())
    }

    /// Books the cost of messages that the peer had credit for, of which a part is still `held`.
    #[inline]
    pub(crate) fn charge_run(&mut self, peer: PeerId, all: usize, held: usize) {
        self.credits.free += (all - held) as i64;
        self.debit(peer, all);
    }

    /// Books that an eager message is no longer held.
    #[inline(always)]
    pub(crate) fn refund(&mut self, len: usize) {
        self.credits.free += cost(len) as i64;
    }

    /// Gives credit to peers that were refused, if there is some now.
    pub(crate) fn feed_starved(&mut self) {
        while let Some(&peer) = self.credits.starved.last()
            && (self.peers[peer].health.is_severed() || self.grant(peer, self.credits.low_water / 2))
        {
            self.peers[peer].account.starved = false;
            self.credits.starved.pop();
        }
    }

    #[inline]
    pub(crate) fn has_starved_peers(&self) -> bool {
        !self.credits.starved.is_empty()
    }
}

#[cfg(test)]
impl Credits {
    pub(crate) fn free(&self) -> i64 {
        self.free
    }
}

#[cfg(test)]
impl Account {
    pub(crate) fn allowance(&self) -> usize {
        self.allowance
    }
}
