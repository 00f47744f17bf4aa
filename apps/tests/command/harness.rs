//! Starting the binary, with a deadline on every wait.

use std::io::{BufRead, BufReader, Read};
use std::net::SocketAddr;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use serde_json::Value;

pub const PATIENCE: Duration = Duration::from_secs(120);

/// Held by each test that pins pollers, since two on one core take a time slice for each message.
pub fn cores() -> MutexGuard<'static, ()> {
    static CORES: Mutex<()> = Mutex::new(());
    CORES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The arguments are split at spaces.
pub fn spinverbs(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_spinverbs"));
    command.args(arguments.split_whitespace()).env_remove("CLICOLOR_FORCE");
    command.stdin(Stdio::null()).stdout(Stdio::piped());
    command
}

pub fn run(arguments: &str) -> Ended {
    Running::start(&mut spinverbs(arguments)).wait()
}

/// With both ends in one process. On a machine with one core that must be refused, and gives `None`.
pub fn run_both_ends(arguments: &str) -> Option<Ended> {
    let ended = run(arguments);
    if spinverbs::available_cores().len() >= 2 {
        return Some(ended);
    }
    ended.assert_failed(1, &["need a core each", "--listen"]);
    None
}

/// A server on a port of the kernel's choice.
pub fn server(command: &str) -> (Running, SocketAddr) {
    let server = Running::start(&mut spinverbs(&format!("{command} --listen 0 --json")));
    let address = server.await_line("listening on ").parse().unwrap();
    (server, address)
}

pub fn wait_until(what: &str, mut is_so: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_so() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(5));
    }
}

/// A process that ends with the test at the latest.
pub struct Running {
    pub child: Child,
    stdout: Option<JoinHandle<String>>,
    stderr: Receiver<String>,
}

#[derive(Debug)]
pub struct Ended {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
        let stdout = child.stdout.take().map(|mut pipe| {
            thread::spawn(move || {
                let mut text = String::new();
                pipe.read_to_string(&mut text).unwrap();
                text
            })
        });
        let (lines, stderr) = mpsc::channel();
        let pipe = BufReader::new(child.stderr.take().unwrap());
        thread::spawn(move || pipe.lines().map_while(Result::ok).try_for_each(|l| lines.send(l)));
        Self { child, stdout, stderr }
    }

    /// What follows `prefix` on the next line of standard error.
    pub fn await_line(&self, prefix: &str) -> String {
        let line = self.stderr.recv_timeout(PATIENCE).unwrap();
        line.strip_prefix(prefix).unwrap_or_else(|| panic!("unexpected: {line}")).into()
    }

    pub fn wait(mut self) -> Ended {
        wait_until("the process ends", || self.child.try_wait().unwrap().is_some());
        Ended {
            status: self.child.wait().unwrap().code(),
            stdout: self.stdout.take().map(|reader| reader.join().unwrap()).unwrap_or_default(),
            stderr: self.stderr.iter().map(|line| line + "\n").collect(),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Ended {
    #[track_caller]
    pub fn text(&self) -> &str {
        assert_eq!(self.status, Some(0), "{self:#?}");
        &self.stdout
    }

    /// Standard output must be one object and nothing else.
    #[track_caller]
    pub fn json(&self) -> Value {
        let object: Value = serde_json::from_str(self.text()).unwrap();
        assert!(object.is_object(), "{self:#?}");
        object
    }

    #[track_caller]
    pub fn assert_failed(&self, status: i32, words: &[&str]) {
        assert_eq!((self.status, self.stdout.as_str()), (Some(status), ""), "{self:#?}");
        for word in words {
            assert!(self.stderr.contains(word), "the error does not say {word:?}: {self:#?}");
        }
    }
}
