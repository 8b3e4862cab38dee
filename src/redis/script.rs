//! Calls to Lua scripts.
//!
//! Each argument has a name on both sides: Rust says `call.argument("epoch", id)` and Lua reads
//! `argument('epoch')`. Only the values are sent, so debug builds check that the two sides agree.

use std::time::Duration;

use super::error::RedisError;
use super::link::Link;
use crate::resp::{Frame, Protocol, Writer};

pub struct Script {
    name: &'static str,
    single: Source,
    clustered: Source,
    signature: Signature,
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
    /// The names of the arguments so far. `None` if they are not checked.
    names: Option<Vec<&'static str>>,
}

/// A value that can be passed to a script.
pub trait Argument {
    fn write(&self, out: &mut Writer);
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
        let signature = Signature::of(&single);
        Self { name, single: Source::new(&single), clustered: Source::new(&clustered), signature }
    }

    pub fn call(&'static self, lenient: Option<bool>) -> Call {
        let (keys, args) = Default::default();
        let names = cfg!(debug_assertions).then(Vec::new);
        let mut call = Call { script: self, keys, args, lenient, names };
        call.args.push(self.name);
        call
    }
}

impl Call {
    pub fn key(&mut self, key: impl AsRef<[u8]>) -> &mut Self {
        self.keys.push(key.as_ref());
        self
    }

    pub fn keys(&mut self, keys: impl IntoIterator<Item = impl AsRef<[u8]>>) -> &mut Self {
        for key in keys {
            self.key(key);
        }
        self
    }

    pub fn argument(&mut self, name: &'static str, value: impl Argument) -> &mut Self {
        if let Some(names) = &mut self.names {
            names.push(name);
        }
        self.args.push(value);
        self
    }

    /// One argument with a digit for each key, which Lua reads with `is_set`.
    pub fn flags(&mut self, name: &'static str, flags: impl Iterator<Item = bool>) -> &mut Self {
        self.argument(name, flags.map(|flag| b'0' + u8::from(flag)).collect::<Vec<_>>())
    }

    /// An argument with no name, which turns the check off for this call. Prefer `argument`.
    pub fn arg(&mut self, arg: impl AsRef<[u8]>) -> &mut Self {
        self.names = None;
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
        if let Some(names) = &self.names {
            debug_assert_eq!(self.script.signature.check(names), Ok(()), "{}", self.script.name);
        }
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
    fn push(&mut self, value: impl Argument) {
        self.count += 1;
        value.write(&mut Writer::new(&mut self.bytes, Protocol::Resp2));
    }
}

macro_rules! arguments {
    (bytes: $($bytes:ty),*; integers: $($integer:ty),*) => {
        $(impl Argument for $bytes {
            fn write(&self, out: &mut Writer) {
                out.bulk(AsRef::<[u8]>::as_ref(self));
            }
        })*
        $(impl Argument for $integer {
            fn write(&self, out: &mut Writer) {
                out.bulk(itoa::Buffer::new().format(*self).as_bytes());
            }
        })*
    };
}

arguments!(bytes: [u8], Vec<u8>, str, String, bytes::Bytes; integers: i64, u64, u128, usize);

/// `1` or `0`.
impl Argument for bool {
    fn write(&self, out: &mut Writer) {
        out.bulk(if *self { b"1" } else { b"0" });
    }
}

/// In whole milliseconds.
impl Argument for Duration {
    fn write(&self, out: &mut Writer) {
        self.as_millis().write(out);
    }
}

/// `None` is the empty string.
impl<T: Argument> Argument for Option<T> {
    fn write(&self, out: &mut Writer) {
        match self {
            Some(value) => value.write(out),
            None => out.bulk(b""),
        }
    }
}

impl<T: Argument + ?Sized> Argument for &T {
    fn write(&self, out: &mut Writer) {
        T::write(self, out);
    }
}

/// The arguments that a script reads, found in its text.
#[derive(Default)]
struct Signature {
    /// Those read on lines that are not indented. They come first, once each and in this order.
    fixed: Vec<String>,
    /// Those read in loops and functions. One that is read on the same line as another, or on the
    /// next, must directly follow it, and is listed with it.
    repeated: Vec<(String, Option<String>)>,
}

impl Signature {
    fn of(lua: &str) -> Self {
        let (mut signature, mut previous) = (Self::default(), None);
        for line in lua.lines().filter(|line| !line.trim_start().starts_with("--")) {
            if !line.starts_with(' ') || !line.contains("argument('") {
                previous = None;
            }
            for rest in line.split("argument('").skip(1) {
                let name = rest.split('\'').next().unwrap_or_default().to_owned();
                if line.starts_with(' ') {
                    signature.repeated.push((name.clone(), previous.replace(name)));
                } else {
                    signature.fixed.push(name);
                }
            }
        }
        signature
    }

    fn check(&self, given: &[&str]) -> Result<(), String> {
        let (fixed, repeated) = given.split_at(self.fixed.len().min(given.len()));
        if self.fixed != fixed {
            return Err(format!("the script starts with {:?}, not {fixed:?}", self.fixed));
        }
        let mut previous = None;
        for &name in repeated {
            let fits = |(known, follows): &(String, Option<String>)| {
                known == name && (follows.is_none() || follows.as_deref() == previous)
            };
            if !self.repeated.iter().any(fits) {
                return Err(format!("the script does not read '{name}' after {previous:?}"));
            }
            previous = Some(name);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::Signature;

    #[test]
    fn arguments_that_are_missing_unknown_or_out_of_order_are_caught() {
        let signature = Signature::of(
            "local epoch, token = argument('epoch'), argument('token')\n\
             while has_arguments() do\n  set(argument('field'), argument('value'))\nend",
        );
        let fits = |names: &str| signature.check(&names.split(' ').collect::<Vec<_>>()).is_ok();
        assert!(fits("epoch token") && fits("epoch token field value field value"));
        for wrong in ["epoch", "token epoch", "epoch token life", "epoch token value field"] {
            assert!(!fits(wrong), "{wrong}");
        }
    }
}
