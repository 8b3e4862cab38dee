//! Decodes the row messages of pgoutput's protocol version 1.

use bytes::Buf;

const IN_IDENTITY: u8 = 1;

#[derive(Debug, PartialEq, Eq)]
pub enum Message<'a> {
    Relation {
        oid: u32,
        /// The name of each column that is in the replica identity, so that old rows hold it.
        columns: Vec<Option<&'a [u8]>>,
    },
    /// An insert has only `new`, and a delete only `old`. An update has `old` if the table's
    /// replica identity is FULL, or if it changed a column of the identity.
    Change {
        oid: u32,
        old: Option<Vec<Cell<'a>>>,
        new: Option<Vec<Cell<'a>>>,
    },
    Truncate(Vec<u32>),
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cell<'a> {
    Null,
    /// A large value that the update left alone, and that was not sent again.
    Unchanged,
    Text(&'a [u8]),
}

/// `None` for a malformed message.
pub fn parse(mut bytes: &[u8]) -> Option<Message<'_>> {
    let input = &mut bytes;
    Some(match input.try_get_u8().ok()? {
        b'R' => {
            let oid = input.try_get_u32().ok()?;
            let (_schema, _table, _identity) =
                (c_string(input)?, c_string(input)?, input.split_off_first()?);
            let count = input.try_get_u16().ok()?;
            let column = |_| {
                let (flags, name) = (input.split_off_first()?, c_string(input)?);
                let _type_and_modifier = input.split_off(..8)?;
                Some((flags & IN_IDENTITY != 0).then_some(name))
            };
            Message::Relation { oid, columns: (0..count).map(column).collect::<Option<_>>()? }
        }
        b'I' | b'U' | b'D' => {
            let oid = input.try_get_u32().ok()?;
            let (mut old, mut new) = (None, None);
            while let Some(tag) = input.split_off_first() {
                match tag {
                    b'K' | b'O' => old = Some(tuple(input)?),
                    b'N' => new = Some(tuple(input)?),
                    _ => return None,
                }
            }
            old.as_ref().or(new.as_ref())?;
            Message::Change { oid, old, new }
        }
        b'T' => {
            let (count, _options) = (input.try_get_u32().ok()?, input.split_off_first()?);
            Message::Truncate((0..count).map(|_| input.try_get_u32().ok()).collect::<Option<_>>()?)
        }
        _ => Message::Other,
    })
}

fn tuple<'a>(input: &mut &'a [u8]) -> Option<Vec<Cell<'a>>> {
    let count = input.try_get_u16().ok()?;
    let cell = |_| match input.split_off_first()? {
        b'n' => Some(Cell::Null),
        b'u' => Some(Cell::Unchanged),
        b't' => {
            let len = input.try_get_u32().ok()?;
            input.split_off(..len as usize).map(Cell::Text)
        }
        _ => None,
    };
    (0..count).map(cell).collect()
}

fn c_string<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let len = memchr::memchr(0, input)?;
    input.split_off(..=len).map(|string| &string[..len])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_update_of_the_key_has_both_rows_and_is_malformed_if_cut_inside_one() {
        let update = b"U\0\0\0\x07K\0\x02t\0\0\0\x011nN\0\x02t\0\0\0\x012u";
        let (old, new) =
            (vec![Cell::Text(b"1"), Cell::Null], vec![Cell::Text(b"2"), Cell::Unchanged]);
        assert_eq!(parse(update), Some(Message::Change { oid: 7, old: Some(old), new: Some(new) }));
        assert_eq!(parse(&update[..update.len() - 1]), None);
    }
}
