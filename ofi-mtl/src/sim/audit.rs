//! Looks inside the engines, for what must always hold and for what must be given back in the end.

use std::fmt::Write;

use super::job::Job;
use crate::engine::{Engine, PeerState, Work};
use crate::link::credit::cost;
use crate::matching::unexpected::Body;

fn held_bytes(engine: &Engine) -> usize {
    let messages = engine.unexpected.messages.iter().map(|(_, message)| message);
    let here = messages.filter(|message| matches!(message.body, Body::Inline(_) | Body::Stored(_)));
    here.map(|message| cost(message.len)).sum()
}

pub(super) fn check_invariants(job: &Job, rank: usize) {
    let Some(engine) = &job.ranks[rank].engine else { return };
    let (held, limit) = (held_bytes(engine), job.scenario.policy.unexpected_limit);
    assert!(held <= limit, "rank {rank} holds {held} bytes, past its limit of {limit}");
    for peer in engine.peers.ids().map(|id| &engine.peers[id]) {
        let (other, state) = (peer.name.rank as usize, peer.health.state());
        let is_true = match state {
            PeerState::Alive => true,
            PeerState::Closed => job.ranks[other].closing,
            PeerState::Died => job.ranks[other].killed,
            PeerState::Unreachable => job.may_be_unreachable(rank, other),
        };
        assert!(is_true, "rank {rank} is wrong to say: {:?}", peer.health.silence);
    }
    if engine.has_starved_peers() && job.now() < job.scenario.storm {
        job.count("credit refused");
    }
}

/// What the survivors have not given back, once their operations have finished.
pub(super) fn leaks(job: &Job) -> Vec<(usize, &'static str)> {
    let mut leaks = Vec::new();
    for rank in (0..job.ranks.len()).filter(|&rank| job.is_running(rank)) {
        let Some(engine) = &job.ranks[rank].engine else { continue };
        let peers = || engine.peers.ids().map(|id| &engine.peers[id]);
        let mut require = |holds: bool, what| leaks.extend((!holds).then_some((rank, what)));
        require(
            engine.requests.ids().all(|id| matches!(engine.requests[id].work, Work::Free { .. })),
            "a request",
        );
        require(engine.pieces.is_empty() && peers().all(|peer| peer.pieces_awaited == 0), "a piece");
        require(peers().all(|peer| peer.tickets.is_empty() && peer.unfinished_sends == 0), "a ticket");
        require(engine.busy.is_empty(), "output");
        let sender = |peer| engine.peers[peer].name.rank as usize;
        let mut messages = engine.unexpected.messages.iter().map(|(_, message)| message);
        require(messages.all(|message| job.may_lose(sender(message.peer), rank)), "a message");

        let world = job.world.lock();
        let ports = || world.hosts[rank].ports.iter().map(|&port| &world.ports[port]);
        require(ports().all(|port| port.registered.is_empty()), "a registration");
        require(ports().all(|port| port.claimed.is_empty()), "a claim");
        require(ports().all(|port| !port.closed && !port.broken), "a rail");
        // A provider may keep a frame for an endpoint that has closed.
        let sends = ports().flat_map(|port| &port.held);
        let sends = sends.filter(|held| matches!(held.task, super::network::Task::Send(..)));
        require(engine.fabric.frames_in_use() <= sends.count(), "a frame");

        let unmet = job.ranks.len() - engine.peers.ids().len();
        let promised = peers().map(|peer| peer.account.allowance()).sum::<usize>()
            + unmet * engine.credits.initial() as usize;
        let accounted = engine.credits.free() + (promised + held_bytes(engine)) as i64;
        require(accounted == job.scenario.policy.unexpected_limit as i64, "credit");
        for peer in peers().filter(|peer| peer.linked) {
            let other = peer.name.rank as usize;
            if let Some(theirs) = &job.ranks[other].engine
                && job.is_running(other)
                && !job.are_partitioned(rank, other)
                && let Some(id) = theirs.peers.named(engine.name)
            {
                require(
                    peer.account.credit + peer.account.reserve == theirs.peers[id].account.allowance(),
                    "a peer's credit",
                );
            }
        }
    }
    leaks
}

pub(super) fn describe(job: &Job) -> String {
    let mut text = format!("not given back: {:?}", leaks(job));
    for (rank, state) in job.ranks.iter().enumerate() {
        if let Some(engine) = &state.engine {
            let closing = if state.closing { ", closing" } else { "" };
            write!(text, "\nrank {rank}{closing}: {}", engine.snapshot()).unwrap();
        }
    }
    text
}
