//! What went wrong in Postgres, and what that says about the transaction.

use tokio_postgres::error::{Severity, SqlState};

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct DbError {
    pub kind: ErrorKind,
    code: Option<SqlState>,
    message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// Postgres refused the statement, and would again. Nothing was committed.
    Rejected,
    /// Another transaction was in the way. Nothing was committed.
    Conflict,
    /// No verdict came. A COMMIT that was sent may have happened.
    Unavailable,
}

impl DbError {
    pub fn unavailable(message: impl Into<String>) -> Self {
        Self { kind: ErrorKind::Unavailable, code: None, message: message.into() }
    }

    pub fn conflict(message: impl Into<String>) -> Self {
        Self { kind: ErrorKind::Conflict, ..Self::unavailable(message) }
    }

    pub fn rejected(message: impl Into<String>) -> Self {
        Self { kind: ErrorKind::Rejected, ..Self::unavailable(message) }
    }

    pub fn timed_out() -> Self {
        Self::unavailable("no answer within postgres.timeout")
    }

    /// The SQL itself is wrong for the tables as they now are.
    pub fn is_about_the_statement(&self) -> bool {
        self.in_class(&["42", "22", "0A", "3F"])
    }

    /// Other values, or another row, might be accepted. A row policy's refusal has the code of a
    /// missing privilege.
    pub fn is_about_the_row(&self, table_has_policies: bool) -> bool {
        let of_the_server = ["0A", "25", "28", "3D", "3F", "42", "53", "55", "57", "58", "XX"];
        // Some types report bad input as a syntax error or an internal one.
        let of_the_input = ["42601", "XX000"];
        !self.in_class(&of_the_server)
            || self.in_class(&of_the_input)
            || table_has_policies && self.message.contains("row-level")
    }

    /// A unique or foreign key, or an exclusion, which a write to another row could satisfy.
    pub fn depends_on_other_rows(&self) -> bool {
        self.in_class(&["23503", "23505", "23P01"])
    }

    /// Postgres ran an INSERT and returned no row: another came first, or a trigger ignored it.
    pub fn is_lost_insert(&self) -> bool {
        self.kind == ErrorKind::Conflict && self.code.is_none()
    }

    /// The statement names something that is no longer there, or no longer of its type.
    pub fn suggests_ddl(&self) -> bool {
        self.in_class(&["42"])
    }

    /// The URL's password, role or database is wrong, which waiting will not cure.
    pub fn is_refused_login(&self) -> bool {
        self.in_class(&["28", "3D"])
    }

    /// A primary that has been demoted refuses writes, and only a new connection finds the new one.
    pub fn spoils_connection(&self) -> bool {
        self.kind == ErrorKind::Unavailable || self.is(&SqlState::READ_ONLY_SQL_TRANSACTION)
    }

    pub fn is(&self, code: &SqlState) -> bool {
        self.code.as_ref() == Some(code)
    }

    fn in_class(&self, classes: &[&str]) -> bool {
        let code = self.code.as_ref().map_or("", SqlState::code);
        classes.iter().any(|class| code.starts_with(class))
    }
}

impl From<tokio_postgres::Error> for DbError {
    fn from(error: tokio_postgres::Error) -> Self {
        let Some(refusal) = error.as_db_error() else {
            return Self::unavailable(format!("{:#}", anyhow::Error::new(error)));
        };
        // Only the message: the detail quotes whole rows, with columns that no map exposes.
        let mut error = Self::unavailable(refusal.message());
        error.code = Some(refusal.code().clone());
        let fatal = matches!(refusal.parsed_severity(), Some(Severity::Fatal | Severity::Panic));
        error.kind = if fatal || error.in_class(&["08", "57P", "40003"]) {
            ErrorKind::Unavailable
        } else if error.in_class(&["40", "55P03", "57014"]) {
            ErrorKind::Conflict
        } else {
            ErrorKind::Rejected
        };
        error
    }
}
