//! A key that matches a pattern has one normal form, which leads to the same row and which a purge
//! finds.

#![no_main]

use throughline::config::Segment;
use throughline::glob;
use throughline::mapping::key_type::KeyType;
use throughline::mapping::pattern::Pattern;

fn key_type(choice: u8) -> KeyType {
    match choice % 8 {
        0 => KeyType::Integer { max: i64::MAX },
        1 => KeyType::Integer { max: i16::MAX.into() },
        2 => KeyType::Text { max_chars: None },
        3 => KeyType::Text { max_chars: Some(3) },
        4 => KeyType::Uuid,
        5 => KeyType::Date,
        6 => KeyType::Boolean,
        _ => KeyType::Enum(vec!["a".into(), "a:b".into()]),
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [count, first, second, third, key @ ..] = input else { return };
    let columns = &[*first, *second, *third][..=usize::from(count % 3)];
    let mut segments = vec![Segment::Literal("[".into())];
    for choice in columns {
        let literal = [":", "-", "::", "*", "0", "é"][usize::from(choice / 8 % 6)];
        segments.extend([Segment::Column("c".into()), Segment::Literal(literal.into())]);
    }
    if *count < 128 {
        segments.pop();
    }
    let pattern = Pattern::new(&segments, columns.iter().copied().map(key_type));
    let Some(normal) = pattern.normalise(key) else { return };
    let values = pattern.values(key).unwrap();
    assert_eq!(pattern.normalise(&normal).as_ref(), Some(&normal));
    assert_eq!(pattern.values(&normal).as_ref(), Some(&values));
    assert_eq!(pattern.render(&values).as_deref(), Some(&*normal));
    assert!(glob::matches(pattern.glob().as_bytes(), &normal));
});
