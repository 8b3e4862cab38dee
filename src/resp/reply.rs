//! Finds where Redis's replies end, without decoding them.

use super::syntax::{ProtocolError, line_end, parse_integer};

/// Scans one reply at a time, resumably. It counts the values still owed instead of recursing, so
/// nesting costs no memory.
#[derive(Debug, Default)]
pub struct ReplyScanner {
    position: usize,
    owed: u64,
}

impl ReplyScanner {
    /// The length of the reply at the start of `buffer`, once all of it is there.
    #[inline]
    pub fn scan(&mut self, buffer: &[u8]) -> Result<Option<usize>, ProtocolError> {
        self.owed = self.owed.max(1);
        while self.owed > 0 {
            let Some(header) = Header::read(buffer, self.position)? else {
                return Ok(None);
            };
            self.position = header.next;
            self.owed = (self.owed - 1).saturating_add(header.children);
        }
        Ok(Some(std::mem::take(&mut self.position)))
    }
}

/// One value, less its children.
pub(super) struct Header {
    pub kind: u8,
    /// A string's content, or the text of any other line. `None` for RESP2's two nulls.
    pub content: Option<std::ops::Range<usize>>,
    pub children: u64,
    pub next: usize,
}

impl Header {
    #[inline(always)]
    pub fn read(buffer: &[u8], at: usize) -> Result<Option<Self>, ProtocolError> {
        let Some(end) = line_end(buffer, at + 1) else {
            return Ok(None);
        };
        let kind = buffer[at];
        let mut header = Self { kind, content: Some(at + 1..end), children: 0, next: end + 2 };
        if matches!(kind, b'+' | b'-' | b':' | b'_' | b',' | b'#' | b'(') {
            return Ok(Some(header));
        }
        match (kind, parse_integer(&buffer[at + 1..end])) {
            (b'$' | b'*', Some(-1)) => header.content = None,
            (b'$' | b'=' | b'!', Some(len @ 0..)) => {
                let content_end = header.next.saturating_add(len as usize);
                header.content = Some(header.next..content_end);
                header.next = content_end.saturating_add(2);
            }
            (b'*' | b'~' | b'>', Some(len @ 0..)) => header.children = len as u64,
            (b'%', Some(pairs @ 0..)) => header.children = pairs as u64 * 2,
            // An attribute is followed by the value that it describes.
            (b'|', Some(pairs @ 0..)) => header.children = pairs as u64 * 2 + 1,
            _ => return Err(ProtocolError::new("the server's reply is not RESP")),
        }
        Ok((header.next <= buffer.len()).then_some(header))
    }
}

/// Among the replies to a transaction's commands, the first error, or else EXEC's reply.
pub fn decisive_reply(mut replies: bytes::Bytes) -> bytes::Bytes {
    loop {
        let len = ReplyScanner::default().scan(&replies).ok().flatten();
        let reply = replies.split_to(len.unwrap_or(replies.len()));
        if reply.starts_with(b"-") || replies.is_empty() {
            return reply;
        }
    }
}

/// The encoded children of an aggregate reply, or `None` for any other reply.
pub fn elements(reply: &[u8]) -> Option<Vec<&[u8]>> {
    let header = Header::read(reply, 0).ok()??;
    if !matches!(header.kind, b'*' | b'~' | b'>' | b'%') || header.content.is_none() {
        return None;
    }
    let mut rest = &reply[header.next..];
    let child = |_| rest.split_off(..ReplyScanner::default().scan(rest).ok()??);
    (0..header.children).map(child).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reply_ends_at_the_same_place_a_byte_at_a_time() {
        let reply = b"|1\r\n+a\r\n:1\r\n%1\r\n$2\r\n\r\n\r\n~3\r\n_\r\n$-1\r\n*0\r\n";
        let mut scanner = ReplyScanner::default();
        for len in 0..reply.len() {
            assert_eq!(scanner.scan(&reply[..len]), Ok(None));
        }
        assert_eq!(scanner.scan(reply), Ok(Some(reply.len())));
    }

    #[test]
    fn deep_nesting_needs_no_stack() {
        let reply = "*1\r\n".repeat(1_000_000) + ":1\r\n";
        assert_eq!(ReplyScanner::default().scan(reply.as_bytes()), Ok(Some(reply.len())));
    }
}
