//! The commands that the proxy cannot simply forward.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Plain,
    Auth,
    Hello,
    Select,
    Reset,
    Quit,
    Multi,
    Exec,
    Discard,
    Watch,
    Unwatch,
    Subscribe,
    Unsubscribe,
    Monitor,
    Replicate,
    Wait,
    ClientReply,
    ClientTracking,
    ClientCaching,
    /// What a client says about itself as it connects.
    ClientInfoSetter,
    /// Anything else that reads or changes the state of its connection.
    Client,
    Script,
    Acl,
    Keys,
    Scan,
    DbSize,
    RandomKey,
    PubSubChannels,
    PubSubNumSub,
    Publish,
    Flush,
    SwapDb,
    Sort,
    Move,
    Copy,
}

impl Role {
    /// Whether it lists or counts keys that it does not name.
    pub fn surveys_database(self) -> bool {
        matches!(self, Self::Keys | Self::Scan | Self::DbSize | Self::RandomKey)
    }

    /// Whether a transaction may hold it, and it then changes the connection's state at EXEC.
    pub fn changes_session_in_multi(self) -> bool {
        use Role::*;
        matches!(self, Hello | Select | ClientTracking | Client | Monitor | Subscribe | Unsubscribe)
    }

    pub(super) fn of(name: &str) -> Self {
        match name.split_once('|').unwrap_or((name, "")) {
            ("auth", _) => Self::Auth,
            ("hello", _) => Self::Hello,
            ("select", _) => Self::Select,
            ("reset", _) => Self::Reset,
            ("quit", _) => Self::Quit,
            ("multi", _) => Self::Multi,
            ("exec", _) => Self::Exec,
            ("discard", _) => Self::Discard,
            ("watch", _) => Self::Watch,
            ("unwatch", _) => Self::Unwatch,
            ("subscribe" | "psubscribe" | "ssubscribe", _) => Self::Subscribe,
            ("unsubscribe" | "punsubscribe" | "sunsubscribe", _) => Self::Unsubscribe,
            ("monitor", _) => Self::Monitor,
            ("sync" | "psync", _) => Self::Replicate,
            ("wait" | "waitaof", _) => Self::Wait,
            ("client", "reply") => Self::ClientReply,
            ("client", "tracking") => Self::ClientTracking,
            ("client", "caching") => Self::ClientCaching,
            ("client", "setinfo" | "maint_notifications" | "capa") => Self::ClientInfoSetter,
            ("client" | "readonly" | "readwrite" | "asking" | "replconf", _)
            | ("script", "debug") => Self::Client,
            ("eval" | "eval_ro" | "evalsha" | "evalsha_ro" | "fcall" | "fcall_ro", _)
            | ("script" | "function", _) => Self::Script,
            ("acl", _) => Self::Acl,
            ("keys", _) => Self::Keys,
            ("scan", _) => Self::Scan,
            ("dbsize", _) => Self::DbSize,
            ("randomkey", _) => Self::RandomKey,
            ("pubsub", "channels") => Self::PubSubChannels,
            ("pubsub", "numsub") => Self::PubSubNumSub,
            ("publish" | "spublish", _) => Self::Publish,
            ("flushall" | "flushdb", _) => Self::Flush,
            ("swapdb", _) => Self::SwapDb,
            ("sort" | "sort_ro", _) => Self::Sort,
            ("move", _) => Self::Move,
            ("copy", _) => Self::Copy,
            _ => Self::Plain,
        }
    }
}
