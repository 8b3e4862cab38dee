//! What is wrong with a configuration.

/// A fault that the operator must fix: where it is, its cause and the remedy. It exits with 2.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(pub(super) String);

impl ConfigError {
    pub fn new(message: String) -> Self {
        Self(message)
    }
}
