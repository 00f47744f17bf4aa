//! Where a server listens, and how the two ends find each other.

use std::net::{Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::str::FromStr;
use std::time::{Duration, Instant};
use std::{fmt, io, thread};

use crate::error::{Error, Result};
use crate::report::tell;

/// As in perftest.
const DEFAULT_PORT: u16 = 18515;
/// So that nothing listens on a network unless asked to.
const DEFAULT_HOST: &str = "127.0.0.1";
/// How long a client keeps trying, for a server that was started at the same time.
const CONNECT_TIME: Duration = Duration::from_secs(3);
const RETRY_EVERY: Duration = Duration::from_millis(20);

/// A TCP address of which the host or the port may have been left out.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    host: String,
    port: u16,
}

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let (host, port) = match text.rsplit_once(':') {
            _ if text.bytes().all(|byte| byte.is_ascii_digit()) => ("", Some(text)),
            Some(_) if text.ends_with(']') || text.parse::<Ipv6Addr>().is_ok() => (text, None),
            Some((host, port)) => (host, Some(port)),
            None => (text, None),
        };
        let host = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
        let port = port.map_or(Ok(DEFAULT_PORT), str::parse);
        Ok(Self {
            host: if host.is_empty() { DEFAULT_HOST } else { host }.into(),
            port: port.map_err(|_| "give HOST:PORT, HOST or PORT, with a port up to 65535")?,
        })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

impl Address {
    /// Says where it listens, and waits for one client for as long as that takes.
    pub(super) fn accept(&self) -> Result<(TcpStream, SocketAddr)> {
        let candidates = self.resolve()?;
        let accept = || {
            let listener = TcpListener::bind(&*candidates)?;
            tell(format_args!("listening on {}", listener.local_addr()?));
            listener.accept()
        };
        accept().map_err(|source| Error::Listen { address: self.to_string(), source })
    }

    pub(super) fn connect(&self) -> Result<(TcpStream, SocketAddr)> {
        let (candidates, start) = (self.resolve()?, Instant::now());
        let mut source = io::ErrorKind::AddrNotAvailable.into();
        while start.elapsed() < CONNECT_TIME {
            for &peer in &candidates {
                match TcpStream::connect_timeout(&peer, CONNECT_TIME) {
                    Ok(stream) => return Ok((stream, peer)),
                    Err(error) => source = error,
                }
            }
            thread::sleep(RETRY_EVERY);
        }
        Err(Error::Connect { address: self.to_string(), source })
    }

    fn resolve(&self) -> Result<Vec<SocketAddr>> {
        let found = (self.host.as_str(), self.port).to_socket_addrs();
        found
            .map(Vec::from_iter)
            .map_err(|source| Error::Resolve { host: self.host.clone(), source })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_host_is_loopback_and_a_missing_port_the_default() {
        for (text, meaning) in [
            ("7000", "127.0.0.1:7000"),
            (":7000", "127.0.0.1:7000"),
            ("node7", "node7:18515"),
            ("0.0.0.0:1", "0.0.0.0:1"),
            ("::1", "[::1]:18515"),
            ("[::1]", "[::1]:18515"),
            ("[::1]:7000", "[::1]:7000"),
        ] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), meaning);
        }
        for text in ["", "65536", "host:", "host:port", "host:-1"] {
            assert!(text.parse::<Address>().is_err(), "{text}");
        }
    }
}
