//! Any arguments to a command on a mapped key give exactly one reply, or an error and nothing else.

#![no_main]

use bytes::Bytes;
use throughline::mapping::ops::{Keys, Op, Value};
use throughline::resp::{Command, Protocol, ReplyScanner, Writer, parse_integer};

struct OneKey(Option<Value>);

impl Keys for OneKey {
    fn now_ms(&self) -> i64 {
        1_800_000_000_000
    }

    fn value(&self, _: usize) -> Option<&Value> {
        self.0.as_ref()
    }

    fn expires_at(&self, _: usize) -> Option<i64> {
        Some(i64::MAX)
    }

    fn identity(&self, _: usize) -> usize {
        0
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [op, choice, line @ ..] = input else { return };
    let op = &Op::all()[usize::from(*op) % Op::all().len()];
    // The first word stands for the command's name, so it is free to be the stored value.
    let words: Vec<_> = line.split(|&byte| byte == b' ').collect();
    // These are allowed half a gigabyte, which would slow the search to a crawl.
    let large = |word: &&[u8]| {
        parse_integer(word).is_some_and(|number| (9_999..1 << 29).contains(&number.unsigned_abs()))
    };
    if !op.arity_fits(words.len())
        || matches!(op.name, "setrange" | "hrandfield") && words.iter().any(large)
    {
        return;
    }
    let stored = Bytes::copy_from_slice(words[0]);
    let key = OneKey(match choice % 3 {
        0 => None,
        1 => Some(Value::String(stored)),
        _ => Some(Value::Hash(vec![("a".into(), stored.clone()), (stored, "1".into())])),
    });
    let protocol = if *choice < 128 { Protocol::Resp2 } else { Protocol::Resp3 };
    let mut reply = Vec::new();
    match op.run(Command::new(&words).args(), &key, &mut Writer::new(&mut reply, protocol)) {
        Ok(edits) => {
            assert_eq!(ReplyScanner::default().scan(&reply), Ok(Some(reply.len())));
            assert!(edits.iter().all(|(nth, _)| *nth < op.key_positions(words.len()).len()));
        }
        Err(_) => assert_eq!(reply, b""),
    }
});
