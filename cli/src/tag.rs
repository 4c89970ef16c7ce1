//! `ofi-mtl tag`

use std::error::Error;
use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Subcommand, ValueEnum};
use tag_layout::{Decoded, Envelope, Family, InternalKind, Layout, Pattern, SendKind};

use crate::Outcome;

const EXAMPLES: &str = "\
A send is CONTEXT,SOURCE,TAG, and a receive is the same with `any` allowed for the source and tag.
An internal message (sync-ack, cts, data, control) is PEER,TRANSFER. Numbers may be in hex.

Examples:
  ofi-mtl tag encode 0,3,7 --kind sync
  ofi-mtl tag encode 3,99 --kind cts --width 48
  ofi-mtl tag mask 0,any,7
  ofi-mtl tag decode 0x2000000300000007
  ofi-mtl tag match --receive 0,any,any --send 0,3,-5";

/// Encode or decode match bits and masks, and say whether a receive matches a send
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    #[command(subcommand)]
    action: Action,
    /// How many match bits the provider has, 48 to 64
    #[arg(long, global = true, default_value_t = 64, value_name = "BITS")]
    width: u32,
    /// Where the source travels
    #[arg(long, global = true, default_value = "source-in-tag", ignore_case = true)]
    layout: FamilyName,
    /// The job's size
    #[arg(short = 'n', long, global = true, default_value_t = 2, value_name = "N")]
    ranks: u32,
    /// The width of the tag, sign included [default: as many as fit]
    #[arg(long, global = true, value_name = "BITS")]
    tag_bits: Option<u32>,
}

#[derive(Subcommand)]
enum Action {
    /// Print the match bits of a message
    Encode {
        /// CONTEXT,SOURCE,TAG, or PEER,TRANSFER for an internal kind
        message: String,
        /// The kind of message
        #[arg(long, default_value = "plain", ignore_case = true)]
        kind: Kind,
    },
    /// Print the match bits and the ignore mask of a receive
    Mask {
        /// CONTEXT,SOURCE,TAG; the source and the tag may be `any`
        receive: String,
    },
    /// Say what match bits mean
    Decode {
        /// The bits, in decimal or after 0x
        bits: String,
        /// Read the bits as a receive's, with this ignore mask
        #[arg(long, value_name = "MASK")]
        ignore: Option<String>,
    },
    /// Say whether a receive matches a message, and why; the exit status is 1 if it does not
    Match {
        /// CONTEXT,SOURCE,TAG; the source and the tag may be `any`
        #[arg(long, alias = "recv")]
        receive: String,
        /// CONTEXT,SOURCE,TAG, or PEER,TRANSFER for an internal kind
        #[arg(long)]
        send: String,
        /// The kind of message
        #[arg(long, default_value = "plain", ignore_case = true)]
        kind: Kind,
    },
}

#[derive(Clone, Copy, ValueEnum)]
enum FamilyName {
    SourceInTag,
    SourceInData,
}

#[derive(Clone, Copy, ValueEnum)]
enum Kind {
    Plain,
    Sync,
    Rts,
    SyncAck,
    Cts,
    Data,
    Control,
}

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// `None` is a wildcard.
#[derive(Clone, Copy)]
struct Receive {
    context: u32,
    source: Option<u32>,
    tag: Option<i32>,
}

