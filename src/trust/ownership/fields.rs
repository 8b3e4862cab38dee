//! The fields of the ownership record, a hash on each shard. No I/O.
//!
//! | Field | Value |
//! |---|---|
//! | `<claim>` and a claim as JSON | When a proxy last said that it has the map, in Unix ms |
//! | A pattern's signature, which is all that the first release writes or reads | The same |
//! | `<ended>` and the SHA-1 of a field that has been removed | When |
//! | `<plain>` and a glob | Nothing. Some proxy has had it in `plain_keys`, so no claim covers its keys |
//! | `<watch>by`, `<watch>since`, `<watch>at` | Which proxy is timing the claims, and when |
//!
//! No signature starts like the other fields, since only a type's name can follow its `<`.

use std::collections::HashSet;
use std::time::Duration;

use crate::config::PlainKeys;
use crate::mapping::claim::Claim;
use crate::store::Names;

pub const ANNOUNCE_INTERVAL: Duration = Duration::from_secs(2);
/// A claim whose last announcement is this old has had no proxy for thirty seconds.
pub const ABANDONED_AFTER: Duration = Duration::from_secs(30).saturating_add(ANNOUNCE_INTERVAL);

const CLAIM: &str = "<claim>";
const ENDED: &str = "<ended>";
const PLAIN: &str = "<plain>";
const BOOKKEEPING: [&str; 3] = [ENDED, PLAIN, "<watch>"];

pub fn plain_field(glob: &str) -> String {
    format!("{PLAIN}{glob}")
}

/// The globs that have been plain keys, and that `current` no longer lists.
pub fn former_plain_keys(fields: &HashSet<String>, current: &PlainKeys) -> PlainKeys {
    let globs = fields.iter().filter_map(|field| field.strip_prefix(PLAIN)).map(str::to_owned);
    PlainKeys::new(globs.filter(|glob| !current.globs().contains(glob)).collect())
}

/// One thing that the record says is the proxies'.
#[derive(Clone, Debug)]
pub struct ClaimField {
    pub field: String,
    pub signature: String,
    /// `None` for a signature's own field.
    pub claim: Option<Claim>,
}

impl ClaimField {
    pub fn of(claim: Claim) -> Self {
        let json = serde_json::to_string(&claim).unwrap_or_default();
        let (field, signature) = (format!("{CLAIM}{json}"), claim.pattern.signature());
        Self { field, signature, claim: Some(claim) }
    }

    /// Whether a record lacks it, though nobody has ended it.
    pub fn is_lost_from(&self, fields: &HashSet<String>) -> bool {
        let end_mark = || format!("{ENDED}{}", sha1_smol::Sha1::from(&self.field).digest());
        !fields.contains(&self.field) && !fields.contains(&end_mark())
    }

    /// Leaves out claims that only a later version can read.
    pub fn read_all(fields: &HashSet<String>) -> Vec<Self> {
        let read = |field: &String| {
            let claim: Option<Claim> = match field.strip_prefix(CLAIM) {
                Some(json) => Some(serde_json::from_str(json).ok()?),
                None if BOOKKEEPING.iter().any(|start| field.starts_with(start)) => return None,
                None => None,
            };
            let signature = claim.as_ref().map_or(field.clone(), |c| c.pattern.signature());
            Some(Self { field: field.clone(), signature, claim })
        };
        fields.iter().filter_map(read).collect()
    }
}

/// A signature without its types, to compare with a map whose types are not known.
pub fn literals(signature: &str) -> Vec<&str> {
    signature.split(['<', '>']).step_by(2).collect()
}

/// Each new claim is published here. Listeners of the channel of changes count as proxies that
/// can take over from the follower, which these cannot.
pub fn claims_channel(names: &Names) -> String {
    format!("{}:claims", names.channel)
}
