//! A private Postgres: database `shop`, owned by `app`, an ordinary role with REPLICATION.

use std::fs;
use std::net::SocketAddr;
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use tokio::sync::OnceCell;
use tokio_postgres::{NoTls, SimpleQueryMessage};

use super::port::Port;
use super::process::Process;
use super::scratch::Scratch;
use super::wait::{eventually, within};

const SETTINGS: &str = "
listen_addresses = '127.0.0.1'
unix_socket_directories = ''
wal_level = logical
fsync = off
shared_buffers = 32MB
dynamic_shared_memory_type = mmap
autovacuum = off
wal_keep_size = 32MB
";

static BIN: LazyLock<PathBuf> = LazyLock::new(|| {
    if let Some(chosen) = std::env::var_os("TL_POSTGRES_BIN") {
        return chosen.into();
    }
    let debian =
        (14..40).rev().map(|major| PathBuf::from(format!("/usr/lib/postgresql/{major}/bin")));
    std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default())
        .chain(debian)
        .find_map(|directory| {
            Some(directory.join("initdb").canonicalize().ok()?.parent()?.to_owned())
        })
        .expect("Postgres is not installed: run `./dev test`, or set TL_POSTGRES_BIN")
});

/// Postgres refuses to run as root, so root runs it as `postgres`.
static OWNER: LazyLock<Option<(u32, u32)>> = LazyLock::new(|| {
    // SAFETY: the name is a C string, and the entry is copied out before any other lookup.
    unsafe {
        (libc::geteuid() == 0).then(|| {
            let user =
                libc::getpwnam(c"postgres".as_ptr()).as_ref().expect("a user named postgres");
            (user.pw_uid, user.pw_gid)
        })
    }
});

/// One of Postgres's programs, to be run as the user that owns the data.
pub fn postgres_program(name: &str) -> Command {
    let mut command = Command::new(BIN.join(name));
    command.current_dir("/").env_clear().env("LC_ALL", "C");
    if let Some((uid, gid)) = *OWNER {
        command.uid(uid).gid(gid);
    }
    command
}

fn hand_over(path: &Path) {
    if let Some((uid, gid)) = *OWNER {
        chown(path, Some(uid), Some(gid)).unwrap();
    }
}

async fn copy_tree(from: &Path, to: &Path) {
    Process::run(Command::new("cp").arg("-Rp").arg(from).arg(to)).await;
}

/// A data directory to copy: initdb is slow, so it runs once for each Postgres version.
async fn template() -> &'static Path {
    static TEMPLATE: OnceCell<PathBuf> = OnceCell::const_new();
    TEMPLATE
        .get_or_init(async || {
            let version = Process::run(postgres_program("postgres").arg("--version")).await;
            let identity =
                sha1_smol::Sha1::from(format!("{version} {:?} {:?}", *BIN, *OWNER)).digest();
            let cache = Path::new(env!("CARGO_TARGET_TMPDIR"));
            let template = cache.join(format!("postgres-{identity}"));
            if !template.exists() {
                fs::create_dir_all(cache).unwrap();
                let staging = tempfile::tempdir_in(cache).unwrap();
                copy_tree(
                    &Postgres::initialised().await.data_directory(),
                    &staging.path().join("data"),
                )
                .await;
                // Fails only if another process got there first.
                let _ = fs::rename(staging.path().join("data"), &template);
            }
            template
        })
        .await
}

pub struct Postgres {
    process: Option<Process>,
    port: Port,
    scratch: Scratch,
}

impl Postgres {
    pub async fn start() -> Self {
        Self::start_with(&[]).await
    }

    /// `settings` are lines of postgresql.conf, such as `"wal_level = replica"`.
    pub async fn start_with(settings: &[&str]) -> Self {
        let mut postgres = Self::empty();
        copy_tree(template().await, &postgres.data_directory()).await;
        postgres.configure(&[SETTINGS]);
        postgres.configure(settings);
        postgres.restart().await;
        postgres
    }

    fn empty() -> Self {
        let scratch = Scratch::new();
        hand_over(scratch.path());
        Self { process: None, port: Port::reserve(), scratch }
    }

    async fn initialised() -> Self {
        let mut postgres = Self::empty();
        let options = [
            "--username=postgres",
            "--auth=trust",
            "--encoding=UTF8",
            "--no-sync",
            "--wal-segsize=1",
        ];
        Process::run(postgres_program("initdb").args(options).arg(postgres.data_directory())).await;
        postgres.configure(&[SETTINGS]);
        postgres.restart().await;
        let admin = Sql::connect(&postgres.url_for("postgres", "template1")).await;
        admin.execute("CREATE ROLE app LOGIN REPLICATION").await;
        admin.execute("ALTER DATABASE postgres RENAME TO shop").await;
        admin.execute("ALTER DATABASE shop OWNER TO app").await;
        postgres.stop().await;
        postgres
    }

    /// A streaming standby of this server.
    pub async fn standby(&self) -> Self {
        let mut standby = Self::empty();
        Process::run(
            postgres_program("pg_basebackup")
                .args(["--write-recovery-conf", "--checkpoint=fast", "--no-sync", "--dbname"])
                .arg(self.url_for("postgres", "shop"))
                .arg("--pgdata")
                .arg(standby.data_directory()),
        )
        .await;
        standby.restart().await;
        standby
    }

