//! How a call to Redis fails.

#[derive(Clone, Debug, thiserror::Error)]
pub enum RedisError {
    /// No reply came. A command that was sent may have run.
    #[error("{0}")]
    Unavailable(String),
    /// Redis's own error line.
    #[error("{0}")]
    Refused(String),
}

impl RedisError {
    pub fn unavailable(cause: impl ToString) -> Self {
        Self::Unavailable(cause.to_string())
    }

    /// The error line for a client's command that could not be sent.
    pub fn unsent(&self) -> String {
        match self {
            Self::Refused(line) => line.clone(),
            Self::Unavailable(cause) => format!("ERR Redis: {cause}"),
        }
    }

    /// The error line for one that was sent and not answered.
    pub fn lost(&self) -> String {
        format!("ERR outcome unknown: Redis: {self}")
    }

    pub fn has_code(&self, codes: &[&str]) -> bool {
        matches!(self, Self::Refused(line) if codes.iter().any(|code| line.starts_with(code)))
    }

    /// The credentials are wrong or too weak, which waiting will not cure.
    pub fn is_denial(&self) -> bool {
        self.has_code(&["NOAUTH", "WRONGPASS", "NOPERM", "ERR AUTH", "ERR DB index"])
    }
}