pub(crate) fn main(args: Args) -> Outcome {
    let family = match args.layout {
        FamilyName::SourceInTag => Family::SourceInTag,
        FamilyName::SourceInData => Family::SourceInData,
    };
    let layout = Layout::new(args.width, family, args.ranks, args.tag_bits)?;
    let mut lines = vec![("layout", layout.to_string())];
    let mut status = ExitCode::SUCCESS;
    match args.action {
        Action::Encode { message, kind } => {
            lines.extend(message_lines(layout, parse_message(&message, kind)?)?)
        }
        Action::Mask { receive } => lines.extend(receive_lines(layout, parse_receive(&receive)?)?),
        Action::Decode { bits, ignore: None } => {
            let bits = number(&bits, "set of match bits")?;
            lines.extend([
                ("message", describe(layout.decode(bits)?, family == Family::SourceInTag)),
                ("bits", hex(bits)),
            ]);
        }
        Action::Decode { bits, ignore: Some(ignore) } => {
            let pattern =
                Pattern { bits: number(&bits, "set of match bits")?, ignore: number(&ignore, "mask")? };
            lines.extend(receive_lines(layout, decode_receive(layout, pattern)?)?);
        }
        Action::Match { receive, send, kind } => {
            let (receive, message) = (parse_receive(&receive)?, parse_message(&send, kind)?);
            lines.extend(receive_lines(layout, receive)?);
            lines.extend(message_lines(layout, message)?);
            let (matches, reason) = judge(layout, receive, message)?;
            lines.push(("verdict", format!("{}: {reason}", if matches { "match" } else { "no match" })));
            status = ExitCode::from(u8::from(!matches));
        }
    }
    for (label, text) in lines {
        writeln!(io::stdout(), "{label:8} {text}")?;
    }
    Ok(status)
}

fn number<T: TryFrom<i128>>(text: &str, what: &str) -> Result<T> {
    let digits = text.trim().to_ascii_lowercase().replace('_', "");
    let value = digits.strip_prefix("0x").map_or(digits.parse(), |digits| i128::from_str_radix(digits, 16));
    let value = value.map_err(|_| format!("{text:?} is no {what}; give a number, in decimal or after 0x"))?;
    let type_name = std::any::type_name::<T>();
    Ok(value.try_into().map_err(|_| format!("{value} is out of range for a {what}, which is {type_name}"))?)
}

fn fields<'a, const N: usize>(text: &'a str, form: &str) -> Result<[&'a str; N]> {
    let fields: Vec<_> = text.split(',').map(str::trim).collect();
    Ok(fields.try_into().map_err(|_| format!("{text:?} does not have {N} fields; give {form}"))?)
}

fn parse_receive(text: &str) -> Result<Receive> {
    let [context, source, tag] = fields(text, "CONTEXT,SOURCE,TAG")?;
    let is_named = |field: &str| !field.eq_ignore_ascii_case("any") && field != "*";
    Ok(Receive {
        context: number(context, "context")?,
        source: is_named(source).then(|| number(source, "source")).transpose()?,
        tag: is_named(tag).then(|| number(tag, "tag")).transpose()?,
    })
}

fn parse_message(text: &str, kind: Kind) -> Result<Decoded> {
    let user = |kind| {
        let [context, source, tag] = fields(text, "CONTEXT,SOURCE,TAG")?;
        let (context, source) = (number(context, "context")?, number(source, "source")?);
        Ok(Decoded::User(kind, Envelope { context, source, tag: number(tag, "tag")? }))
    };
    let internal = |kind| {
        let [peer, transfer] = fields(text, "PEER,TRANSFER")?;
        Ok(Decoded::Internal { kind, peer: number(peer, "peer")?, transfer: number(transfer, "transfer")? })
    };
    match kind {
        Kind::Plain => user(SendKind::Plain),
        Kind::Sync => user(SendKind::Sync),
        Kind::Rts => user(SendKind::Rts),
        Kind::SyncAck => internal(InternalKind::SyncAck),
        Kind::Cts => internal(InternalKind::Cts),
        Kind::Data => internal(InternalKind::Data),
        Kind::Control => internal(InternalKind::Control),
    }
}

fn encode(layout: Layout, message: Decoded) -> Result<u64> {
    Ok(match message {
        Decoded::User(kind, envelope) => layout.send(kind, envelope)?,
        Decoded::Internal { kind, peer, transfer } => layout.internal(kind, peer, transfer)?,
    })
}

fn pattern_of(layout: Layout, receive: Receive) -> Result<Pattern> {
    Ok(layout.receive(receive.context, receive.source, receive.tag)?)
}

