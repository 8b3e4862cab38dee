//! Finds commands in a client's bytes without copying them.

use std::ops::Index;

use super::inline;
use super::syntax::{ProtocolError, line_end, parse_integer};
use super::writer::command;

/// Redis's own limit on an inline command or a length line.
const MAX_LINE: usize = 64 * 1024;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub max_bulk: usize,
    pub authenticated: bool,
}

/// Where an argument lies, counted from the start of its command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    start: u32,
    end: u32,
}

/// A command's name and arguments, borrowed from its encoded bytes.
#[derive(Clone, Copy, Debug)]
pub struct Args<'a> {
    bytes: &'a [u8],
    spans: &'a [Span],
}

impl<'a> Args<'a> {
    /// `bytes` and `spans` are what [`RequestScanner::scan`] found for one command.
    pub fn new(bytes: &'a [u8], spans: &'a [Span]) -> Self {
        Self { bytes, spans }
    }

    pub fn len(self) -> usize {
        self.spans.len()
    }

    pub fn is_empty(self) -> bool {
        self.spans.is_empty()
    }

    #[inline]
    pub fn get(self, index: usize) -> Option<&'a [u8]> {
        self.spans.get(index).map(|span| self.slice(span))
    }

    pub fn iter(self) -> impl ExactSizeIterator<Item = &'a [u8]> + DoubleEndedIterator + Clone {
        self.spans.iter().map(move |span| self.slice(span))
    }

    /// Whether the argument at `index` is `word`, in any case. Redis compares C strings, so what
    /// follows a NUL does not count.
    pub fn is(self, index: usize, word: &str) -> bool {
        match self.get(index).and_then(|arg| arg.split_at_checked(word.len())) {
            Some((start, [] | [0, ..])) => start.eq_ignore_ascii_case(word.as_bytes()),
            _ => false,
        }
    }

    /// The whole command as RESP.
    pub fn bytes(self) -> &'a [u8] {
        self.bytes
    }

    pub fn to_command(self) -> Command {
        Command { bytes: self.bytes.to_vec(), spans: self.spans.to_vec() }
    }

    #[inline]
    fn slice(self, span: &Span) -> &'a [u8] {
        &self.bytes[span.start as usize..span.end as usize]
    }
}

impl Index<usize> for Args<'_> {
    type Output = [u8];

    #[inline]
    fn index(&self, index: usize) -> &[u8] {
        self.slice(&self.spans[index])
    }
}

/// A command that owns its bytes.
#[derive(Clone, Debug)]
pub struct Command {
    bytes: Vec<u8>,
    spans: Vec<Span>,
}

impl Command {
    pub fn new<A: AsRef<[u8]>>(args: &[A]) -> Self {
        let header = |number: usize| itoa::Buffer::new().format(number).len() + 3;
        let mut at = header(args.len());
        let spans = args.iter().map(|arg| {
            let len = arg.as_ref().len();
            let start = at + header(len);
            at = start + len + 2;
            Span { start: start as u32, end: (start + len) as u32 }
        });
        Self { spans: spans.collect(), bytes: command(args) }
    }

    pub fn args(&self) -> Args<'_> {
        Args::new(&self.bytes, &self.spans)
    }
}

#[derive(Debug)]
pub enum Request {
    /// An array of `len` bytes, whose `args` spans were appended to the caller's list.
    Array {
        len: usize,
        args: usize,
    },
    Inline {
        len: usize,
        command: Command,
    },
    /// A blank line or an empty array, which gets no reply.
    Empty {
        len: usize,
    },
}

/// Scans one command at a time. It resumes where it stopped, so a command that arrives in many
/// pieces is still read once.
#[derive(Debug, Default)]
pub struct RequestScanner {
    position: usize,
    args_left: usize,
    partial: Vec<Span>,
}

impl RequestScanner {
    /// `buffer` starts at the command's first byte, on every call until it is complete.
    #[inline]
    pub fn scan(
        &mut self,
        buffer: &[u8],
        limits: Limits,
        spans: &mut Vec<Span>,
    ) -> Result<Option<Request>, ProtocolError> {
        if self.args_left == 0 {
            match buffer.first() {
                None => return Ok(None),
                Some(b'*') => {}
                Some(_) => return self.scan_inline(buffer),
            }
            let Some((count, next)) = length(buffer, 0, "too big mbulk count string")? else {
                return Ok(None);
            };
            let count = count
                .filter(|&count| count <= i64::from(i32::MAX))
                .ok_or_else(|| ProtocolError::new("invalid multibulk length"))?;
            if count > 10 && !limits.authenticated {
                return Err(ProtocolError::new("unauthenticated multibulk length"));
            }
            if count <= 0 {
                return Ok(Some(Request::Empty { len: next }));
            }
            (self.position, self.args_left) = (next, count as usize);
        }
        let first = spans.len();
        while self.args_left > 0 {
            let Some(span) = bulk(buffer, self.position, limits)? else {
                self.partial.extend(spans.drain(first..));
                return Ok(None);
            };
            spans.push(span);
            self.position = span.end as usize + 2;
            self.args_left -= 1;
        }
        if !self.partial.is_empty() {
            spans.splice(first..first, std::mem::take(&mut self.partial));
        }
        let len = std::mem::take(&mut self.position);
        Ok(Some(Request::Array { len, args: spans.len() - first }))
    }

