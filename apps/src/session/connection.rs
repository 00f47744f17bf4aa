//! The TCP connection between two processes, which carries no measured traffic.
//!
//! Each frame is one line of JSON. The peer is not trusted: a frame has a greatest length and a
//! deadline, and its text loses all control characters before anything else sees it.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::sync::mpsc::SyncSender;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::error::{Error, Result};

const VERSION: u32 = 1;
const MAX_FRAME_LEN: usize = 4096;
const HEARTBEAT: Duration = Duration::from_secs(1);
/// A peer that says nothing for this long has lost its host or its network, or is frozen.
const SILENCE: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Frame {
    /// The client's first. Every version must be able to read it.
    Spinverbs {
        version: u32,
        command: String,
        plan: Value,
    },
    /// The server's first.
    Welcome,
    Alive,
    /// From one end's poller to the other's.
    Note(Value),
    /// The last, with the reason.
    Failed(String),
}

pub(super) struct Connection {
    pub peer: SocketAddr,
    stream: TcpStream,
    /// Held while a frame is written, which the poller and its supervisor both do.
    writing: Mutex<()>,
    /// What has arrived of the next frames.
    unread: Mutex<Vec<u8>>,
}

impl Connection {
    pub fn new((stream, peer): (TcpStream, SocketAddr)) -> Result<Self> {
        let ready = stream.set_nodelay(true).and_then(|()| stream.set_write_timeout(Some(SILENCE)));
        let connection = Self { peer, stream, writing: Mutex::default(), unread: Mutex::default() };
        ready.map_err(|error| connection.vanished(error))?;
        Ok(connection)
    }

    /// The client's opening.
    pub fn propose(&self, command: &str, plan: Value) -> Result<()> {
        self.write(&Frame::Spinverbs { version: VERSION, command: command.into(), plan })?;
        match self.read(SILENCE)? {
            Some(Frame::Welcome) => Ok(()),
            Some(_) => Err(self.fault("spoke out of turn")),
            None => Err(self.silent()),
        }
    }

    /// The server's opening, which gives the client's plan.
    pub fn welcome(&self, own_command: &str) -> Result<Value> {
        match self.read(SILENCE)? {
            Some(Frame::Spinverbs { version, .. }) if version != VERSION => {
                Err(self.fault(format!("speaks version {version} of the set-up, not {VERSION}")))
            }
            Some(Frame::Spinverbs { command, .. }) if command != own_command => {
                Err(self.fault(format!("asked for `{command}` of a `{own_command}` server")))
            }
            Some(Frame::Spinverbs { plan, .. }) => self.write(&Frame::Welcome).map(|()| plan),
            Some(_) => Err(self.fault("spoke out of turn")),
            None => Err(self.silent()),
        }
    }

    /// A failure shows in [`Self::watch`], which may also have the peer's reason.
    pub fn send(&self, note: Value) {
        let _ = self.write(&Frame::Note(note));
    }

    /// Passes on notes and keeps up the heartbeat until the connection ends, and says how it did.
    /// After [`Self::close`], that takes one heartbeat at most.
    pub fn watch(&self, inbox: &SyncSender<Value>) -> Error {
        let mut last_heard = Instant::now();
        let mut next_beat = last_heard;
        loop {
            let mut beat = Ok(());
            if Instant::now() >= next_beat {
                beat = self.write(&Frame::Alive);
                next_beat = Instant::now() + HEARTBEAT;
            }
            let wait = next_beat.saturating_duration_since(Instant::now());
            // What the peer said before it left comes first.
            let frame = match (self.read(if beat.is_ok() { wait } else { Duration::ZERO }), beat) {
                (Err(error), _) | (Ok(None | Some(Frame::Alive)), Err(error)) => return error,
                (Ok(None), _) if last_heard.elapsed() >= SILENCE => return self.silent(),
                (Ok(None), _) => continue,
                (Ok(Some(frame)), _) => frame,
            };
            last_heard = Instant::now();
            let is_in_turn = match frame {
                Frame::Note(note) => inbox.try_send(note).is_ok(),
                frame => matches!(frame, Frame::Alive),
            };
            if !is_in_turn {
                return self.fault("spoke out of turn");
            }
        }
    }

    /// Says no more, after telling the peer of any failure. The peer may be gone already.
    pub fn close(&self, failure: Option<&Error>) {
        if let Some(error) = failure {
            let reason = error.to_string().chars().take(MAX_FRAME_LEN / 8).collect();
            let _ = self.write(&Frame::Failed(reason));
        }
        let _ = self.stream.shutdown(Shutdown::Write);
    }

    pub fn fault(&self, fault: impl Into<String>) -> Error {
        Error::Protocol { peer: self.peer, fault: fault.into() }
    }

    fn write(&self, frame: &Frame) -> Result<()> {
        let line = format!("{}\n", serde_json::json!(frame));
        let _turn = self.writing.lock();
        (&self.stream).write_all(line.as_bytes()).map_err(|error| self.vanished(error))
    }

    /// The next frame, if the whole of it arrives in time. The peer's failure is an error.
    fn read(&self, time: Duration) -> Result<Option<Frame>> {
        use io::ErrorKind::{Interrupted, TimedOut, WouldBlock};
        const LEAST_WAIT: Duration = Duration::from_millis(1);

        let deadline = Instant::now() + time.max(LEAST_WAIT);
        let mut unread = self.unread.lock().unwrap_or_else(PoisonError::into_inner);
        let mut chunk = [0; MAX_FRAME_LEN];
        loop {
            if let Some(end) = unread.iter().position(|&byte| byte == b'\n') {
                return self.decode(unread.drain(..=end).as_slice()).map(Some);
            }
            let room = MAX_FRAME_LEN - unread.len();
            if room == 0 {
                return Err(self.fault(format!("sent a line of more than {MAX_FRAME_LEN} bytes")));
            }
            let Some(left) = deadline.checked_duration_since(Instant::now()) else {
                return Ok(None);
            };
            let timed = self.stream.set_read_timeout(Some(left.max(LEAST_WAIT)));
            match timed.and_then(|()| (&self.stream).read(&mut chunk[..room])) {
                Ok(0) => return Err(self.vanished("it closed the connection")),
                Ok(len) => unread.extend(&chunk[..len]),
                Err(error) if matches!(error.kind(), WouldBlock | TimedOut | Interrupted) => {}
                Err(error) => return Err(self.vanished(error)),
            }
        }
    }

    fn decode(&self, line: &[u8]) -> Result<Frame> {
        match serde_json::from_slice(line).map(printable).and_then(serde_json::from_value) {
            Ok(Frame::Failed(reason)) => Err(Error::PeerFailed { peer: self.peer, reason }),
            Ok(frame) => Ok(frame),
            Err(_) => Err(self.fault("does not speak spinverbs' set-up protocol")),
        }
    }

    fn silent(&self) -> Error {
        self.vanished(format!("it has said nothing for {} s", SILENCE.as_secs()))
    }

    fn vanished(&self, how: impl ToString) -> Error {
        Error::PeerVanished { peer: self.peer, how: how.to_string() }
    }
}

/// Replaces whatever could steer a terminal.
fn printable(value: Value) -> Value {
    let clean = |text: String| text.replace(char::is_control, "?");
    match value {
        Value::String(text) => clean(text).into(),
        Value::Array(items) => items.into_iter().map(printable).collect(),
        Value::Object(members) => {
            members.into_iter().map(|(key, value)| (clean(key), printable(value))).collect()
        }
        plain => plain,
    }
}
