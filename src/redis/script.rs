//! Calls to Lua scripts.

use super::{Link, RedisError};
use crate::resp::{Frame, Protocol, Writer};

pub struct Script {
    name: &'static str,
    source: String,
    sha: String,
}

/// A call being put together. The script's name goes first in ARGV, where SLOWLOG shows it.
pub struct Call {
    script: &'static Script,
    keys: Encoded,
    args: Encoded,
}

#[derive(Default)]
struct Encoded {
    count: usize,
    bytes: Vec<u8>,
}

impl Script {
    pub fn new(name: &'static str, source: String) -> Self {
        Self { name, sha: sha1_smol::Sha1::from(&source).digest().to_string(), source }
    }

    pub fn call(&'static self) -> Call {
        let mut call = Call { script: self, keys: Encoded::default(), args: Encoded::default() };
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
        match link.exchange(&self.encode("EVALSHA", &self.script.sha)).await {
            // EVAL also puts the script back in Redis's cache.
            Err(error) if error.has_code(&["NOSCRIPT"]) => {
                link.exchange(&self.encode("EVAL", &self.script.source)).await
            }
            result => result,
        }
    }

    fn encode(&self, command: &str, script: &str) -> Vec<u8> {
        let mut out = Vec::with_capacity(96 + self.keys.bytes.len() + self.args.bytes.len());
        let mut writer = Writer::new(&mut out, Protocol::Resp2);
        writer.array(3 + self.keys.count + self.args.count);
        writer.bulk(command.as_bytes());
        writer.bulk(script.as_bytes());
        writer.bulk(itoa::Buffer::new().format(self.keys.count).as_bytes());
        writer.raw(&self.keys.bytes);
        writer.raw(&self.args.bytes);
        out
    }
}

impl Encoded {
    fn push(&mut self, bytes: &[u8]) {
        self.count += 1;
        Writer::new(&mut self.bytes, Protocol::Resp2).bulk(bytes);
    }
}
