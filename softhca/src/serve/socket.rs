//! The socket file, which is private from its first moment and removed at the end.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};

use rustix::fs::Mode;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use super::ServeError;

/// Removes the file when dropped, unless another has taken its place.
pub(super) struct SocketFile {
    path: PathBuf,
    inode: u64,
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if fs::symlink_metadata(&self.path).is_ok_and(|file| file.ino() == self.inode) {
            // A file that stays is replaced by the next server.
            let _ = fs::remove_file(&self.path);
        }
    }
}

pub(super) fn listen(path: &Path) -> Result<(OwnedFd, SocketFile), ServeError> {
    let failed = |source| ServeError::Listen { path: path.into(), source };
    if let Ok(existing) = fs::symlink_metadata(path) {
        if !existing.file_type().is_socket() {
            return Err(ServeError::NotASocket(path.into()));
        }
        if !is_stale(path).map_err(failed)? {
            return Err(ServeError::InUse(path.into()));
        }
        fs::remove_file(path).map_err(failed)?;
    }
    bind(path).map_err(failed)
}

/// Asks with a socket of the wrong type. A live server would take a true connection for its client.
fn is_stale(path: &Path) -> io::Result<bool> {
    match UnixDatagram::unbound()?.connect(path) {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => Err(error),
        result => Ok(result.is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)),
    }
}

fn bind(path: &Path) -> io::Result<(OwnedFd, SocketFile)> {
    let socket =
        net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    // Linux gives the file the socket's own mode.
    rustix::fs::fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
    net::bind(&socket, &SocketAddrUnix::new(path)?)?;
    let file =
        SocketFile { path: std::path::absolute(path)?, inode: fs::symlink_metadata(path)?.ino() };
    net::listen(&socket, 1)?;
    Ok((socket, file))
}
