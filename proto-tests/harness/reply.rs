//! RESP2 and RESP3 replies, parsed apart from the proxy's own scanner.

use std::collections::BTreeMap;
use std::fmt;

use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt};

/// One reply. It equals a string if it is that status or bulk string, and an integer likewise.
#[derive(Clone, PartialEq, Eq)]
pub struct Reply {
    /// The bytes as they crossed the wire.
    pub raw: Vec<u8>,
    /// The content of a scalar; `None` for a null or an aggregate.
    pub payload: Option<Vec<u8>>,
    /// The members of an aggregate; a map's keys and values alternate.
    pub items: Vec<Reply>,
}

impl Reply {
    /// `None` if the stream ends first.
    pub async fn read(stream: &mut (impl AsyncBufRead + Unpin)) -> Option<Self> {
        let mut raw = Vec::new();
        stream.read_until(b'\n', &mut raw).await.ok()?;
        let (&kind, line) = raw.strip_suffix(b"\r\n")?.split_first()?;
        let line = line.to_vec();
        let length = str::from_utf8(&line).ok().and_then(|digits| digits.parse::<usize>().ok());
        let mut reply = Self { raw, payload: None, items: Vec::new() };
        match (kind, length) {
            (b'+' | b'-' | b':' | b',' | b'#' | b'(', _) => reply.payload = Some(line),
            (b'$' | b'=' | b'!', Some(length)) => {
                let mut payload = vec![0; length + 2];
                stream.read_exact(&mut payload).await.ok()?;
                reply.raw.extend(&payload);
                assert_eq!(
                    payload.split_off(length),
                    b"\r\n",
                    "a bulk string's length is wrong: {reply:?}"
                );
                reply.payload = Some(payload);
            }
            (b'*' | b'~' | b'>' | b'%' | b'|', Some(length)) => {
                for _ in 0..if matches!(kind, b'%' | b'|') { length * 2 } else { length } {
                    let item = Box::pin(Self::read(stream)).await?;
                    reply.raw.extend(&item.raw);
                    reply.items.push(item);
                }
            }
            _ => assert!(reply.is_nil(), "not RESP: {reply:?}"),
        }
        Some(reply)
    }

    /// The type byte, such as `b'%'`.
    pub fn kind(&self) -> u8 {
        self.raw[0]
    }

    pub fn is_nil(&self) -> bool {
        matches!(&self.raw[..], b"$-1\r\n" | b"*-1\r\n" | b"_\r\n")
    }

    pub fn is_error(&self) -> bool {
        matches!(self.kind(), b'-' | b'!')
    }

    /// The content of a scalar that is not an error; `None` for a null.
    #[track_caller]
    pub fn optional(&self) -> Option<String> {
        assert!(
            self.is_nil() || self.payload.is_some() && !self.is_error(),
            "expected a value, got {self:?}"
        );
        self.payload.as_deref().map(|payload| String::from_utf8_lossy(payload).into_owned())
    }

    #[track_caller]
    pub fn text(&self) -> String {
        self.optional().expect("expected a value, got nil")
    }

    #[track_caller]
    pub fn integer(&self) -> i64 {
        assert_eq!(self.kind(), b':', "expected an integer, got {self:?}");
        self.text().parse().unwrap()
    }

    /// The members of an aggregate as text, with `(nil)` for a null.
    #[track_caller]
    pub fn texts(&self) -> Vec<String> {
        assert!(self.payload.is_none() && !self.is_nil(), "expected an aggregate, got {self:?}");
        self.items.iter().map(|item| item.optional().unwrap_or_else(|| "(nil)".into())).collect()
    }

    /// A map, or a flat array of pairs.
    #[track_caller]
    pub fn pairs(&self) -> BTreeMap<String, String> {
        self.texts().chunks(2).map(|pair| (pair[0].clone(), pair[1].clone())).collect()
    }

    #[track_caller]
    pub fn assert_nil(&self) {
        assert!(self.is_nil(), "expected nil, got {self:?}");
    }

    #[track_caller]
    pub fn assert_error(&self, containing: &str) {
        let matches = self.is_error() && String::from_utf8_lossy(&self.raw).contains(containing);
        assert!(matches, "expected an error containing {containing:?}, got {self:?}");
    }

    #[track_caller]
    pub fn assert_raw(&self, expected: impl AsRef<[u8]>) {
        assert_eq!(
            self.raw.escape_ascii().to_string(),
            expected.as_ref().escape_ascii().to_string()
        );
    }
}

impl fmt::Debug for Reply {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "`{}`", self.raw.escape_ascii())
    }
}

impl PartialEq<&str> for Reply {
    fn eq(&self, text: &&str) -> bool {
        matches!(self.kind(), b'+' | b'$') && self.payload.as_deref() == Some(text.as_bytes())
    }
}

impl PartialEq<i64> for Reply {
    fn eq(&self, number: &i64) -> bool {
        self.raw == format!(":{number}\r\n").as_bytes()
    }
}
