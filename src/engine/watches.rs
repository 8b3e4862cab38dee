//! WATCH on mapped keys. It compares the version of the key's row, and where that is not enough, a
//! mark in Redis.

use super::read_through::ReadThrough;
use crate::copies::marks::Marks;
use crate::failure::Failure;
use crate::mapping::map::Key;
use crate::mapping::watch::Watch;
use crate::sabotage;

/// Returns what EXEC must find for each key.
pub async fn start(rows: &ReadThrough, marks: &Marks, keys: &[Key]) -> Result<Vec<Watch>, Failure> {
    let loaded = rows.load_current(keys.to_vec()).await?;
    let mut watches: Vec<_> =
        loaded.into_iter().map(|row| Watch { version: row.version, mark: None }).collect();
    let (to_mark, marked): (Vec<_>, Vec<_>) =
        keys.iter().zip(&mut watches).filter(|(key, watch)| needs_mark(key, watch)).unzip();
    if !to_mark.is_empty() {
        let set = marks.set(&to_mark).await?;
        // Only a version that is read after the mark is set leaves no gap between the two.
        let again = to_mark.into_iter().cloned().collect();
        let loaded = rows.load_current(again).await?;
        for ((watch, mark), row) in marked.into_iter().zip(set).zip(loaded) {
            *watch = Watch { version: row.version, mark };
        }
    }
    Ok(watches)
}

fn needs_mark(key: &Key, watch: &Watch) -> bool {
    let compares_values = key.map.queues_writes() || !key.map.lookup.relation.has_row_versions();
    (watch.version == 0 || compares_values) && sabotage::holds("watch-mark")
}
