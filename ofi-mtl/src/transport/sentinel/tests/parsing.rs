//! Damaged addresses and greetings. Nothing here connects to what they name.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::transport::sentinel::wire::{Address, Identity, MAX_NOTICE, Notice, take_greeting};

fn damage(mut bytes: Vec<u8>, changes: &[(usize, u8)], cut: usize) -> Vec<u8> {
    let len = bytes.len();
    changes.iter().for_each(|&(at, byte)| bytes[at % len] = byte);
    bytes.truncate(cut);
    bytes
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn an_address_is_read_exactly_or_refused(changes in vec(any::<(usize, u8)>(), 0..4), cut in 0..400usize) {
        let listeners = vec![([127, 0, 0, 1], 7).into(); 2];
        let good = Address { identity: Identity::new().unwrap(), listeners }.encode();
        let bytes = damage(good.clone(), &changes, cut);
        match Address::decode(&bytes) {
            Some(address) => prop_assert_eq!(address.encode(), bytes),
            None => prop_assert_ne!(bytes, good),
        }
    }

    #[test]
    fn a_greeting_is_read_exactly_or_left_alone(changes in vec(any::<(usize, u8)>(), 0..4), cut in 0..100usize) {
        let instance = [3; 16];
        let bytes = damage(Notice { version: 5, bytes: vec![9; 12] }.greeting(instance), &changes, cut);
        let mut rest = bytes.clone();
        match take_greeting(&mut rest, &instance) {
            Ok(Some(notice)) => {
                prop_assert!(notice.bytes.len() <= MAX_NOTICE);
                prop_assert_eq!([notice.greeting(instance), rest].concat(), bytes);
            }
            _ => prop_assert_eq!(rest, bytes),
        }
    }
}
