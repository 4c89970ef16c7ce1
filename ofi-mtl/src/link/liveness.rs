//! Peers that die, close or cannot be reached, and the operations that named them.
//!
//! Silence proves nothing. It only makes a rank start asking the kernel about a peer that it waits for.

use std::time::Duration;

use super::rails::OVERDUE;
use crate::engine::{Engine, Group, NO_PEER, PeerId, PeerName, PeerState, Work};
use crate::log::log;
use crate::transport::shm::Ending;
use crate::transport::watch::Sign;
use crate::wire::card::Notice;
use crate::{Error, ErrorKind, Result};

/// What a dead peer sent may be on its way for this long.
const IN_TRANSIT: Duration = Duration::from_millis(150);
/// A provider's error is most often the first sign of a death, which takes this long to prove.
const DOUBT: Duration = Duration::from_millis(1000);
/// Bounds the last look for a dead peer's messages while others keep sending.
const LAST_POLLS: usize = 4096;
/// For each member that is gone, an any-source receive watches this many more.
const WATCHED_PER_LOSS: usize = 16;

#[derive(Default)]
pub(crate) struct Health {
    /// Since the last tick: whether it sent anything, and whether something asked after it.
    pub(crate) heard: bool,
    pub(crate) awaited: bool,
    pub(crate) writes_to_inbox: bool,
    /// Whether it knows of this endpoint, and so is owed a goodbye.
    pub(crate) exchanged: bool,
    watched: bool,
    /// When the kernel said that it was gone.
    vanished: Option<Duration>,
    announced_close: bool,
    /// A provider's error, its time, and whether something was lost with it.
    suspicion: Option<(Error, Duration, bool)>,
    /// The time at which no rail reached it any more, and the attention when that was last so.
    outage: Option<(Duration, Duration)>,

    pub(crate) refuses_sends: Option<Error>,
    /// Why nothing more will come from it.
    pub(crate) silence: Option<Error>,
    severed: bool,
    /// It was severed for what it said, so the network between the two still works.
    pub(crate) quarrelled: bool,
    pub(crate) told_closing: bool,
    pub(crate) told_goodbye: bool,
}

impl Health {
    /// Nothing passes in either direction any more.
    #[inline]
    pub(crate) fn is_severed(&self) -> bool {
        self.severed
    }

    /// Severed, and known to have ended.
    pub(crate) fn is_gone(&self) -> bool {
        self.severed && self.vanished.is_some()
    }

    /// Severed although it may be alive.
    pub(crate) fn is_cut_off(&self) -> bool {
        self.severed && self.vanished.is_none()
    }

    /// A buffer that the provider keeps for a peer after a quarrel is free once that has ended.
    fn is_worth_watching(&self) -> bool {
        !self.severed || self.quarrelled && self.vanished.is_none()
    }

    /// An operation was accepted, so earlier refusals were passing ones.
    #[inline]
    pub(super) fn forgive(&mut self) {
        if matches!(self.suspicion, Some((_, _, false))) {
            self.suspicion = None;
        }
    }

    pub(crate) fn state(&self) -> PeerState {
        match self.silence.as_ref().map(Error::kind) {
            None => PeerState::Alive,
            Some(ErrorKind::PeerClosed) => PeerState::Closed,
            Some(ErrorKind::PeerDied) => PeerState::Died,
            Some(_) => PeerState::Unreachable,
        }
    }
}

pub(crate) fn closed(name: PeerName) -> Error {
    let text = format!("{name} has closed its endpoint; finish every exchange with a rank before it closes");
    Error::new(ErrorKind::PeerClosed, text).with_rank(name.rank)
}

fn died(name: PeerName) -> Error {
    let text = format!(
        "{name} ended without closing its endpoint; see its output for the cause, and carry on without it or restart the job"
    );
    Error::new(ErrorKind::PeerDied, text).with_rank(name.rank)
}

fn unreachable(name: PeerName, why: &str) -> Error {
    Error::new(ErrorKind::Unreachable, format!("{name} cannot be reached: {why}")).with_rank(name.rank)
}

