//! The pgoutput decoder survives any bytes, and reads back a row that was encoded from them.

#![no_main]

use throughline::follower::pgoutput::{Cell, Message, parse};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    parse(input);

    let cell = |word| match word {
        _ if word == b"n" => Cell::Null,
        _ if word == b"u" => Cell::Unchanged,
        text => Cell::Text(text),
    };
    let cells: Vec<_> = input.split(|&byte| byte == b' ').map(cell).take(1600).collect();
    let mut insert = [&b"I\0\0\0\x07N"[..], &(cells.len() as u16).to_be_bytes()].concat();
    for cell in &cells {
        match cell {
            Cell::Null => insert.push(b'n'),
            Cell::Unchanged => insert.push(b'u'),
            Cell::Text(text) => {
                insert.extend([b"t", &(text.len() as u32).to_be_bytes()[..], text].concat());
            }
        }
    }
    assert_eq!(parse(&insert[..insert.len() - 1]), None);
    assert_eq!(parse(&insert), Some(Message::Change { oid: 7, old: None, new: Some(cells) }));
});
