//! What recovery assumes of a device, put to the test when it is opened.

use crate::device::Device;
use crate::error::Error;
use crate::poller::QpConfig;

/// What recovery can learn from this device about the requests that it executed as a responder.
///
/// It is found by experiment when the device is opened, which can refute an assumption and cannot
/// prove one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Evidence {
    /// A stopped QP names the first packet that it did not execute, so every request's fate is known.
    Exact,
    /// Only the count of completed receives can be trusted. A plain WRITE or an atomic that was in
    /// flight may end with an unknown outcome.
    CountOnly,
    /// A message can be accepted and yet never be reported, so nothing is replayed.
    None,
}

pub(crate) fn check(device: &Device) -> Result<Evidence, Error> {
    let mut poller = device.poller()?;
    let qp = poller.create_qp(&QpConfig::default())?;
    let connected = poller.connect(qp, &poller.endpoint(qp)?);
    Ok(if connected.is_ok() { Evidence::Exact } else { Evidence::CountOnly })
}
