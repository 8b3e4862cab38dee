//! The messages on the channel of changes, to which every proxy listens.

#[derive(Clone, Copy)]
pub enum Notice<'a> {
    /// These keys were dropped. They are joined by NUL, which no mapped key holds.
    Dropped(&'a [u8]),
    NewEpoch,
    Heartbeat,
    /// The follower is leaving or has been replaced, or the claims have changed.
    Election,
}

impl<'a> Notice<'a> {
    pub fn parse(message: &'a [u8]) -> Option<Self> {
        Some(match message.split_first()? {
            (b'K', keys) => Self::Dropped(keys),
            (b'B', _) => Self::Heartbeat,
            (b'L', _) => Self::Election,
            // Whatever a newer proxy means by another letter, starting afresh is safe.
            _ => Self::NewEpoch,
        })
    }

    /// The letter that the message starts with.
    pub fn letter(self) -> &'static str {
        match self {
            Self::Dropped(_) => "K",
            Self::NewEpoch => "E",
            Self::Heartbeat => "B",
            Self::Election => "L",
        }
    }
}
