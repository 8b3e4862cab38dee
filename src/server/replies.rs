//! Encodes the results of commands on mapped keys.

use crate::engine::Reply;
use crate::resp::Writer;

pub fn write_reply(reply: &Reply, out: &mut Writer) {
    match reply {
        Ok(encoded) => out.raw(encoded),
        Err(failure) => out.error(&failure.line()),
    }
}