impl Engine {
    pub(super) fn peer_vanished(&mut self, peer: PeerId) {
        self.peers[peer].health.vanished.get_or_insert(self.timers.now);
    }

    pub(super) fn suspect(&mut self, peer: PeerId, error: Error, lost: bool) {
        self.peers[peer].health.suspicion.get_or_insert((error, self.timers.attention, lost)).2 |= lost;
    }

    #[cold]
    pub(crate) fn peer_broke_protocol(&mut self, peer: PeerId) {
        let name = self.peers[peer].name;
        let text = format!(
            "{name} sent a malformed record and is no longer listened to; look for memory corruption in that rank"
        );
        self.quarrel(peer, Error::new(ErrorKind::Protocol, text).with_rank(name.rank));
    }

    fn quarrel(&mut self, peer: PeerId, error: Error) {
        self.peers[peer].health.quarrelled |= !self.peers[peer].health.severed;
        self.sever(peer, error);
    }

    /// The timers of liveness. On a healthy rail they make no system call.
    pub(crate) fn tend_peers(&mut self) -> bool {
        self.feed_starved();
        let redundant = self.fabric.is_redundant();
        let quiet = |engine: &Self, peer: PeerId| {
            let peer = &engine.peers[peer];
            peer.linked && !peer.health.heard && peer.health.is_worth_watching() && peer.name != engine.name
        };
        // While every peer talks there is nobody to ask after, however many requests are pending.
        let all_talk = !self.peers.ids().is_empty()
            && self
                .peers
                .ids()
                .all(|peer| self.peers[peer].health.heard && self.peers[peer].health.refuses_sends.is_none());
        let mut worked = !all_talk && self.review_requests();
        let mut ask_kernel = redundant || std::mem::take(&mut self.timers.slept);
        for peer in self.peers.ids() {
            let health = &self.peers[peer].health;
            let awaited = health.awaited
                || health.suspicion.is_some()
                || self.peers[peer].listed
                || self.closing.is_some();
            if (awaited && quiet(self, peer)) || (redundant && self.peers[peer].frames.is_some()) {
                self.watch_peer(peer);
                ask_kernel = true;
            }
        }
        if ask_kernel {
            self.read_signs();
        }
        for peer in self.peers.ids() {
            if let Some(verdict) = self.judge(peer) {
                self.sever(peer, verdict);
                worked = true;
            }
            let health = &mut self.peers[peer].health;
            (health.heard, health.awaited) = (false, false);
        }
        worked
    }

    /// Marks the peers that requests wait for, and ends the receives that nobody can satisfy.
    fn review_requests(&mut self) -> bool {
        let (mut worked, mut last_group) = (false, None);
        for id in self.requests.ids() {
            let context = match self.requests[id].work {
                Work::Free { .. } | Work::Done => continue,
                Work::Posted(_) => Some(self.posted.key(id.0).context),
                Work::Lodged(lodged) => Some(lodged.key.context),
                Work::Receiving(_) | Work::Sending(_) => None,
            };
            let hopeless = match (self.requests[id].peer, context) {
                (NO_PEER, Some(context)) => {
                    if last_group.as_ref().is_none_or(|(last, _)| *last != context) {
                        let group = self.group_on(context).cloned();
                        last_group = Some((context, group.and_then(|group| self.await_any(&group).err())));
                    }
                    last_group.as_ref().and_then(|(_, error)| error.clone())
                }
                (NO_PEER, None) => None,
                (peer, _) => self.await_peer(peer).err(),
            };
            if let Some(error) = hopeless {
                self.withdraw(id, error);
            }
            worked |= (self.provider.is_some() && self.abandon_if_stuck(id)) || self.is_done(id);
        }
        worked
    }

    /// Follows a send that did not have to wait. A program that makes no other call has to learn of a
    /// dead peer or a lost rail too.
    #[inline]
    pub(crate) fn look_after(&mut self, id: PeerId) {
        let (now, peer) = ((self.clock)(), &mut self.peers[id]);
        peer.health.awaited = true;
        peer.account.ration(now);
        if now >= self.timers.next_tick {
            self.progress();
        }
    }

