//! `spinverbs softhca`: one software ConnectX for one QEMU.

use std::path::Path;

use serde_json::json;
use softhca::serve::Server;
use softhca::{Options, Violation};

use crate::error::{Error, Result};
use crate::report::{Report, tell};

pub fn run(socket: &Path) -> Result<Report> {
    let server = Server::bind(socket, Options::default())?;
    tell(format_args!("serving a software ConnectX at {}", socket.display()));
    let mut violations = 0;
    server.run(|Violation { rule, detail }| {
        violations += 1;
        tell(format_args!("violation: {rule}: {detail}"));
    })?;
    if violations > 0 {
        return Err(Error::Violations(violations));
    }
    let mut report = Report::default();
    report.line("the client has left, and broke none of the device's rules");
    report.keys(json!({ "socket": socket.to_string_lossy(), "violations": violations }));
    Ok(report)
}