    fn scan_inline(&mut self, buffer: &[u8]) -> Result<Option<Request>, ProtocolError> {
        let Some(offset) = memchr::memchr(b'\n', &buffer[self.position..]) else {
            self.position = buffer.len();
            if buffer.len() > MAX_LINE {
                return Err(ProtocolError::new("too big inline request"));
            }
            return Ok(None);
        };
        let len = std::mem::take(&mut self.position) + offset + 1;
        let words = inline::split(&buffer[..len])?;
        Ok(Some(match words.is_empty() {
            true => Request::Empty { len },
            false => Request::Inline { len, command: Command::new(&words) },
        }))
    }
}

/// The number on the line at `at`, if it is one, and where the next line starts.
type Length = (Option<i64>, usize);

#[inline(always)]
fn length(buffer: &[u8], at: usize, too_big: &str) -> Result<Option<Length>, ProtocolError> {
    let digit = |byte: u8| i64::from(byte - b'0');
    // Nearly every length has one digit or two.
    match buffer[at..] {
        [b'$' | b'*', ones @ b'0'..=b'9', b'\r', b'\n', ..] => {
            Ok(Some((Some(digit(ones)), at + 4)))
        }
        [b'$' | b'*', tens @ b'1'..=b'9', ones @ b'0'..=b'9', b'\r', b'\n', ..] => {
            Ok(Some((Some(digit(tens) * 10 + digit(ones)), at + 5)))
        }
        _ => any_length(buffer, at, too_big),
    }
}

fn any_length(buffer: &[u8], at: usize, too_big: &str) -> Result<Option<Length>, ProtocolError> {
    match line_end(buffer, at) {
        None if buffer.len() - at > MAX_LINE => Err(ProtocolError::new(too_big)),
        // Redis 7 skips the byte after a CR unseen, but later versions hang up, and a shared
        // connection must carry only what every version reads as we do.
        Some(end) if buffer[end + 1] != b'\n' => Err(ProtocolError::new("invalid CRLF in request")),
        end => Ok(end.map(|end| (buffer.get(at + 1..end).and_then(parse_integer), end + 2))),
    }
}

#[inline]
fn bulk(buffer: &[u8], at: usize, limits: Limits) -> Result<Option<Span>, ProtocolError> {
    let Some((len, start)) = length(buffer, at, "too big bulk count string")? else {
        return Ok(None);
    };
    if buffer[at] != b'$' {
        return Err(ProtocolError(format!("expected '$', got '{}'", char::from(buffer[at]))));
    }
    let len = len
        .and_then(|len| usize::try_from(len).ok())
        .filter(|&len| len <= limits.max_bulk && start + len <= u32::MAX as usize)
        .ok_or_else(|| ProtocolError::new("invalid bulk length"))?;
    if len > 16384 && !limits.authenticated {
        return Err(ProtocolError::new("unauthenticated bulk length"));
    }
    let end = start + len;
    match buffer.get(end..end + 2) {
        None => Ok(None),
        Some(b"\r\n") => Ok(Some(Span { start: start as u32, end: end as u32 })),
        Some(_) => Err(ProtocolError::new("invalid CRLF in request")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMITS: Limits = Limits { max_bulk: 1 << 20, authenticated: true };

    #[test]
    fn a_command_reads_the_same_a_byte_at_a_time() {
        let command = Command::new(&["SET", "", "a\r\nlonger value"]);
        let bytes = command.args().bytes();
        let (mut scanner, mut spans) = (RequestScanner::default(), Vec::new());
        for len in 0..bytes.len() {
            assert!(scanner.scan(&bytes[..len], LIMITS, &mut spans).unwrap().is_none());
        }
        let found = scanner.scan(bytes, LIMITS, &mut spans).unwrap();
        assert!(matches!(found, Some(Request::Array { len, args: 3 }) if len == bytes.len()));
        assert_eq!(spans, command.spans);
        assert_eq!(&command.args()[2], b"a\r\nlonger value");
    }

    #[test]
    fn bad_lengths_get_the_messages_of_redis() {
        let guest = Limits { authenticated: false, ..LIMITS };
        for (bytes, limits, cause) in [
            ("*3000000000\r\n", LIMITS, "invalid multibulk length"),
            ("*1\r\n$-1\r\n", LIMITS, "invalid bulk length"),
            ("*1\r\n$2000000\r\n", LIMITS, "invalid bulk length"),
            ("*1\r\nfoo\r\n", LIMITS, "expected '$', got 'f'"),
            ("*11\r\n", guest, "unauthenticated multibulk length"),
            ("*1\r\n$16385\r\n", guest, "unauthenticated bulk length"),
        ] {
            let result = RequestScanner::default().scan(bytes.as_bytes(), limits, &mut Vec::new());
            assert_eq!(result.unwrap_err().0, cause);
        }
    }
}
