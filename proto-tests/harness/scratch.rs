//! Temporary directories, and the janitor that cleans up however the test process ends.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;

/// `read` returns when our end of the pipe closes, which even SIGKILL brings about.
const JANITOR: &str = r#"
read -r _
for file in "$1"/pids/*; do
    [ -f "$file" ] || continue
    pid=${file##*/}
    kill -CONT "$pid" $(pgrep -P "$pid")
    kill "-$(cat "$file")" "$pid"
done
rm -rf "$1" || { sleep 2; rm -rf "$1"; }
"#;

static ROOT: LazyLock<(PathBuf, Child)> = LazyLock::new(|| {
    // Not $TMPDIR: the `postgres` user must reach it, and socket paths must be short.
    let root = readable_directory("throughline-test-", Path::new("/tmp")).keep();
    fs::create_dir(root.join("pids")).unwrap();
    let janitor = Command::new("sh")
        .args(["-c", JANITOR, "janitor"])
        .arg(&root)
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .process_group(0)
        .spawn()
        .expect("sh starts");
    (root, janitor)
});

fn readable_directory(prefix: &str, parent: &Path) -> tempfile::TempDir {
    let directory = tempfile::Builder::new().prefix(prefix).tempdir_in(parent).unwrap();
    fs::set_permissions(directory.path(), fs::Permissions::from_mode(0o755)).unwrap();
    directory
}

/// While this file exists, the janitor sends `pid` the signal whose number it holds.
pub(super) fn pid_file(pid: u32) -> PathBuf {
    ROOT.0.join("pids").join(pid.to_string())
}

/// A directory that is removed on drop.
pub struct Scratch(tempfile::TempDir);

impl Scratch {
    pub fn new() -> Self {
        Self(readable_directory("", &ROOT.0))
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path().join(name);
        fs::write(&path, contents).unwrap();
        path
    }
}
