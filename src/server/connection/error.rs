//! The ways in which serving a command can end early.

/// The client's connection is to be closed.
pub struct Hangup;

pub enum CommandError {
    /// The command has not run. The client gets this error line, and an open MULTI is aborted.
    Refused(String),
    Hangup,
}

pub type CommandResult = Result<(), CommandError>;

impl From<Hangup> for CommandError {
    fn from(_: Hangup) -> Self {
        Self::Hangup
    }
}

impl From<String> for CommandError {
    fn from(line: String) -> Self {
        Self::Refused(line)
    }
}

impl From<&str> for CommandError {
    fn from(line: &str) -> Self {
        Self::Refused(line.into())
    }
}
