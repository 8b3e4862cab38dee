//! Redis: connections, and what the server says about commands and users.

pub mod acl;
pub mod cluster;
pub mod commands;
mod connector;
mod endpoint;
mod lanes;
mod link;
mod login;
mod pause;
pub mod rules;
mod script;

pub use endpoint::{Connection, Endpoint};
pub use lanes::Lanes;
pub use link::Link;
pub use login::Login;
pub use pause::Pause;
pub use script::{Call, Script};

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
