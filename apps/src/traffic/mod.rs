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
pub use self::pattern::Pattern;
use self::ping_pong::Pong;
pub use self::ping_pong::{Ping, RoundTrips};
pub use self::plan::{Limit, Op, Pace, Plan};
use self::stream::Drain;
pub use self::stream::{Flow, Pour};
use crate::arguments::TrafficArguments;
use crate::error::{Error, Result};
use crate::report::{BOLD, Report, tell};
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
    let open = || arguments.session.device.open();
    let (session, plan) = Session::open(&arguments.session, open, command, plan, Plan::check)?;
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
    session.add_setup(&mut report, setups);
    Ok(report)
}
