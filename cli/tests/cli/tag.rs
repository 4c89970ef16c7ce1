use crate::support::ofi_mtl;

fn field(output: &str, label: &str) -> String {
    output.lines().find_map(|line| line.strip_prefix(label)).expect(output).trim().to_owned()
}

#[test]
fn what_is_encoded_decodes_to_the_same() {
    for (message, meaning) in [
        ("5,1,-7 --kind SYNC", "SYNC_SEND, context 5, source 1, tag -7"),
        ("0x10,99 --kind cts", "CTS, peer 16, transfer 99"),
    ] {
        let bits = field(&ofi_mtl(&format!("tag encode {message} --width 48")).success(), "bits");
        assert_eq!(field(&ofi_mtl(&format!("tag decode {bits} --width 48")).success(), "message"), meaning);
    }
    for receive in ["2,ANY,7", "2,1,any", "2,any,any", "2,1,-7"] {
        let mask = ofi_mtl(&format!("tag mask {receive}")).success();
        let (bits, ignore) = (field(&mask, "bits"), field(&mask, "ignore"));
        assert_eq!(ofi_mtl(&format!("tag decode {bits} --ignore {ignore}")).success(), mask);
    }
}

#[test]
fn a_verdict_comes_with_its_reason() {
    for (arguments, status, verdict) in [
        ("0,any,7 --send 0,3,7 --kind rts", 0, "match: the context is equal, the source is taken by `any`"),
        ("0,any,any --send 0,3,-5", 1, "no match: `any` takes only tags from zero up"),
        ("1,3,7 --send 0,3,8", 1, "no match: the receive wants context 1, not 0; the receive wants tag 7"),
        ("0,2,7 --send 0,3,7 --layout source-in-data", 1, "no match: the receive wants source 2, not 3"),
        ("0,any,any --send 0,0 --kind sync-ack", 1, "no match: a user's receive never"),
    ] {
        let ended = ofi_mtl(&format!("tag match --receive {arguments}"));
        assert!(
            ended.status == Some(status) && field(&ended.stdout, "verdict").starts_with(verdict),
            "{ended:?}"
        );
    }
}

#[test]
fn bad_values_are_refused_with_the_limit() {
    ofi_mtl("tag encode 0,0,40000 --tag-bits 16").failure(1, "-32768 to 32767");
    ofi_mtl("tag encode 0,0,4294967296").failure(1, "out of range");
    ofi_mtl("tag encode 0,any,1").failure(1, "\"any\" is no source");
    ofi_mtl("tag mask 0,1").failure(1, "CONTEXT,SOURCE,TAG");
    ofi_mtl("tag decode 0 --ignore 1").failure(1, "no user's receive");
    ofi_mtl("tag decode 0 --width 40").failure(1, "48 to 64");
}
