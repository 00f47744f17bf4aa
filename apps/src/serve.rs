//! `spinverbs softhca`: one software ConnectX for one QEMU.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use serde_json::json;
use softhca::serve::Server;
use softhca::{Faults, Mischief, Options, Violation};

use crate::arguments::ServeArguments;
use crate::error::{Error, Result};
use crate::report::{Report, tell};

pub fn run(arguments: &ServeArguments) -> Result<Report> {
    let &ServeArguments { ref socket, faults: fault_seed, fault_rate } = arguments;
    let server = Server::bind(socket, Options { fault_seed, ..Options::default() })?;
    let (session, session_end) = mpsc::channel();
    let injector = server.faults().zip(fault_seed).map(|(card, seed)| {
        let interval = Duration::from_secs(1) / fault_rate;
        thread::spawn(move || inject(&card, seed, interval, &session_end))
    });
    tell(format_args!("serving a software ConnectX at {}", socket.display()));
    let mut violations = 0;
    server.run(|Violation { rule, detail }| {
        violations += 1;
        tell(format_args!("violation: {rule}: {detail}"));
    })?;
    drop(session);
    let faults = injector.map_or(0, |thread| thread.join().expect("injecting does not panic"));
    if violations > 0 {
        return Err(Error::Violations(violations));
    }
    let mut report = Report::default();
    report.line("the client has left, and broke none of the device's rules");
    if fault_seed.is_some() {
        report.line(format_args!("{faults} faults were injected"));
    }
    report.keys(json!({
        "socket": socket.to_string_lossy(),
        "violations": violations,
        "faults": faults,
    }));
    Ok(report)
}

/// Strikes after each `interval` until the session ends, and returns the count.
fn inject(card: &Faults, seed: u64, interval: Duration, session_end: &Receiver<()>) -> u64 {
    let mut mischief = Mischief::new(seed, [card.clone()]);
    while session_end.recv_timeout(interval) == Err(RecvTimeoutError::Timeout) {
        if !card.connections().is_empty() {
            mischief.strike();
        }
    }
    mischief.total()
}
