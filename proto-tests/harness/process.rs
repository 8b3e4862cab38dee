//! A child process with a captured log, which never outlives the test.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};

use parking_lot::Mutex;
use tokio::net::TcpStream;

use super::scratch::{Scratch, pid_file};
use super::wait::eventually;

const LOG_LINES_ON_FAILURE: usize = 40;

pub struct Process {
    name: String,
    child: Mutex<Child>,
    stop_signal: i32,
    logs: Scratch,
}

pub fn send_signal(pid: u32, signal: i32) {
    // SAFETY: kill(2) takes no pointers.
    unsafe { libc::kill(pid.cast_signed(), signal) };
}

impl Process {
    /// Starts `command`, and kills it on drop.
    pub fn spawn(command: &mut Command) -> Self {
        Self::spawn_stopped_by(command, libc::SIGKILL)
    }

    pub fn spawn_stopped_by(command: &mut Command, stop_signal: i32) -> Self {
        let name = command.get_program().to_string_lossy().into_owned();
        let logs = Scratch::new();
        let child = command
            .stdin(Stdio::null())
            .stdout(File::create(logs.path().join("stdout")).unwrap())
            .stderr(File::create(logs.path().join("stderr")).unwrap())
            .process_group(0)
            .spawn()
            .unwrap_or_else(|error| {
                panic!("cannot start {name}: {error}; `./dev test` installs what is missing")
            });
        fs::write(pid_file(child.id()), stop_signal.to_string()).unwrap();
        Self { name, child: Mutex::new(child), stop_signal, logs }
    }

    /// Runs `command` to its end, which must be a success, and returns what it printed.
    pub async fn run(command: &mut Command) -> String {
        let process = Self::spawn(command);
        assert!(process.wait().await.success(), "{command:?} failed");
        process.stdout()
    }

    pub fn pid(&self) -> u32 {
        self.child.lock().id()
    }

    pub fn stdout(&self) -> String {
        self.captured("stdout")
    }

    pub fn stderr(&self) -> String {
        self.captured("stderr")
    }

    pub fn log(&self) -> String {
        self.stdout() + &self.stderr()
    }

    fn captured(&self, stream: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.logs.path().join(stream)).unwrap_or_default())
            .into_owned()
    }

    pub fn exit_status(&self) -> Option<ExitStatus> {
        let status = self.child.lock().try_wait().unwrap();
        if status.is_some() {
            let _ = fs::remove_file(pid_file(self.pid()));
        }
        status
    }

    pub async fn wait(&self) -> ExitStatus {
        eventually(&format!("{} to exit", self.name), async || self.exit_status().is_some()).await;
        self.exit_status().unwrap()
    }

    pub fn assert_running(&self) {
        assert_eq!(self.exit_status(), None, "{} exited", self.name);
    }

    pub async fn wait_for_port(&self, address: SocketAddr) {
        eventually(&format!("{} to listen", self.name), async || {
            self.assert_running();
            TcpStream::connect(address).await.is_ok()
        })
        .await;
    }

    pub fn signal(&self, signal: i32) {
        if self.exit_status().is_none() {
            send_signal(self.pid(), signal);
        }
    }

    /// Signals the process, then its children.
    pub fn signal_family(&self, signal: i32) {
        if self.exit_status().is_some() {
            return;
        }
        self.signal(signal);
        let children = Command::new("pgrep")
            .arg("-P")
            .arg(self.pid().to_string())
            .output()
            .expect("pgrep runs");
        for pid in String::from_utf8_lossy(&children.stdout).lines() {
            send_signal(pid.parse().unwrap(), signal);
        }
    }

    /// Sends `signal` and waits for the exit.
    pub async fn stop(&self, signal: i32) -> ExitStatus {
        self.signal(signal);
        self.signal_family(libc::SIGCONT);
        self.wait().await
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            let tail = &lines[lines.len().saturating_sub(LOG_LINES_ON_FAILURE)..];
            eprintln!("--- {} (pid {})\n{}", self.name, self.pid(), tail.join("\n"));
        }
        self.signal(self.stop_signal);
        if self.stop_signal != libc::SIGKILL {
            self.signal_family(libc::SIGCONT);
        }
        let _ = self.child.lock().wait();
        let _ = fs::remove_file(pid_file(self.pid()));
    }
}
