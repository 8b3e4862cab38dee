//! The Lua scripts, and the names of what the proxy keeps in Redis.

use std::ops::Range;
use std::sync::LazyLock;

use crate::config::RedisConfig;
use crate::mapping::map::Key;
use crate::mapping::ops::Value;
use crate::redis::cluster::Node;
use crate::redis::{Call, Script};
use crate::sabotage;

/// Lua unpacks at most 8,000 values at once, and a key may need two.
pub const MAX_KEYS: usize = 3000;

/// Redis serves nobody else while a script stores, so one call carries about this much at most.
const MAX_CALL_BYTES: usize = 4 << 20;

/// Divides keys among calls, given the size of the copy that goes with each.
pub fn split_into_calls(sizes: impl Iterator<Item = usize>) -> Vec<Range<usize>> {
    let (mut calls, mut bytes) = (Vec::<Range<usize>>::new(), 0);
    for (place, size) in sizes.enumerate() {
        bytes += size;
        match calls.last_mut() {
            Some(call) if call.len() < MAX_KEYS && bytes <= MAX_CALL_BYTES => call.end += 1,
            _ => {
                calls.push(place..place + 1);
                bytes = size;
            }
        }
    }
    calls
}

/// Declares scripts by their files in the `lua` folder beside the caller: a name, flags, and the
/// files that go between the prelude and the script.
macro_rules! scripts {
    ($($script:ident = $name:literal, $flags:literal $(, $extra:literal)*;)*) => {$(
        pub static $script: std::sync::LazyLock<$crate::redis::Script> = std::sync::LazyLock::new(|| {
            let source = concat!(
                $(include_str!(concat!("lua/", $extra, ".lua")),)*
                include_str!(concat!("lua/", $name, ".lua")),
            );
            $crate::store::scripts::script($name, $flags, source)
        });
    )*};
}
pub(crate) use scripts;

pub fn script(name: &'static str, flags: &str, source: &str) -> Script {
    without_prelude(name, flags, &[include_str!("lua/prelude.lua"), source].concat())
}

pub fn without_prelude(name: &'static str, flags: &str, source: &str) -> Script {
    let source = sabotage::script(source);
    let more = if flags.is_empty() { " flags=" } else { "," };
    let adapter = include_str!("lua/cluster.lua");
    let clustered = format!("#!lua{flags}{more}allow-cross-slot-keys\n{adapter}{source}");
    Script::new(name, format!("#!lua{flags}\n{source}"), clustered)
}

#[derive(Clone, Debug)]
pub struct Names {
    pub prefix: String,
    /// What follows the prefix in each key: on a Cluster, a hash tag of the node's.
    pub tag: String,
    pub trust: String,
    pub guards: String,
    pub absent: String,
    pub owned: String,
    pub ledger: String,
    pub channel: String,
    /// As `Script::call` takes it.
    lenient: Option<bool>,
}

impl Names {
    pub fn new(config: &RedisConfig) -> Self {
        let prefix = &config.key_prefix;
        // Channels, unlike keys, are common to all databases.
        Self::tagged(prefix, "", format!("{prefix}changes:{}", config.url.database), None)
    }

    /// The names on one node of a Cluster. Its messages reach every node, so it has its own channel.
    pub fn on(&self, node: &Node) -> Self {
        let channel = format!("{}:{}", self.channel, node.report.id);
        Self::tagged(
            &self.prefix,
            &format!("{{{}}}", node.tag),
            channel,
            self.lenient.or(Some(false)),
        )
    }

    /// Under these names, dropping a key that another node serves is no error.
    pub fn lenient(&self) -> Self {
        Self { lenient: Some(true), ..self.clone() }
    }

    fn tagged(prefix: &str, tag: &str, channel: String, lenient: Option<bool>) -> Self {
        Self {
            prefix: prefix.to_owned(),
            tag: tag.to_owned(),
            trust: format!("{prefix}{tag}trust"),
            guards: format!("{prefix}{tag}guards"),
            absent: format!("{prefix}{tag}absent"),
            owned: format!("{prefix}{tag}owned"),
            ledger: format!("{prefix}{tag}ledger"),
            channel,
            lenient,
        }
    }

    /// The write-behind queue's keys, in the order that its scripts expect.
    pub fn queue_keys(&self) -> [String; 5] {
        ["state", "pending", "order", "tickets", "rejected"]
            .map(|name| format!("{}{}behind:{name}", self.prefix, self.tag))
    }

    /// Starts a call with the keys and the argument that every script takes.
    pub fn call(&self, script: &'static Script) -> Call {
        let mut call = self.call_without_prelude(script);
        call.key(&self.trust).key(&self.guards).key(&self.absent);
        call
    }

    pub fn call_without_prelude(&self, script: &'static Script) -> Call {
        let mut call = script.call(self.lenient);
        call.arg(&self.channel);
        call
    }
}

/// A value, or a row's absence, and when its copy must go, by Redis's clock.
pub struct Copy<'a> {
    pub value: Option<&'a Value>,
    pub deadline_ms: i64,
}

/// Appends the keys, and their copies in the form that prelude.lua describes.
pub fn push_copies(call: &mut Call, copies: Vec<(&Key, Option<Copy>)>) {
    let shape = |(_, copy): &(_, Option<Copy>)| match copy.as_ref().map(|copy| copy.value) {
        None => b'x',
        Some(None) => b'a',
        Some(Some(Value::String(_))) => b's',
        Some(Some(Value::Hash(_))) => b'h',
    };
    call.arg(copies.iter().map(shape).collect::<Vec<_>>());
    for (key, copy) in copies {
        call.key(&key.name);
        let Some(Copy { value, deadline_ms }) = copy else { continue };
        call.number(deadline_ms);
        match value {
            None => {}
            Some(Value::String(string)) => _ = call.arg(string),
            Some(Value::Hash(fields)) => {
                call.number(fields.len() * 2);
                fields.iter().for_each(|(name, value)| _ = call.arg(name).arg(value));
            }
        }
    }
}

/// Sixteen characters that no other token, epoch or follower has.
pub fn new_token() -> String {
    // fastrand seeds itself from the clock and the thread, which two containers could share.
    static SALT: LazyLock<u64> = LazyLock::new(|| {
        std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), std::process::id())
    });
    format!("{:016x}", fastrand::u64(..) ^ *SALT)
}
