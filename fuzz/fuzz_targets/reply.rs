//! The reply scanner finds the same end however the bytes are split, and the end of any reply that
//! redis-protocol can both read and write.

#![no_main]

use bytes::Bytes;
use redis_protocol::resp3::types::Resp3Frame;
use redis_protocol::resp3::{decode, encode};
use throughline::resp::{Frame, ProtocolError, ReplyScanner, elements};

fn scan(bytes: &[u8], piece: usize) -> Result<Option<usize>, ProtocolError> {
    let mut scanner = ReplyScanner::default();
    let arrivals = (0..bytes.len()).step_by(piece).chain([bytes.len()]);
    arrivals.map(|arrived| scanner.scan(&bytes[..arrived])).find_map(Result::transpose).transpose()
}

/// The oracle is lax and overflows its stack on deep nesting, so it vouches only for short replies
/// that it writes back byte for byte.
fn canonical_len(bytes: &[u8]) -> Option<usize> {
    let bare_return = |pair: &[u8]| pair[0] == b'\r' && pair[1] != b'\n';
    // It allocates what a header declares, has no hash for some map keys and set members, and takes
    // HELLO and streamed chunks, which no server sends, for replies.
    let large_number = |run: &[u8]| run.iter().all(u8::is_ascii_digit);
    if bytes.len() > 512
        || bytes.windows(2).any(bare_return)
        || bytes.windows(4).any(large_number)
        || bytes.iter().any(|byte| b"%~|H;".contains(byte))
    {
        return None;
    }
    let (frame, len) = decode::complete::decode(bytes).ok()??;
    let mut written = vec![0; frame.encode_len(false)];
    encode::complete::encode(&mut written, &frame, false).ok()?;
    (written == bytes[..len]).then_some(len)
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [piece, bytes @ ..] = input else { return };
    let whole = scan(bytes, usize::MAX);
    assert_eq!(scan(bytes, usize::from(*piece) + 1), whole);
    if let Some(len) = canonical_len(bytes) {
        assert_eq!(whole, Ok(Some(len)));
    }
    if Frame::parse(&Bytes::copy_from_slice(bytes)).is_ok() {
        assert!(matches!(whole, Ok(Some(_))));
    }
    if let Some(children) = elements(bytes) {
        assert!(bytes[..whole.unwrap().unwrap()].ends_with(&children.concat()));
    }
});