    /// Notes that something waits for this peer. An error if nothing more will come from it.
    pub(crate) fn await_peer(&mut self, peer: PeerId) -> Result<()> {
        let health = &mut self.peers[peer].health;
        health.awaited = true;
        health.silence.clone().map_or(Ok(()), Err)
    }

    /// As `await_peer`, for whichever other member may still send.
    pub(crate) fn await_any(&mut self, group: &Group) -> Result<()> {
        let mut gone: Option<Error> = None;
        // One live member is enough. But ranks die together, so each loss widens the search.
        let (mut alive, mut wanted) = (0, 1);
        for rank in (0..group.size()).map(|step| (group.rank() + 1 + step) % group.size()) {
            if group.name_of(rank) == Some(self.name) {
                continue;
            }
            // A member whose address is not known yet may still write.
            let Ok(peer) = self.peer_in(group, rank) else { return Ok(()) };
            let Err(error) = self.await_peer(peer) else {
                alive += 1;
                if alive == wanted {
                    break;
                }
                continue;
            };
            wanted += WATCHED_PER_LOSS;
            if gone.as_ref().is_none_or(|first| first.kind() == ErrorKind::PeerClosed) {
                gone = Some(error);
            }
        }
        gone.filter(|_| alive == 0).map_or(Ok(()), |last| {
            let error =
                Error::new(last.kind(), format!("no other rank of this channel is left to send: {last}"));
            Err(error.with_rank(last.rank().unwrap_or_default() as u32))
        })
    }

    fn watch_peer(&mut self, id: PeerId) {
        let peer = &mut self.peers[id];
        if let (Some(watch), Some(card), false) =
            (&mut self.watch, &peer.card, !peer.health.is_worth_watching() || peer.name == self.name)
            && !std::mem::replace(&mut peer.health.watched, true)
        {
            watch.watch(id, &card.watch, peer.outlet.is_none(), self.timers.now);
        }
        if peer.outlet.as_ref().is_some_and(|outlet| outlet.ending().is_some()) {
            self.peer_vanished(id);
        }
    }

    fn read_signs(&mut self) {
        let mut signs = Vec::new();
        if let Some(watch) = &mut self.watch {
            watch.poll(self.timers.now, &mut signs);
        }
        for (peer, sign) in signs {
            match sign {
                Sign::Gone => self.peer_vanished(peer),
                Sign::RailDown(rail) => self.rail_changed(peer, rail, true),
                Sign::RailUp(rail) => {
                    self.peers[peer].health.outage = None;
                    self.rail_changed(peer, rail, false);
                }
                Sign::Notice(bytes) => {
                    let Ok(Notice { rails, cut_off, closed }) = borsh::from_slice(&bytes) else { continue };
                    self.peers[peer].health.announced_close |= closed;
                    self.rails_moved(peer, rails);
                    if cut_off.contains(&[self.name.job, self.name.rank]) {
                        let why = "it has given up on its link to this rank; see its errors for the cause";
                        self.quarrel(peer, unreachable(self.peers[peer].name, why));
                    }
                }
            }
        }
    }

    /// Why the link to this peer should be given up now, if it should.
    fn judge(&mut self, id: PeerId) -> Option<Error> {
        let (peer, timeout) = (&self.peers[id], self.policy.link_timeout);
        let (name, health) = (peer.name, &peer.health);
        if health.severed {
            return None;
        }
        if let Some(since) = health.vanished {
            // One that said goodbye had sent every piece, though their completions may lag.
            let owes_pieces = health.state() == PeerState::Closed && peer.pieces_awaited > 0;
            let grace = if owes_pieces { DOUBT } else { IN_TRANSIT };
            let drained = !health.heard && (peer.frames.is_none() || self.timers.now >= since + grace);
            return if drained { self.epitaph(id) } else { None };
        }
        let why = if peer.outlet.as_ref().is_some_and(|outlet| outlet.is_refused()) {
            "it has stopped reading this rank's messages; see its errors for the cause".into()
        } else if let Some((error, since, _)) = &health.suspicion
            && self.timers.attention >= *since + DOUBT
        {
            format!("{error}; check the network, or add a rail with OFI_MTL_RAILS")
        } else if self.outage(id)? >= timeout {
            format!(
                "every rail to it has been down for {timeout:?}; check the network, or raise OFI_MTL_LINK_TIMEOUT"
            )
        } else {
            return None;
        };
        Some(unreachable(name, &why))
    }

