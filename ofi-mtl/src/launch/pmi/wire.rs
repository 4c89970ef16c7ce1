//! PMI-1's text, as pure functions over bytes.

use crate::launch::MAX_VALUE;

/// The longest line that either side accepts.
pub(super) const MAX_LINE: usize = 4096;
/// Bytes per piece of a value. In hex, with its request around it, a piece fits Slurm's 1,024-byte line.
const PIECE: usize = 400;

/// One request or reply.
#[derive(Debug, PartialEq)]
pub(super) struct Line(String);

/// What arrived is not PMI-1: too long, or not text.
#[derive(Debug, PartialEq)]
pub(super) struct Malformed;

impl Line {
    /// Removes the first line from `input`, once all of it has arrived.
    pub(super) fn take(input: &mut Vec<u8>) -> Result<Option<Self>, Malformed> {
        let Some(end) = input.iter().take(MAX_LINE).position(|&byte| byte == b'\n') else {
            return if input.len() < MAX_LINE { Ok(None) } else { Err(Malformed) };
        };
        String::from_utf8(input.drain(..=end).collect()).map(|text| Some(Self(text))).map_err(|_| Malformed)
    }

    pub(super) fn text(&self) -> &str {
        self.0.trim()
    }

    pub(super) fn field(&self, name: &str) -> Option<&str> {
        self.0.split_ascii_whitespace().find_map(|field| field.strip_prefix(name)?.strip_prefix('='))
    }

    pub(super) fn number(&self, name: &str) -> Option<u32> {
        self.field(name)?.parse().ok()
    }

    pub(super) fn succeeded(&self) -> bool {
        self.field("rc").is_none_or(|code| code == "0")
    }
}

/// Splits a value into pieces of the form `LENGTH:HEX`, where the length is that of the whole.
pub(super) fn pieces(value: &[u8]) -> impl Iterator<Item = String> {
    let empty = value.is_empty().then_some(value);
    value.chunks(PIECE).chain(empty).map(|piece| format!("{}:{}", value.len(), hex::encode(piece)))
}

/// Appends the next piece to `value`, and says whether that made it whole.
pub(super) fn append_piece(value: &mut Vec<u8>, piece: &str) -> Result<bool, Malformed> {
    let (length, digits) = piece.split_once(':').ok_or(Malformed)?;
    let length = length.parse().ok().filter(|&length| length <= MAX_VALUE).ok_or(Malformed)?;
    let missing = usize::checked_sub(length, value.len()).ok_or(Malformed)?;
    if digits.len() != 2 * missing.min(PIECE) {
        return Err(Malformed);
    }
    value.extend(hex::decode(digits).map_err(|_| Malformed)?);
    Ok(value.len() == length)
}

/// Counts the ranks on `rank`'s host, given `(vector,(FIRST HOST,HOSTS,RANKS ON EACH),...)`.
/// The blocks repeat until `size` ranks are placed.
pub(super) fn ranks_on_host(mapping: &str, rank: u32, size: u32) -> Option<u32> {
    let blocks = mapping.strip_prefix("(vector,(")?.strip_suffix("))")?.split("),(").map(|block| {
        let numbers: Option<Vec<u128>> =
            block.split(',').map(|text| text.parse::<u32>().ok().map(u128::from)).collect();
        <[u128; 3]>::try_from(numbers?).ok()
    });
    let blocks: Vec<_> = blocks.collect::<Option<_>>()?;
    let period: u128 = blocks.iter().map(|[_, hosts, each]| hosts * each).sum();

    let mut place = u128::from(rank).checked_rem(period)?;
    let host = blocks.iter().find_map(|&[first, hosts, each]| {
        let found = (place < hosts * each).then(|| first + place / each);
        place = place.saturating_sub(hosts * each);
        found
    })?;
    let among_first = |mut ranks: u128| {
        let mut count = 0;
        for &[first, hosts, each] in &blocks {
            if (first..first + hosts).contains(&host) {
                count += ranks.saturating_sub((host - first) * each).min(each);
            }
            ranks = ranks.saturating_sub(hosts * each);
        }
        count
    };
    let size = u128::from(size);
    (size / period * among_first(period) + among_first(size % period)).try_into().ok()
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::select;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Mostly the protocol's own words, so that the parsers get past their first check.
    fn noise() -> impl Strategy<Value = Vec<u8>> {
        let words: Vec<&str> = "cmd=|rc=|value=|0|1|400|65537|4294967295|-1|:|ff| |\n|=|é|(vector,(|),(|))|,"
            .split('|')
            .collect();
        let word = select(words).prop_map(|word| word.as_bytes().to_vec());
        let part = prop_oneof![30 => word, 2 => vec(any::<u8>(), 0..4), 1 => Just(vec![b'a'; MAX_LINE / 2])];
        vec(part, 0..24).prop_map(|parts| parts.concat())
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 2000,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn any_reply_is_parsed_or_refused_within_bounds(mut input in noise()) {
            let mut value = Vec::new();
            while let Ok(Some(line)) = Line::take(&mut input) {
                prop_assert!(line.text().len() < MAX_LINE);
                let _ = (line.succeeded(), line.number("rc"));
                let text = line.field("value").unwrap_or(line.text());
                let before = value.len();
                let _ = append_piece(&mut value, text);
                prop_assert!(value.len() - before <= text.len() / 2);
                prop_assert!(ranks_on_host(text, 3, 9).is_none_or(|count| (1..=9).contains(&count)));
            }
        }

        #[test]
        fn values_survive_and_a_cut_piece_is_refused(value in vec(any::<u8>(), 0..3 * PIECE)) {
            let mut received = Vec::new();
            for piece in pieces(&value) {
                prop_assert_eq!(append_piece(&mut received.clone(), &piece[..piece.len() - 2]), Err(Malformed));
                let whole = append_piece(&mut received, &piece);
                prop_assert_eq!(whole, Ok(received.len() == value.len()));
            }
            prop_assert_eq!(received, value);
        }

        #[test]
        fn mappings_agree_with_placing_each_rank(
            blocks in vec((0..4u32, 1..4u32, 1..4u32), 1..4),
            (size, rank) in (1..60u32).prop_flat_map(|size| (Just(size), 0..size)),
        ) {
            let hosts: Vec<u32> = blocks
                .iter()
                .flat_map(|&(first, hosts, each)| (0..hosts * each).map(move |place| first + place / each))
                .cycle()
                .take(size as usize)
                .collect();
            let expected = hosts.iter().filter(|&&host| host == hosts[rank as usize]).count() as u32;
            let text: String = blocks.iter().map(|(a, b, c)| format!(",({a},{b},{c})")).collect();
            prop_assert_eq!(ranks_on_host(&format!("(vector{text})"), rank, size), Some(expected));
        }
    }

    #[test]
    fn extreme_mappings_neither_overflow_nor_divide_by_zero() {
        let max = u32::MAX;
        let block = format!("({max},{max},{max})");
        assert_eq!(ranks_on_host(&format!("(vector,{block},{block})"), max - 1, max), Some(max));
        assert_eq!(ranks_on_host("(vector,(0,1,0))", 0, 2), None);
    }
}
