//! What `lat` and `bw` share: a plan, two connected ends, and the loops that run on them.

mod end;
mod messages;
mod mode;
mod pattern;
mod ping_pong;
mod plan;
mod stream;

use serde_json::json;

use self::end::End;
pub use self::mode::specialised;
use self::ping_pong::Pong;
pub use self::ping_pong::{Ping, RoundTrips};
pub use self::plan::{Limit, Op, Pace, Plan};
use self::stream::Drain;
pub use self::stream::{Flow, Pour};
use crate::arguments::TrafficArguments;
use crate::error::{Error, Result};
use crate::report::{BOLD, Report, Setup, tell};
use crate::session::{Role, Session};
use crate::units::counted;

/// What an end has to show.
enum Outcome<T> {
    Measured(T),
    Served(u64),
}

/// Runs the ends that are in this process. The client's runs `measure`, and `describe` then opens
/// the report with its result.
pub fn run<T: Send>(
    command: &str,
    pace: Pace,
    arguments: &TrafficArguments,
    measure: impl Fn(&mut End, Limit) -> Result<T> + Sync,
    describe: impl FnOnce(&mut Report, &Plan, &T),
) -> Result<Report> {
    let (plan, limit) = (Plan::new(pace, arguments)?, Limit::new(arguments));
    if arguments.session.listen.is_some() && arguments.describes_traffic() {
        tell(
            "note: the client chooses the traffic, so --op, -s, -n, -D, --depth and --verify are ignored here",
        );
    }
    let (session, plan) = Session::open(&arguments.session, command, plan, Plan::check)?;
    let mut ends = session.run(&plan.poller_config(), |role, poller, line| {
        let (mut end, setups) = End::connect(poller, line, plan, role)?;
        let outcome = match role {
            Role::Client => Outcome::Measured(measure(&mut end, limit)?),
            Role::Server if plan.is_answered() => {
                Outcome::Served(specialised(plan, Pong(&mut end))?)
            }
            Role::Server => Outcome::Served(specialised(plan, Drain(&mut end))?),
        };
        Ok((role, outcome, setups))
    })?;
    let (role, outcome, setups) = ends.drain(..).next().ok_or(Error::Stopped)?;

    let Plan { op, size, verify, .. } = plan;
    let mut report = Report::default();
    report.keys(json!({ "command": command, "role": role, "op": op, "size": size }));
    match outcome {
        Outcome::Measured(result) => describe(&mut report, &plan, &result),
        Outcome::Served(messages) => {
            let served = counted(messages, "message");
            report.line(format_args!("{BOLD}{op}, {size}{BOLD:#}: served {served}\n"));
            report.keys(json!({ "messages": messages }));
        }
    }
    report.keys(json!({ "verified": verify }));
    if verify {
        report.row("verified", "every byte of every message, inside the measured time");
    }
    add_setup(&mut report, &session, setups);
    Ok(report)
}

fn add_setup(report: &mut Report, session: &Session, [own, other]: [Setup; 2]) {
    let cores: Vec<_> = session.cores().iter().map(usize::to_string).collect();
    if let Some(address) = session.peer() {
        own.add_to(report);
        report.row("core", cores.join(""));
        report.row("peer", format_args!("{address}: {}", other.summary()));
        report.keys(json!({ "peer": address, "peer_setup": other }));
    } else {
        own.worse(other).add_to(report);
        report.row("cores", format_args!("{}, a pinned poller on each", cores.join(" and ")));
    }
    report.keys(json!({ "cores": session.cores() }));
}
