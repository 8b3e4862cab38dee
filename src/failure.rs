//! Why a command on mapped keys failed.

use std::sync::Arc;

use crate::postgres::DbError;
use crate::redis::RedisError;

/// Cheap to clone, since one failure often answers a whole batch.
#[derive(Clone, Debug, thiserror::Error)]
#[error(transparent)]
pub struct Failure(Arc<Cause>);

#[derive(Debug, thiserror::Error)]
enum Cause {
    #[error("Redis: {0}")]
    Redis(RedisError),
    #[error("Postgres: {0}")]
    Postgres(DbError),
    #[error("{0}")]
    Other(String),
    /// An error in Redis's own words, which start with a code that clients act on.
    #[error("{0}")]
    Coded(String),
    #[error("{0}; nothing was written")]
    NothingWritten(Failure),
    #[error("outcome unknown: {0}")]
    OutcomeUnknown(String),
}

impl Failure {
    pub fn new(message: impl Into<String>) -> Self {
        Cause::Other(message.into()).into()
    }

    /// `line` starts with its code, such as WRONGTYPE.
    pub fn coded(line: impl Into<String>) -> Self {
        Cause::Coded(line.into()).into()
    }

    /// Passes on a reply of Redis's, if that is an error.
    pub fn check_reply(reply: &[u8]) -> Result<(), Self> {
        match reply.strip_prefix(b"-") {
            Some(line) => Err(Self::coded(String::from_utf8_lossy(line.trim_ascii_end()))),
            None => Ok(()),
        }
    }

    /// For a write that may or may not have happened.
    pub fn outcome_unknown(cause: impl ToString) -> Self {
        Cause::OutcomeUnknown(cause.to_string()).into()
    }

    /// For a client's command that was sent to Redis and not answered.
    pub fn unanswered(error: RedisError) -> Self {
        Self::outcome_unknown(Self::from(error))
    }

    /// For a client's command that could not be sent to Redis.
    pub fn unsent(error: RedisError) -> Self {
        match error {
            RedisError::Refused(line) => Self::coded(line),
            error => error.into(),
        }
    }

    /// The same failure, with the assurance that the write did not happen.
    pub fn and_nothing_written(self) -> Self {
        Cause::NothingWritten(self).into()
    }

    pub fn is_outcome_unknown(&self) -> bool {
        matches!(*self.0, Cause::OutcomeUnknown(_))
    }

    pub fn has_code(&self, code: &str) -> bool {
        matches!(&*self.0, Cause::Coded(line) if line.starts_with(code))
    }

    /// The error as a client gets it.
    pub fn line(&self) -> String {
        match &*self.0 {
            Cause::Coded(line) => line.clone(),
            Cause::NothingWritten(cause) => format!("{}; nothing was written", cause.line()),
            other => format!("ERR {other}"),
        }
    }

    pub fn encode(&self) -> bytes::Bytes {
        let mut reply = Vec::new();
        crate::resp::Writer::new(&mut reply, Default::default()).error(&self.line());
        reply.into()
    }
}

impl From<Cause> for Failure {
    fn from(cause: Cause) -> Self {
        Self(Arc::new(cause))
    }
}

impl From<DbError> for Failure {
    fn from(error: DbError) -> Self {
        Cause::Postgres(error).into()
    }
}

impl From<RedisError> for Failure {
    fn from(error: RedisError) -> Self {
        Cause::Redis(error).into()
    }
}
