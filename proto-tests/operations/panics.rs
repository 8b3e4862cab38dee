//! A panic in any task ends the process.

use std::process::Command;

use tokio::net::TcpStream;

use crate::harness::{Port, Process, Scratch, Stack, USER_MAPS, USERS, eventually};

const CONFIG: &str = "TL_PANIC_CONFIG";
const ADDRESS: &str = "TL_PANIC_ADDRESS";

/// The binary cannot be made to panic, so this test program runs `serve` in a copy of itself.
#[tokio::test]
async fn a_panic_in_a_task_ends_the_process() {
    let (stack, scratch, port) = (Stack::start(USERS).await, Scratch::new(), Port::reserve());
    let config = stack.proxy(USER_MAPS).set("listen", port.address().to_string());
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--ignored", "--nocapture", "serve_beside_a_task_that_panics"]);
    command.env(CONFIG, scratch.write("throughline.toml", config.render()));
    let process = Process::spawn(command.env(ADDRESS, port.address().to_string()));
    assert_eq!(process.wait().await.code(), Some(70));
    assert!(process.stderr().contains("a bug in a background task"));
}

#[tokio::test]
#[ignore = "the child process of a_panic_in_a_task_ends_the_process"]
async fn serve_beside_a_task_that_panics() {
    let (Some(config), Ok(address)) = (std::env::var_os(CONFIG), std::env::var(ADDRESS)) else {
        return;
    };
    throughline::net::tls::install_provider();
    let arguments = ["throughline".into(), "serve".into(), "--config".into(), config];
    std::thread::spawn(|| throughline::cli::run(arguments));
    eventually("the proxy to listen", async || TcpStream::connect(&address).await.is_ok()).await;
    // Left to itself, Tokio catches the panic, and this process then exits with 0.
    let _ = tokio::spawn(async { panic!("a bug in a background task") }).await;
}
