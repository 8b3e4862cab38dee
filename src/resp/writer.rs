//! Encodes replies and commands.

use super::syntax::Protocol;

/// Appends replies to a buffer, in the protocol that the client chose.
pub struct Writer<'a> {
    out: &'a mut Vec<u8>,
    protocol: Protocol,
}

impl<'a> Writer<'a> {
    pub fn new(out: &'a mut Vec<u8>, protocol: Protocol) -> Self {
        Self { out, protocol }
    }

    pub fn ok(&mut self) {
        self.raw(b"+OK\r\n");
    }

    pub fn simple(&mut self, text: &str) {
        self.line(b'+', text);
    }

    /// `text` starts with its code, as in `ERR syntax error`.
    pub fn error(&mut self, text: &str) {
        self.line(b'-', text);
    }

    pub fn integer(&mut self, value: i64) {
        self.header(b':', value);
    }

    #[inline]
    pub fn bulk(&mut self, bytes: &[u8]) {
        self.out.reserve(bytes.len() + 16);
        self.header(b'$', bytes.len());
        self.raw(bytes);
        self.raw(b"\r\n");
    }

    pub fn nil(&mut self) {
        self.raw(match self.protocol {
            Protocol::Resp2 => b"$-1\r\n",
            Protocol::Resp3 => b"_\r\n",
        });
    }

    pub fn nil_array(&mut self) {
        self.raw(match self.protocol {
            Protocol::Resp2 => b"*-1\r\n",
            Protocol::Resp3 => b"_\r\n",
        });
    }

    pub fn array(&mut self, len: usize) {
        self.header(b'*', len);
    }

    pub fn map(&mut self, pairs: usize) {
        match self.protocol {
            Protocol::Resp2 => self.header(b'*', pairs * 2),
            Protocol::Resp3 => self.header(b'%', pairs),
        }
    }

    /// Text meant for people, which redis-cli prints as it is.
    pub fn text(&mut self, text: &str) {
        match self.protocol {
            Protocol::Resp2 => self.bulk(text.as_bytes()),
            Protocol::Resp3 => {
                self.header(b'=', text.len() + 4);
                self.raw(b"txt:");
                self.raw(text.as_bytes());
                self.raw(b"\r\n");
            }
        }
    }

    /// Bytes that are already RESP.
    #[inline]
    pub fn raw(&mut self, bytes: &[u8]) {
        self.out.extend_from_slice(bytes);
    }

    /// How many bytes the buffer holds.
    pub fn written(&self) -> usize {
        self.out.len()
    }

    pub fn protocol(&self) -> Protocol {
        self.protocol
    }

    #[inline]
    pub fn header(&mut self, kind: u8, number: impl itoa::Integer) {
        self.out.push(kind);
        self.raw(itoa::Buffer::new().format(number).as_bytes());
        self.raw(b"\r\n");
    }

    fn line(&mut self, kind: u8, text: &str) {
        // Messages quote keys and values; a line break in one would forge a second reply.
        let one_line = text.bytes().map(|b| if b == b'\r' || b == b'\n' { b' ' } else { b });
        self.out.push(kind);
        self.out.extend(one_line);
        self.raw(b"\r\n");
    }
}

/// Encodes a command as an array of bulk strings.
pub fn command<A: AsRef<[u8]>>(args: &[A]) -> Vec<u8> {
    let mut out = Vec::new();
    let mut writer = Writer::new(&mut out, Protocol::Resp2);
    writer.array(args.len());
    args.iter().for_each(|arg| writer.bulk(arg.as_ref()));
    out
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_cannot_forge_a_second_reply() {
        let mut out = Vec::new();
        Writer::new(&mut out, Protocol::Resp2).error("ERR bad\r\n+OK");
        assert_eq!(out, b"-ERR bad  +OK\r\n");
    }
}
