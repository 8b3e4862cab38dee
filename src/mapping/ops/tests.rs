//! The edits that commands make. The property test compares their replies with a real Redis.

use super::call::{SYNTAX, WRONG_TYPE};
use super::*;
use crate::resp::{Command, Protocol, Writer};

const NOW: i64 = 1_000_000;

/// Every key is this one.
struct OneKey(Option<Value>, Option<i64>);

impl Keys for OneKey {
    fn now_ms(&self) -> i64 {
        NOW
    }

    fn value(&self, _: usize) -> Option<&Value> {
        self.0.as_ref()
    }

    fn expires_at(&self, _: usize) -> Option<i64> {
        self.1
    }

    fn identity(&self, _: usize) -> usize {
        0
    }
}

fn string(text: &'static str) -> OneKey {
    OneKey(Some(Value::String(text.into())), None)
}

/// The reply, with spaces for line breaks, and the edits.
fn run(key: &OneKey, line: &str) -> (String, Vec<Edit>) {
    let command = Command::new(&line.split(' ').collect::<Vec<_>>());
    let (args, mut reply) = (command.args(), Vec::new());
    let op = Op::find(&args[0]).unwrap();
    assert!(op.arity_fits(args.len()));
    match op.run(args, key, &mut Writer::new(&mut reply, Protocol::Resp2)) {
        Ok(edits) => (
            String::from_utf8(reply).unwrap().replace("\r\n", " ").trim_end().to_owned(),
            edits.into_iter().map(|(_, edit)| edit).collect(),
        ),
        Err(error) => {
            assert_eq!(reply, b"", "{line}");
            (error.into_owned(), Vec::new())
        }
    }
}

#[test]
fn string_commands_edit_only_when_their_condition_holds() {
    let set = |value: &'static str, expiry| Some(Edit::Set(value.into(), expiry));
    for (line, reply, edit) in [
        ("set k b nx", "$-1", None),
        ("set k b ifeq 5 px 7", "+OK", set("b", Expiry::At(NOW + 7))),
        ("set k b ifne 5 get", "$1 5", None),
        ("set k b exat 1", "+OK", set("b", Expiry::At(1000))),
        ("set k b ex 1 keepttl", SYNTAX, None),
        ("cas k 5 6", ":1", set("6", Expiry::Never)),
        ("cad k 4", ":0", None),
        ("delex k ifne 4", ":1", Some(Edit::Delete)),
        ("decrby k 7", ":-2", set("-2", Expiry::Keep)),
        ("setrange k 2 x", ":3", set("5\0x", Expiry::Keep)),
        ("del k k", ":1", Some(Edit::Delete)),
        ("expire k -1", ":1", Some(Edit::Delete)),
        ("expire k 1 gt", ":0", None),
        ("getex k ex 1", "$1 5", Some(Edit::Expire(Expiry::At(NOW + 1000)))),
        ("getex k persist", "$1 5", None),
        ("hset k f v", WRONG_TYPE, None),
    ] {
        assert_eq!(run(&string("5"), line), (reply.into(), Vec::from_iter(edit)), "{line}");
    }
}

#[test]
fn a_field_named_twice_is_edited_once() {
    let hash = OneKey(Some(Value::Hash(vec![("a".into(), "1".into())])), None);
    let edit = |name: &'static str, value| vec![Edit::Fields(vec![(name.into(), value)])];
    assert_eq!(run(&hash, "hset k b 1 b 2"), (":1".into(), edit("b", Some("2".into()))));
    assert_eq!(run(&hash, "hdel k a a b"), (":1".into(), edit("a", None)));
    assert_eq!(run(&hash, "hgetdel k fields 2 a a"), ("*2 $1 1 $-1".into(), edit("a", None)));
}

#[test]
fn floats_have_the_digits_of_redis() {
    for (old, step, sum) in [
        ("0.1", "0.2", "0.3"),
        ("1000.1", "0.1", "1000.19999999999999996"),
        ("5.0e3", "0x10", "5016"),
        ("0", "-1e-30", "0"),
        ("-.5", "0", "-0.5"),
    ] {
        let (reply, _) = run(&string(old), &format!("incrbyfloat k {step}"));
        assert_eq!(reply, format!("${} {sum}", sum.len()));
    }
    for bad in ["nan", "1e5000", "1e-5000", "1e99999999", "1_0", "", ".", "1e", "++1"] {
        assert_eq!(run(&string(bad), "incrbyfloat k 1").0, float::NOT_A_FLOAT, "{bad}");
    }
}

#[test]
fn short_commands_cannot_ask_for_unbounded_memory() {
    assert!(run(&string(""), "setrange k 536870912 x").0.contains("maximum allowed size"));
    let hash = OneKey(Some(Value::Hash(vec![("a".into(), "1".into())])), None);
    assert!(run(&hash, "hrandfield k -9999999999").0.contains("out of range"));
    let long = OneKey(Some(Value::String(vec![0; 20_000].into())), None);
    assert!(run(&long, "lcs k k").0.contains("Insufficient memory"));
}

#[test]
fn the_options_of_set_decide_whether_it_is_blind_and_creates_its_key() {
    for (line, blindness, creates) in [
        ("set k v", Blindness::SetsValue, true),
        ("set k v PX 5", Blindness::SetsValueAndExpiry, true),
        ("set k v nx", Blindness::NotBlind, true),
        ("set k v ex 5 xx", Blindness::NotBlind, false),
        ("set k v ifeq w", Blindness::NotBlind, false),
        ("hdel k f", Blindness::NotBlind, false),
        ("get k", Blindness::NotBlind, false),
    ] {
        let command = Command::new(&line.split(' ').collect::<Vec<_>>());
        let args = command.args();
        let op = Op::find(&args[0]).unwrap();
        assert_eq!(op.blindness(args), blindness, "{line}");
        assert_eq!(op.creates_missing_key(args), creates, "{line}");
    }
}
