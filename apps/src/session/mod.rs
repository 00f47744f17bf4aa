//! The two ends of a run: both in this process, or one here and one beyond a TCP connection.
//!
//! Each end is a pinned poller with a [`Line`] to the other, and cannot tell which case it is in.
//! The calling thread supervises: it sleeps off the pollers' cores, and stops them if the peer goes.

mod address;
mod connection;
mod line;

use std::net::SocketAddr;
use std::sync::{Mutex, PoisonError};

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;
use spinverbs::{Controller, Device, Poller, PollerConfig, available_cores, check_cores};

pub use self::address::Address;
use self::connection::Connection;
pub use self::line::{Line, parse};
use crate::arguments::SessionArguments;
use crate::cores::{self, CoreList};
use crate::error::{Error, Result};
use crate::report::{Report, Setup};

/// The client chooses the traffic, starts it and measures it. The server answers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Client,
    Server,
}

/// An open device, cores for the ends that are here, and the way to any that is not.
pub struct Session {
    device: Device,
    /// In the order of `roles`.
    cores: Vec<usize>,
    roles: &'static [Role],
    connection: Option<Connection>,
}

impl Session {
    /// Also returns the plan to follow: a server takes its client's, which `check` must pass.
    pub fn open<P: Serialize + DeserializeOwned>(
        arguments: &SessionArguments,
        open_device: impl FnOnce() -> Result<Device>,
        command: &str,
        own_plan: P,
        check: impl FnOnce(&P) -> Result<(), String>,
    ) -> Result<(Self, P)> {
        let roles: &[Role] = match (&arguments.listen, &arguments.peer) {
            (Some(_), _) => &[Role::Server],
            (_, Some(_)) => &[Role::Client],
            _ => &[Role::Client, Role::Server],
        };
        // Whether there are cores is known before the device is touched; which are near it, after.
        choose_cores(arguments.cores.as_ref(), roles, None)?;
        let device = open_device()?;
        let cores = choose_cores(arguments.cores.as_ref(), roles, device.attributes().numa_node)?;

        let mut session = Self { device, cores, roles, connection: None };
        let mut plan = Ok(own_plan);
        if let Some(address) = &arguments.listen {
            let connection = session.connection.insert(Connection::new(address.accept()?)?);
            plan = connection.welcome(command).and_then(line::decode).and_then(|plan| {
                check(&plan).map_err(|why| connection.fault(format!("asked too much: {why}")))?;
                Ok(plan)
            });
        } else if let (Some(address), Ok(plan)) = (&arguments.peer, &plan) {
            let connection = session.connection.insert(Connection::new(address.connect()?)?);
            connection.propose(command, json!(plan))?;
        }
        let plan = session.conclude_if_failed(plan)?;
        Ok((session, plan))
    }

    /// The ends that are here, the client first.
    pub fn roles(&self) -> &[Role] {
        self.roles
    }

    /// The cores of the ends that are here, the client's first.
    pub fn cores(&self) -> &[usize] {
        &self.cores
    }

    /// The other process, if there is one.
    pub fn peer(&self) -> Option<SocketAddr> {
        self.connection.as_ref().map(|connection| connection.peer)
    }

    /// Reports where the run took place, given the set-ups of an end here and of the other.
    pub fn add_setup(&self, report: &mut Report, [own, other]: [Setup; 2]) {
        let cores: Vec<_> = self.cores().iter().map(usize::to_string).collect();
        if let Some(address) = self.peer() {
            own.add_to(report);
            report.row("core", cores.join(""));
            report.row("peer", format_args!("{address}: {}", other.summary()));
            report.keys(json!({ "peer": address, "peer_setup": other }));
        } else {
            own.worse(other).add_to(report);
            report.row("cores", format_args!("{}, a pinned poller on each", cores.join(" and ")));
        }
        report.keys(json!({ "cores": self.cores() }));
    }

    /// Runs `work` for each end that is here, and returns the results, the client's first. If either
    /// end fails, both do.
    pub fn run<T: Send>(
        &self,
        config: &PollerConfig,
        work: impl Fn(Role, &mut Poller, &Line) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let Some(connection) = &self.connection else {
            return self.run_ends(config, Line::pair().into(), work, |_| ());
        };
        let (line, inbox) = Line::over(connection);
        let mut ending = None;
        let work_and_close = |role, poller: &mut Poller, line: &Line| {
            let result = work(role, poller, line);
            connection
                .close(result.as_ref().err().filter(|error| !matches!(error, Error::Stopped)));
            result
        };
        let results = self.run_ends(config, vec![line], work_and_close, |pollers| {
            ending = Some(connection.watch(&inbox));
            pollers.iter().for_each(Controller::request_stop);
        });
        self.conclude_if_failed(results.map_err(|error| match (error, ending) {
            (Error::Stopped, Some(ending)) => ending,
            // A request that the peer's end has failed says less than the peer does.
            (Error::Library(_), Some(ending @ Error::PeerFailed { .. })) => ending,
            (error, _) => error,
        }))
    }

    fn run_ends<T: Send>(
        &self,
        config: &PollerConfig,
        lines: Vec<Line>,
        work: impl Fn(Role, &mut Poller, &Line) -> Result<T> + Sync,
        supervise: impl FnOnce(&[Controller]),
    ) -> Result<Vec<T>> {
        // Each is locked once, by its own poller.
        let lines: Vec<_> = lines.into_iter().map(Mutex::new).collect();
        let work = |end: usize, poller: &mut Poller| {
            let line = lines[end].lock().unwrap_or_else(PoisonError::into_inner);
            work(self.roles[end], poller, &line)
        };
        self.device.run_supervised(&self.cores, config, work, |pollers| {
            cores::keep_off(&self.cores);
            supervise(pollers);
        })
    }

    /// Tells the peer of a failure, and names the peer in one that concerns it.
    fn conclude_if_failed<T>(&self, result: Result<T>) -> Result<T> {
        let Some(connection) = &self.connection else { return result };
        result.map_err(|error| {
            connection.close(Some(&error));
            match error {
                Error::Unexpected(fault) => connection.fault(fault),
                Error::Library(source @ spinverbs::Error::Failed { .. }) => {
                    Error::Transfer { peer: connection.peer, source }
                }
                error => error,
            }
        })
    }
}

fn choose_cores(
    given: Option<&CoreList>,
    roles: &[Role],
    numa_node: Option<u32>,
) -> Result<Vec<usize>> {
    let Some(CoreList(cores)) = given else {
        let allowed = available_cores();
        return match cores::default_pair(&allowed, numa_node) {
            Some(pair) if allowed.len() >= roles.len() => {
                Ok(roles.iter().map(|&role| pair[role as usize]).collect())
            }
            _ => Err(Error::TooFewCores(allowed)),
        };
    };
    if cores.len() != roles.len() {
        let need = match roles {
            [_] => "the one end in this process needs exactly one, such as --cores 2",
            _ => "the two ends in this process need one each, such as --cores 2,3",
        };
        return Err(Error::Usage(format!("--cores lists {}, and {need}", cores.len())));
    }
    check_cores(cores)?;
    Ok(cores.clone())
}