    /// For how long no rail has reached this peer, if none does now.
    fn outage(&mut self, id: PeerId) -> Option<Duration> {
        let (peer, now, attention) =
            (&self.peers[id], self.timers.now - self.timers.absence, self.timers.attention);
        // A peer has no paths while its HELLO is late.
        let on_fabric = peer.frames.as_ref().is_some_and(|frames| !frames.paths.is_empty());
        // A rail that is about to be reopened says nothing of the peer.
        let reopening = self.fabric.rails.iter().any(|rail| rail.reopen_at == Some(Duration::ZERO));
        let no_rail = on_fabric && !reopening && self.healthy_rail(id, 0).is_none();
        let health = &mut self.peers[id].health;
        // Rails that only give errors seem healthy between one replay and the next.
        health.outage.take_if(|(_, latest)| health.heard || attention > *latest + 2 * *OVERDUE.end());
        if health.heard || !no_rail {
            return None;
        }
        let since = health.outage.map_or(now, |(since, _)| since);
        health.outage = Some((since, attention));
        Some(now - since)
    }

    /// Whether a vanished peer closed or died. `None` while its messages are still turning up.
    fn epitaph(&mut self, id: PeerId) -> Option<Error> {
        let mut idle = 0;
        for _ in 0..LAST_POLLS {
            idle = if self.poll_everything() { 0 } else { idle + 1 };
            if idle == 4 {
                break;
            }
        }
        let peer = &self.peers[id];
        let clean = match peer.outlet.as_ref().map(|outlet| outlet.ending()) {
            _ if peer.health.heard => return None,
            _ if peer.health.announced_close || peer.health.state() == PeerState::Closed => true,
            Some(ending) => ending == Some(Ending::Closed),
            None => self.directory.as_mut().is_some_and(|directory| directory.has_closed(peer.name)),
        };
        Some(if clean { closed(peer.name) } else { died(peer.name) })
    }

    /// Ends all traffic with a peer. What it had delivered can still be received.
    pub(crate) fn sever(&mut self, id: PeerId, error: Error) {
        let peer = &mut self.peers[id];
        if std::mem::replace(&mut peer.health.severed, true) {
            return;
        }
        if error.kind() == ErrorKind::PeerClosed {
            log!(self.log, Debug, "{error}");
        } else {
            log!(self.log, Error, "{error}");
        }
        self.credits.close_account(&mut peer.account);
        (peer.outlet, peer.assembly) = (None, None);
        peer.control.clear();
        peer.streams.clear();
        peer.pulls.clear();
        if let Some(watch) =
            self.watch.as_mut().filter(|_| peer.health.watched && !peer.health.is_worth_watching())
        {
            watch.forget(id);
        }
        if peer.health.is_cut_off() {
            self.announce();
            self.hold_offers(id);
        }
        self.peers.mark_linked(id);
        self.drop_frames(id);
        self.stop_sending(id, error.clone());
        self.stop_expecting(id, error.clone());
        for request in self.requests.ids() {
            match self.requests[request].work {
                _ if self.requests[request].peer != id => {}
                Work::Sending(_) => self.fail_send(request, error.clone()),
                Work::Receiving(_) => self.fail_receive(request, error.clone()),
                _ => {}
            }
        }
        self.drop_pieces(id);
        self.forget_offers(id);
    }

    /// No new message will come from this peer, so receives that name it and have not matched end.
    pub(crate) fn stop_expecting(&mut self, peer: PeerId, error: Error) {
        let error = self.peers[peer].health.silence.get_or_insert(error).clone();
        self.windows_lose_peer(peer, &error);
        for id in self.requests.ids() {
            if self.requests[id].peer == peer {
                self.withdraw(id, error.clone());
            }
        }
    }
}
