//! The request scanner reads the same however the bytes are split, and as redis-protocol does.

#![no_main]

use redis_protocol::resp2::decode::decode;
use redis_protocol::resp2::types::OwnedFrame;
use throughline::resp::{Args, Command, Limits, ProtocolError, Request, RequestScanner};

type Words = Vec<Vec<u8>>;

/// The first command's length and words, when `bytes` arrive `piece` at a time.
fn scan(
    bytes: &[u8],
    piece: usize,
    limits: Limits,
) -> Result<Option<(usize, Words)>, ProtocolError> {
    let words = |args: Args| args.iter().map(<[u8]>::to_vec).collect();
    let (mut scanner, mut spans) = (RequestScanner::default(), Vec::new());
    for arrived in (0..bytes.len()).step_by(piece).chain([bytes.len()]) {
        return Ok(Some(match scanner.scan(&bytes[..arrived], limits, &mut spans)? {
            None => continue,
            Some(Request::Empty { len }) => (len, Words::new()),
            Some(Request::Inline { len, command }) => (len, words(command.args())),
            Some(Request::Array { len, .. }) => (len, words(Args::new(bytes, &spans))),
        }));
    }
    Ok(None)
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [choice, bytes @ ..] = input else { return };
    let limits = Limits { max_bulk: 1 << 20, authenticated: choice & 1 == 0 };
    let whole = scan(bytes, usize::MAX, limits);
    assert_eq!(scan(bytes, usize::from(choice >> 1) + 1, limits), whole);

    // The oracle has no inline commands, and is unsafe on input that nothing has bounded.
    if let (Ok(Some((len, words))), [b'*', ..]) = (whole, bytes)
        && !words.is_empty()
    {
        assert_eq!(Command::new(&words).args().bytes(), &bytes[..len]);
        let frame = OwnedFrame::Array(words.into_iter().map(OwnedFrame::BulkString).collect());
        assert_eq!(decode(bytes).unwrap(), Some((frame, len)));
    }
});
