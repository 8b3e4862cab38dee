//! The names of the keys and the channel that the proxy keeps in Redis.

use crate::config::RedisConfig;
use crate::redis::cluster::Node;
use crate::redis::{Call, Script};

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

    /// The names on one node of a Cluster. Its messages reach every node, so it has its own
    /// channel.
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
        call.argument("channel", &self.channel);
        call
    }
}
