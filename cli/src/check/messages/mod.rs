//! Rounds of tagged messages.

mod channels;
mod pattern;
mod plan;
mod receiver;
mod sender;
mod verify;

use ofi_mtl::{Any, Endpoint, ErrorKind};

use self::channels::Channels;
use self::pattern::Receive;
use self::plan::{CONTEXTS, Message, Plan, Planner, Shape, UNUSED_TAG};
use self::receiver::Receiver;
use self::sender::Sender;
use super::Round;
use super::tally::Count;
use crate::Failure;

pub(super) struct Messages {
    channels: Channels,
    planner: Planner,
}

enum Step {
    Send {
        message: Message,
        may_block: bool,
    },
    Receive {
        receive: Receive,
        may_block: bool,
    },
    /// A barrier, before which no rank sends.
    AwaitReceives,
    /// A barrier, before which no rank receives.
    AwaitSends,
}

impl Messages {
    /// Every rank calls this.
    pub(super) fn new(endpoint: &Endpoint) -> Result<Self, Failure> {
        // Ranks may have been given different settings, and must plan alike.
        let mut limits = endpoint.limits();
        let mut least = [limits.eager_limit, limits.max_pending_receives.unwrap_or(usize::MAX)];
        endpoint.world().all_reduce(&mut least, usize::min)?;
        (limits.eager_limit, limits.max_pending_receives) = (least[0], Some(least[1]));
        Ok(Self {
            channels: Channels::new(endpoint.world())?,
            planner: Planner { ranks: endpoint.size(), limits },
        })
    }

    pub(super) fn round(&self, round: &mut Round) -> Result<(), Failure> {
        let (world, plan) = (self.channels.world(), self.planner.plan(&mut round.common));
        let incoming: Vec<_> =
            plan.messages.iter().filter(|message| message.to == world.rank()).copied().collect();
        let receives = pattern::receives(&incoming, plan.shape == Shape::Lockstep, &mut round.own);
        match plan.shape {
            Shape::ReceivesFirst { barrier: true } => {
                round.tally.add(Count::PostedFirst, incoming.len() as u64)
            }
            Shape::SendsFirst { barrier: true } => round.tally.add(Count::SentFirst, incoming.len() as u64),
            _ => {}
        }

        // The oldest receive of the round, which all traffic has to pass by.
        let mut bystander = self.channels[round.own.usize(..CONTEXTS)].irecv(Any, UNUSED_TAG, vec![0u8; 8]);
        let (mut sender, mut receiver) =
            (Sender::new(&self.channels), Receiver::new(&self.channels, incoming));
        for step in steps(&plan, receives, world.rank(), round) {
            match step {
                Step::Send { message, may_block } => sender.send(message, may_block, round)?,
                Step::Receive { receive, may_block } => receiver.receive(receive, may_block, round)?,
                Step::AwaitReceives => world.barrier()?,
                Step::AwaitSends => {
                    // The first barrier gives the messages time to arrive, and the second keeps receives back.
                    world.barrier()?;
                    sender.expect_unmatched()?;
                    round.watchdog.moved();
                    world.barrier()?;
                }
            }
            round.watchdog.moved();
        }
        receiver.finish(round)?;
        sender.finish(round)?;

        bystander.cancel();
        match bystander.wait().0 {
            Err(error) if error.kind() == ErrorKind::Cancelled => round.tally.add(Count::CancelsInTime, true),
            other => return Err(format!("a receive that fits no message ended with {other:?}").into()),
        }
        self.expect_no_more(round)
    }

    /// Looks for a repeated message. One that this misses upsets a later round.
    fn expect_no_more(&self, round: &mut Round) -> Result<(), Failure> {
        let context = round.own.usize(..CONTEXTS);
        match self.channels[context].try_probe(Any, Any)? {
            Some(status) => Err(format!("{status:?} was left over on channel {context}").into()),
            None => Ok(()),
        }
    }
}

/// What rank `me` does in the round, in order.
fn steps(plan: &Plan, receives: Vec<Receive>, me: usize, round: &mut Round) -> Vec<Step> {
    let outgoing = plan.messages.iter().filter(|message| message.from == me);
    let sends = |may_block| outgoing.clone().map(move |&message| Step::Send { message, may_block });
    let receives = |may_block| receives.iter().map(move |&receive| Step::Receive { receive, may_block });
    match plan.shape {
        Shape::ReceivesFirst { barrier } => {
            receives(false).chain(barrier.then_some(Step::AwaitReceives)).chain(sends(true)).collect()
        }
        Shape::SendsFirst { barrier } => {
            sends(false).chain(barrier.then_some(Step::AwaitSends)).chain(receives(true)).collect()
        }
        Shape::Mixed => {
            let (mut sends, mut receives) = (sends(false), receives(false));
            let next = || match round.own.bool() {
                true => sends.next().or_else(|| receives.next()),
                false => receives.next().or_else(|| sends.next()),
            };
            std::iter::from_fn(next).collect()
        }
        Shape::Lockstep => {
            let (mut steps, mut receives) = (Vec::new(), receives(true));
            for &message in &plan.messages {
                if message.from == me {
                    steps.push(Step::Send { message, may_block: message.to != me });
                }
                if message.to == me {
                    steps.extend(receives.next());
                }
            }
            steps
        }
    }
}