/// Finds the wildcards that give this mask.
fn decode_receive(layout: Layout, pattern: Pattern) -> Result<Receive> {
    if let Decoded::User(_, Envelope { context, source, tag }) =
        layout.decode(pattern.bits & !pattern.ignore)?
    {
        for (source, tag) in
            [(None, None), (None, Some(tag)), (Some(source), None), (Some(source), Some(tag))]
        {
            let receive = Receive { context, source, tag };
            if pattern_of(layout, receive)? == (Pattern { bits: pattern.bits & !pattern.ignore, ..pattern }) {
                return Ok(receive);
            }
        }
    }
    let Pattern { bits, ignore } = pattern;
    Err(format!(
        "{bits:#x} with the mask {ignore:#x} is no user's receive in {layout}; \
         check --width, --layout, --ranks and --tag-bits"
    )
    .into())
}

/// The bits give the verdict, as they would in a provider; the fields give the reasons.
fn judge(layout: Layout, receive: Receive, message: Decoded) -> Result<(bool, String)> {
    let bits_match = pattern_of(layout, receive)?.matches(encode(layout, message)?);
    let Decoded::User(_, send) = message else {
        return Ok((
            bits_match,
            "a user's receive never ignores the bit that marks internal messages".into(),
        ));
    };
    let mut reasons = Vec::new();
    if receive.context != send.context {
        reasons.push(format!("the receive wants context {}, not {}", receive.context, send.context));
    }
    let other_source = receive.source.filter(|&source| source != send.source);
    if let Some(source) = other_source {
        let note = match layout.family() {
            Family::SourceInTag => "",
            Family::SourceInData => " (the provider compares addresses; the bits hold no source)",
        };
        reasons.push(format!("the receive wants source {source}, not {}{note}", send.source));
    }
    match receive.tag {
        Some(tag) if tag != send.tag => {
            reasons.push(format!("the receive wants tag {tag}, not {}", send.tag))
        }
        None if send.tag < 0 => reasons.push(format!("`any` takes only tags from zero up, not {}", send.tag)),
        _ => {}
    }
    if reasons.is_empty() {
        let how = |is_wild| if is_wild { "taken by `any`" } else { "equal" };
        let (source, tag) = (how(receive.source.is_none()), how(receive.tag.is_none()));
        reasons.push(format!("the context is equal, the source is {source}, and the tag is {tag}"));
    }
    Ok((bits_match && other_source.is_none(), reasons.join("; ")))
}

fn hex(bits: u64) -> String {
    format!("{bits:#018x}")
}

fn describe(message: Decoded, source_is_known: bool) -> String {
    match message {
        Decoded::User(kind, Envelope { context, source, tag }) => {
            let kind = match kind {
                SendKind::Plain => "plain send",
                SendKind::Sync => "SYNC_SEND",
                SendKind::Rts => "RTS",
            };
            let source = if source_is_known { source.to_string() } else { "in the CQ data".to_owned() };
            format!("{kind}, context {context}, source {source}, tag {tag}")
        }
        Decoded::Internal { kind, peer, transfer } => {
            let kind = match kind {
                InternalKind::SyncAck => "SYNC_ACK",
                InternalKind::Cts => "CTS",
                InternalKind::Data => "DATA",
                InternalKind::Control => "control",
            };
            format!("{kind}, peer {peer}, transfer {transfer}")
        }
    }
}

fn message_lines(layout: Layout, message: Decoded) -> Result<[(&'static str, String); 2]> {
    Ok([("message", describe(message, true)), ("bits", hex(encode(layout, message)?))])
}

fn receive_lines(layout: Layout, receive: Receive) -> Result<[(&'static str, String); 3]> {
    let pattern = pattern_of(layout, receive)?;
    let source = receive.source.map_or("any".to_owned(), |source| source.to_string());
    let tag = receive.tag.map_or("any".to_owned(), |tag| tag.to_string());
    let text = format!("context {}, source {source}, tag {tag}", receive.context);
    Ok([("receive", text), ("bits", hex(pattern.bits)), ("ignore", hex(pattern.ignore))])
}
