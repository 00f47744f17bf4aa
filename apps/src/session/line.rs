//! How one end's poller talks to the other's, whether that is in this process or not.

use std::str::FromStr;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use spinverbs::Poller;

use super::connection::Connection;
use crate::error::{Error, Result};

/// The ends take turns, so more unread notes than this are a breach of the protocol.
const MAX_UNREAD: usize = 8;
/// For an end that is alive to answer. It may have gigabytes to fault in and fill first.
const ANSWER_TIME: Duration = Duration::from_secs(60);

/// Carries notes, in order, to and from the other end.
pub struct Line<'a> {
    inbox: Receiver<Value>,
    outbox: Outbox<'a>,
}

enum Outbox<'a> {
    Thread(SyncSender<Value>),
    Process(&'a Connection),
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Connected {
    Connected,
}

impl<'a> Line<'a> {
    pub(super) fn pair() -> [Self; 2] {
        let [(to_first, first), (to_second, second)] =
            [(); 2].map(|()| mpsc::sync_channel(MAX_UNREAD));
        [(first, to_second), (second, to_first)]
            .map(|(inbox, outbox)| Self { inbox, outbox: Outbox::Thread(outbox) })
    }

    /// Also gives the way into its inbox, for whoever reads the connection.
    pub(super) fn over(connection: &'a Connection) -> (Self, SyncSender<Value>) {
        let (sender, inbox) = mpsc::sync_channel(MAX_UNREAD);
        (Self { inbox, outbox: Outbox::Process(connection) }, sender)
    }

    /// If the other end has gone, the next wait says so.
    pub fn send(&self, note: impl Serialize) {
        match &self.outbox {
            Outbox::Thread(sender) => _ = sender.try_send(json!(note)),
            Outbox::Process(connection) => connection.send(json!(note)),
        }
    }

    /// The next note, if it has come. Fails if none has and the poller is to stop.
    pub fn try_receive<T: DeserializeOwned>(&self, poller: &Poller) -> Result<Option<T>> {
        match self.inbox.try_recv() {
            Ok(note) => decode(note).map(Some),
            Err(_) if poller.should_stop() => Err(Error::Stopped),
            Err(_) => Ok(None),
        }
    }

    /// Waits for the next note, and keeps the device going meanwhile.
    pub fn receive<T: DeserializeOwned>(&self, poller: &mut Poller) -> Result<T> {
        let start = Instant::now();
        while start.elapsed() < ANSWER_TIME {
            if let Some(note) = self.try_receive(poller)? {
                return Ok(note);
            }
            poller.advance();
        }
        Err(Error::Unexpected(format!("gave no answer in {} s", ANSWER_TIME.as_secs())))
    }

    /// Says that this end's QPs are connected, and waits until the other's are.
    pub fn meet_connected(&self, poller: &mut Poller) -> Result<()> {
        self.send(Connected::Connected);
        self.receive(poller).map(|Connected::Connected| ())
    }
}

/// Reads an endpoint or a window that the other end has offered.
pub fn parse<T: FromStr<Err = spinverbs::Error>>(text: &str) -> Result<T> {
    text.parse().map_err(|error| Error::Unexpected(format!("made a bad offer ({error})")))
}

pub(super) fn decode<T: DeserializeOwned>(note: Value) -> Result<T> {
    serde_json::from_value(note)
        .map_err(|error| Error::Unexpected(format!("said something unexpected ({error})")))
}
