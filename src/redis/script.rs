//! Calls to Lua scripts.

use super::error::RedisError;
use super::link::Link;
use crate::resp::{Frame, Protocol, Writer};

pub struct Script {
    name: &'static str,
    single: Source,
    clustered: Source,
}

struct Source {
    text: String,
    sha: String,
}

/// A call being put together. The script's name goes first in ARGV, where SLOWLOG shows it.
pub struct Call {
    script: &'static Script,
    keys: Encoded,
    args: Encoded,
    /// `None` on a single server. On a Cluster the keys go in ARGV, and this says whether the script
    /// tolerates keys that belong to another node.
    lenient: Option<bool>,
}

#[derive(Default)]
struct Encoded {
    count: usize,
    bytes: Vec<u8>,
}

impl Source {
    /// Leaves out comments and indentation, since Redis hashes the text each time that it is sent.
    fn new(lua: &str) -> Self {
        let code = lua.lines().map(str::trim).filter(|line| !line.starts_with("--"));
        let text = code.collect::<Vec<_>>().join("\n");
        Self { sha: sha1_smol::Sha1::from(&text).digest().to_string(), text }
    }
}

impl Script {
    pub fn new(name: &'static str, single: String, clustered: String) -> Self {
        Self { name, single: Source::new(&single), clustered: Source::new(&clustered) }
    }

    pub fn call(&'static self, lenient: Option<bool>) -> Call {
        let (keys, args) = Default::default();
        let mut call = Call { script: self, keys, args, lenient };
        call.arg(self.name);
        call
    }
}

impl Call {
    pub fn key(&mut self, key: impl AsRef<[u8]>) -> &mut Self {
        self.keys.push(key.as_ref());
        self
    }

    pub fn arg(&mut self, arg: impl AsRef<[u8]>) -> &mut Self {
        self.args.push(arg.as_ref());
        self
    }

    pub fn number(&mut self, number: impl itoa::Integer) -> &mut Self {
        self.arg(itoa::Buffer::new().format(number))
    }

    pub async fn run(&self, link: &Link) -> Result<Frame, RedisError> {
        match link.exchange(&self.by_digest()).await {
            Err(error) if error.has_code(&["NOSCRIPT"]) => link.exchange(&self.with_text()).await,
            result => result,
        }
    }

    /// The call as an EVALSHA, which fails if Redis has forgotten the script.
    pub fn by_digest(&self) -> Vec<u8> {
        self.encode("EVALSHA", &self.source().sha)
    }

    /// The call as an EVAL, which also puts the script in Redis's cache.
    pub fn with_text(&self) -> Vec<u8> {
        self.encode("EVAL", &self.source().text)
    }

    fn source(&self) -> &Source {
        if self.lenient.is_some() { &self.script.clustered } else { &self.script.single }
    }

    fn encode(&self, command: &str, script: &str) -> Vec<u8> {
        let mut out = Vec::with_capacity(96 + self.keys.bytes.len() + self.args.bytes.len());
        let mut writer = Writer::new(&mut out, Protocol::Resp2);
        let mut digits = itoa::Buffer::new();
        let key_count = digits.format(self.keys.count).as_bytes();
        writer.array(self.lenient.map_or(3, |_| 5) + self.keys.count + self.args.count);
        writer.bulk(command.as_bytes());
        writer.bulk(script.as_bytes());
        if let Some(lenient) = self.lenient {
            writer.bulk(b"0");
            writer.raw(&self.args.bytes);
            writer.raw(&self.keys.bytes);
            writer.bulk(key_count);
            writer.bulk(if lenient { b"1" } else { b"0" });
        } else {
            writer.bulk(key_count);
            writer.raw(&self.keys.bytes);
            writer.raw(&self.args.bytes);
        }
        out
    }
}

impl Encoded {
    fn push(&mut self, bytes: &[u8]) {
        self.count += 1;
        Writer::new(&mut self.bytes, Protocol::Resp2).bulk(bytes);
    }
}
