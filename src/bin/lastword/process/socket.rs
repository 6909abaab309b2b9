//! The socket in a store's directory, through which commands reach the server that holds it.

use std::io;
use std::path::{Path, PathBuf};

#[cfg(not(unix))]
pub use {std::net::TcpListener as Listener, std::net::TcpStream as Stream};
#[cfg(unix)]
pub use {std::os::unix::net::UnixListener as Listener, std::os::unix::net::UnixStream as Stream};
#[cfg(not(unix))]
pub use {tokio::net::TcpListener as AsyncListener, tokio::net::TcpStream as AsyncStream};
#[cfg(unix)]
pub use {tokio::net::UnixListener as AsyncListener, tokio::net::UnixStream as AsyncStream};

pub const FILE_NAME: &str = "socket";

/// Removes the socket's file when it is dropped.
pub struct SocketFile(PathBuf);

impl Drop for SocketFile {
    fn drop(&mut self) {
        // A file that stays does no harm: nobody answers on it.
        _ = std::fs::remove_file(&self.0);
    }
}

/// The caller holds the store's lock, so a socket that is there is a dead server's.
#[cfg(unix)]
pub fn bind(dir: &Path) -> io::Result<(Listener, SocketFile)> {
    use std::os::unix::fs::{FileTypeExt, PermissionsExt};

    let path = dir.join(FILE_NAME);
    if path.symlink_metadata().is_ok_and(|found| found.file_type().is_socket()) {
        std::fs::remove_file(&path)?;
    }
    // The directory may be open to other users, who must not be able to connect even for a moment.
    let umask = rustix::process::umask(0o077.into());
    let listener = with_address(dir, |address| Listener::bind(address));
    rustix::process::umask(umask);
    let bound = (listener?, SocketFile(path));
    std::fs::set_permissions(&bound.1.0, PermissionsExt::from_mode(0o600)).map(|()| bound)
}

#[cfg(unix)]
pub fn connect(dir: &Path) -> io::Result<Stream> {
    with_address(dir, |address| Stream::connect(address))
}

/// A socket's path has room for about 100 bytes, so Linux names the directory by a descriptor.
#[cfg(unix)]
fn with_address<T>(dir: &Path, call: impl Fn(&Path) -> io::Result<T>) -> io::Result<T> {
    match call(&dir.join(FILE_NAME)) {
        Err(error) if error.kind() == io::ErrorKind::InvalidInput && cfg!(target_os = "linux") => {
            let dir = std::fs::File::open(dir)?;
            let descriptor = std::os::fd::AsRawFd::as_raw_fd(&dir);
            call(format!("/proc/self/fd/{descriptor}/{FILE_NAME}").as_ref())
        }
        result => result,
    }
}

#[cfg(not(unix))]
pub fn bind(_: &Path) -> io::Result<(Listener, SocketFile)> {
    Err(io::ErrorKind::Unsupported.into())
}

#[cfg(not(unix))]
pub fn connect(_: &Path) -> io::Result<Stream> {
    Err(io::ErrorKind::Unsupported.into())
}
