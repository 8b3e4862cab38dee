//! What the proxy must know of a command, and Redis's reply to COMMAND does not say.

#[derive(Clone, Copy, Debug, Default)]
pub struct Properties {
    /// Whether it may change Redis's users or its commands, so that the proxy reads them again.
    pub changes_rules: bool,
    /// Whether it may add commands to Redis.
    pub adds_commands: bool,
    /// Whether a RESP2 connection with subscriptions may run it.
    pub runs_while_subscribed: bool,
    /// Set if, given no names, it ends every subscription of this kind.
    pub unsubscribes_from: Option<SubscriptionKind>,
    pub pause: Option<PauseChange>,
    /// Whether it empties the selected database and no other.
    pub flushes_selected_database: bool,
    /// Whether it moves an element from its first key to its second, waiting for one if need be.
    pub is_blocking_move: bool,
    /// Whether it reads a value and may renew its life.
    pub reads_and_renews: bool,
    /// Whether replicas send it to acknowledge what they have received.
    pub carries_replica_acks: bool,
    /// Set if it treats each key by itself, so that it can be run as two commands.
    pub per_key: Option<PerKey>,
}

#[derive(Clone, Copy, Debug)]
pub enum SubscriptionKind {
    Channel,
    Pattern,
    Shard,
}

#[derive(Clone, Copy, Debug)]
pub enum PauseChange {
    Begin,
    End,
}

/// What a command does with each of its keys.
#[derive(Clone, Copy, Debug)]
pub enum PerKey {
    /// The reply has an element for each.
    Returns,
    /// The reply is a count of them.
    Counts,
    /// A value follows each key, and the reply is OK.
    Stores,
}

impl Properties {
    pub(super) fn of(name: &str) -> Self {
        let none = Self::default();
        let while_subscribed = Self { runs_while_subscribed: true, ..none };
        let unsubscribes = |kind| Self { unsubscribes_from: Some(kind), ..while_subscribed };
        let per_key = |action| Self { per_key: Some(action), ..none };
        match name.split_once('|').unwrap_or((name, "")) {
            ("acl", _) | ("config", "set") => Self { changes_rules: true, ..none },
            ("module", "load" | "loadex") => {
                Self { changes_rules: true, adds_commands: true, ..none }
            }
            ("ping" | "quit" | "reset" | "subscribe" | "psubscribe" | "ssubscribe", _) => {
                while_subscribed
            }
            ("unsubscribe", _) => unsubscribes(SubscriptionKind::Channel),
            ("punsubscribe", _) => unsubscribes(SubscriptionKind::Pattern),
            ("sunsubscribe", _) => unsubscribes(SubscriptionKind::Shard),
            ("client", "pause") => Self { pause: Some(PauseChange::Begin), ..none },
            ("client", "unpause") => Self { pause: Some(PauseChange::End), ..none },
            ("flushdb", _) => Self { flushes_selected_database: true, ..none },
            ("blmove" | "brpoplpush", _) => Self { is_blocking_move: true, ..none },
            ("getex", _) => Self { reads_and_renews: true, ..none },
            ("replconf", _) => Self { carries_replica_acks: true, ..none },
            ("mget", _) => per_key(PerKey::Returns),
            ("exists" | "touch" | "del" | "unlink", _) => per_key(PerKey::Counts),
            ("mset", _) => per_key(PerKey::Stores),
            _ => none,
        }
    }
}
