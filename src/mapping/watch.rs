//! What WATCH remembers of a mapped key.

/// What WATCH found for a key, and EXEC must find again.
#[derive(Clone, Copy, Debug)]
pub struct Watch {
    /// 0 if there is no row.
    pub version: u32,
    /// Set if writes could bring the version back, as an insert and a delete do.
    pub mark: Option<Mark>,
}

/// Stands for a token in Redis that such writes remove.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mark(pub u64);

impl Watch {
    /// Whether a key that now has this version and this mark is unchanged.
    pub fn holds(&self, version: u32, mark: Option<Mark>) -> bool {
        version == self.version && (self.mark.is_none() || mark == self.mark)
    }
}

/// The version of a key whose row exists. A row that expires changes it without a write.
pub fn watched_version(row_version: u32, has_value: bool) -> u32 {
    if has_value { row_version } else { (row_version ^ (1 << 31)).max(1) }
}
