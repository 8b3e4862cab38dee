//! Which keys a map takes, and for how long they are the proxy's.

mod claims;
mod colons;
mod overlaps;
mod plain_keys;

use std::fs;

use crate::harness::Proxy;
use crate::rows::{map, write_through};

const SESSIONS: &str = "
    CREATE TABLE sessions (sid text PRIMARY KEY, data text);
    INSERT INTO sessions VALUES ('abc', 'plain id'), ('a:b', 'id with a colon');
";

/// Must come first in a file.
const PLAIN_LOCKS: &str = "plain_keys = ['sess:*:lock']\n";

fn written_sessions(key: &str) -> String {
    write_through(key, "sessions", "string = 'data'")
}

fn aside_sessions(key: &str) -> String {
    map(key, "sessions", "aside", "")
}

/// Returns once the proxy has taken the edited file, or has refused it.
async fn reload(proxy: &Proxy, edit: impl FnOnce(String) -> String) {
    let answers = || proxy.log().matches("reload").count();
    let before = answers();
    fs::write(&proxy.config_path, edit(fs::read_to_string(&proxy.config_path).unwrap())).unwrap();
    proxy.signal(libc::SIGHUP);
    crate::harness::eventually("the reload", async || answers() > before).await;
}