    pub async fn promote(&self) {
        assert_eq!(self.admin().await.value("SELECT pg_promote()").await, "t");
    }

    /// Appends lines to postgresql.conf, for the next start.
    pub fn configure(&self, settings: &[&str]) {
        let path = self.data_directory().join("postgresql.conf");
        fs::write(&path, fs::read_to_string(&path).unwrap() + &settings.join("\n") + "\n").unwrap();
    }

    /// Writes a private file, such as pg_hba.conf or server.key, into the data directory.
    pub fn write_file(&self, name: &str, contents: impl AsRef<[u8]>) {
        let path = self.data_directory().join(name);
        fs::write(&path, contents).unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o600)).unwrap();
        hand_over(&path);
    }

    /// Changes a setting of the running server, and waits until new sessions have it.
    pub async fn set(&self, name: &str, value: &str) {
        let admin = self.admin().await;
        let loaded = admin.value("SELECT pg_conf_load_time()").await;
        admin.execute(&format!("ALTER SYSTEM SET {name} = '{value}'")).await;
        admin.execute("SELECT pg_reload_conf()").await;
        eventually("the reload", async || {
            admin.value("SELECT pg_conf_load_time()").await != loaded
        })
        .await;
    }

    /// Starts the server on the same port and data, after stopping it if it runs.
    pub async fn restart(&mut self) {
        self.stop().await;
        let mut command = postgres_program("postgres");
        command.arg("-D").arg(self.data_directory()).arg("-p").arg(self.port().to_string());
        self.process = Some(Process::spawn_stopped_by(&mut command, libc::SIGQUIT));
        eventually("Postgres to start", async || {
            self.process().assert_running();
            Sql::try_connect(&self.url_for("postgres", "template1")).await.is_ok()
        })
        .await;
    }

    /// A fast shutdown.
    pub async fn stop(&mut self) {
        self.end(libc::SIGINT).await;
    }

    /// An immediate shutdown: the next start replays the WAL.
    pub async fn crash(&mut self) {
        self.end(libc::SIGQUIT).await;
    }

    async fn end(&mut self, signal: i32) {
        if let Some(process) = self.process.take() {
            process.stop(signal).await;
        }
    }

    pub fn freeze(&self) {
        self.process().signal_family(libc::SIGSTOP);
    }

    pub fn thaw(&self) {
        self.process().signal_family(libc::SIGCONT);
    }

    pub fn process(&self) -> &Process {
        self.process.as_ref().expect("Postgres is stopped")
    }

    pub fn data_directory(&self) -> PathBuf {
        self.scratch.path().join("data")
    }

    pub fn port(&self) -> u16 {
        self.port.number
    }

    pub fn address(&self) -> SocketAddr {
        self.port.address()
    }

    pub fn url(&self) -> String {
        self.url_for("app", "shop")
    }

    pub fn url_for(&self, user: &str, database: &str) -> String {
        format!("postgres://{user}@{}/{database}", self.address())
    }

    /// A new session as `app`.
    pub async fn sql(&self) -> Sql {
        Sql::connect(&self.url()).await
    }

    /// A new session as the superuser.
    pub async fn admin(&self) -> Sql {
        Sql::connect(&self.url_for("postgres", "shop")).await
    }
}

/// One SQL session. Values come back in text form.
pub struct Sql {
    pub client: tokio_postgres::Client,
}

impl Sql {
    pub async fn connect(url: &str) -> Self {
        Self::try_connect(url)
            .await
            .unwrap_or_else(|error| panic!("cannot connect to {url}: {error:?}"))
    }

    pub async fn try_connect(url: &str) -> Result<Self, tokio_postgres::Error> {
        let (client, connection) = within(url, tokio_postgres::connect(url, NoTls)).await?;
        tokio::spawn(connection);
        Ok(Self { client })
    }

    /// Runs one or more statements.
    pub async fn execute(&self, sql: &str) {
        self.rows(sql).await;
    }

    pub async fn rows(&self, sql: &str) -> Vec<Vec<Option<String>>> {
        let result = within(sql, self.client.simple_query(sql)).await;
        let messages = result.unwrap_or_else(|error| panic!("{sql}: {error:?}"));
        let columns = |message: &SimpleQueryMessage| match message {
            SimpleQueryMessage::Row(row) => {
                Some((0..row.len()).map(|i| row.get(i).map(String::from)).collect())
            }
            _ => None,
        };
        messages.iter().filter_map(columns).collect()
    }

    /// The first column of the first row; `None` for NULL or no row.
    pub async fn optional(&self, sql: &str) -> Option<String> {
        self.rows(sql).await.into_iter().next()?.into_iter().next()?
    }

    pub async fn value(&self, sql: &str) -> String {
        self.optional(sql).await.unwrap_or_else(|| panic!("{sql}: no value"))
    }

    /// Polls until `sql` returns `expected`.
    pub async fn wait_for(&self, sql: &str, expected: &str) {
        let what = format!("{sql} to return {expected}");
        eventually(&what, async || self.optional(sql).await.as_deref() == Some(expected)).await;
    }
}
