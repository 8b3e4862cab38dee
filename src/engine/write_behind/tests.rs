//! The formats of a queue entry: what is stored must read back, with each write counted once.

use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;

use super::entry::{QueueEntry, Write};
use super::format::{Format, QueueContext, STAMP};
use super::part::combined_write;
use super::part_ids::PartIds;
use crate::config::Config;
use crate::mapping::key_type::KeyType;
use crate::mapping::map::{BoundShape, Field, Form, Key, Lookup, Map, Relation, Row};
use crate::mapping::pattern::Pattern;
use crate::mapping::shape::RowChange;
use crate::mapping::stats::Stats;
use crate::mapping::table::{Column, Table, oid};

const CONFIG: &str = "[redis]\nurl = 'redis://cache'\n[postgres]\nurl = 'postgres://app@db/shop'\n\
    [[map]]\nkey = 'n:<id>'\ntable = 't'\nmode = 'write-behind'\nstring = 'n'\non_del = 'evict'";

/// The key `n:1` of a map whose value is the integer column `value_column`.
fn key(value_column: &str) -> Key {
    let config = Config::parse(Path::new("t.toml"), CONFIG).unwrap().maps.remove(0);
    let column = |name: &str| Column {
        name: name.into(),
        declared_type: "bigint".into(),
        base_type: "bigint".into(),
        base_oid: oid::INT8,
        modifier: -1,
        enum_labels: None,
        deterministic: true,
        generated: false,
        identity_always: false,
        constrained: false,
        may_select: true,
    };
    let table = Table { columns: vec![column("id"), column(value_column)], ..Table::default() };
    let pattern = Pattern::new(&config.pattern, KeyType::of(&table.columns[0]));
    let fields = vec![Field { column: 1, form: Form::Text }];
    let relation = Arc::new(Relation { table, fields, written: true });
    let map = Map {
        lookup: Arc::new(Lookup { id: 0, relation, key_columns: vec![0], filter: None }),
        placeholder_of: vec![0],
        layout: BoundShape::String(0),
        expires_at: None,
        fingerprint: 1,
        stats: Stats::of(&config.key),
        pattern,
        config,
    };
    Key { map: Arc::new(map), name: "n:1".into() }
}

fn row(value: &'static str) -> Row {
    vec![Some(value.into())]
}

/// Increments the entry's value to `sum`, and returns the entry as Redis would store it.
fn increment(entry: &mut QueueEntry, sum: &'static str, format: Format) -> Bytes {
    let key = key("n");
    let change = RowChange::Assign(vec![(0, Some(sum.into()))]);
    let context = QueueContext { format, clock: 10, fence: 0 };
    entry.write(&key, Write { change, expired: false, increments: true }, &context);
    let mut ids = PartIds::new();
    entry.encode(&key.map, &[b'a'; STAMP], || ids.take()).into()
}

fn stored_increment_from_5_to_7(format: Format) -> Bytes {
    increment(&mut QueueEntry::of(Some(row("5"))), "7", format)
}

fn decode(stored: &Bytes) -> QueueEntry {
    QueueEntry::decode(&key("n"), stored).unwrap()
}

#[test]
fn an_entry_reads_back_in_either_format() {
    for format in [Format::One, Format::Two] {
        let entry = decode(&stored_increment_from_5_to_7(format));
        assert_eq!(entry.row(), Some(&row("7")), "{format:?}");
        assert_eq!(matches!(entry, QueueEntry::Format2(_)), format == Format::Two);
    }
}

#[test]
fn format_1_keeps_the_bytes_that_older_proxies_read() {
    let record = "*8\r\n:1\r\n:0\r\n:0\r\n:1\r\n$1\r\nn\r\n+text\r\n:1\r\n$1\r\n7\r\n";
    assert_eq!(stored_increment_from_5_to_7(Format::One), "a".repeat(2 * STAMP) + record);
}

#[test]
fn a_truncated_entry_or_one_for_other_columns_is_refused() {
    for format in [Format::One, Format::Two] {
        let stored = stored_increment_from_5_to_7(format);
        assert!(QueueEntry::decode(&key("other"), &stored).is_none(), "{format:?}");
        let key = key("n");
        for length in 0..stored.len() {
            assert!(
                QueueEntry::decode(&key, &stored.slice(..length)).is_none(),
                "{format:?} {length}"
            );
        }
    }
}

#[test]
fn format_2_adds_to_what_postgres_has_at_delivery() {
    let entry = decode(&stored_increment_from_5_to_7(Format::Two));
    let write = combined_write(&key("n"), entry.split_for_delivery().0, Some(row("100"))).unwrap();
    assert_eq!(write.cells, Some(vec![(0, Some("102".into()))]));
}

#[test]
fn a_receipt_removes_its_parts_and_a_second_one_changes_nothing() {
    let stored = stored_increment_from_5_to_7(Format::Two);
    let receipt = |value| decode(&stored).receipt(&key("n").map, Some(&row(value)), false);
    let settled = decode(&[stored.to_vec(), receipt("102"), receipt("7")].concat().into());
    assert_eq!(settled.row(), Some(&row("102")));
    assert!(settled.split_for_delivery().0.is_empty());
}

#[test]
fn an_entry_of_format_1_keeps_its_write_when_it_becomes_format_2() {
    let mut entry = decode(&stored_increment_from_5_to_7(Format::One));
    let entry = decode(&increment(&mut entry, "8", Format::Two));
    let write = combined_write(&key("n"), entry.split_for_delivery().0, Some(row("5"))).unwrap();
    assert_eq!(write.cells, Some(vec![(0, Some("8".into()))]));
}
