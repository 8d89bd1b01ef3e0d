//! A fabric's directory, which goes away with its last user.
//!
//! Each user holds a shared `flock` on the directory, and whoever gets an exclusive one removes it.

use std::{
    fs::{self, File, Permissions},
    io::{self, ErrorKind},
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
};

use rustix::{
    fs::{FlockOperation, flock},
    process::geteuid,
};

/// One user's hold on a directory.
#[derive(Debug)]
pub struct Directory {
    path: PathBuf,
    lock: File,
}

impl Directory {
    /// Makes a private directory under `$TMPDIR`.
    pub fn create() -> io::Result<Self> {
        let private = Permissions::from_mode(0o700);
        let made = tempfile::Builder::new().prefix("efa-fabric.").permissions(private).tempdir()?;
        let (path, lock) = (made.path().canonicalize()?, File::open(made.path())?);
        flock(&lock, FlockOperation::LockShared)?;
        let _ = made.keep();
        Ok(Self { path, lock })
    }

    /// Where this user's fabric called `name` lives.
    pub fn named(name: &str) -> io::Result<PathBuf> {
        Ok(std::env::temp_dir().canonicalize()?.join(format!("efa-fabric-{}-{name}", geteuid().as_raw())))
    }

    /// Joins the users of `path`. Gives `None` if it has none, and then clears what killed ones left.
    pub fn join(path: &Path) -> io::Result<Option<Self>> {
        let lock = match File::open(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            opened => opened?,
        };
        let found = lock.metadata()?;
        if !found.is_dir() || found.uid() != geteuid().as_raw() || found.mode() & 0o077 != 0 {
            return Err(io::Error::other("it is not a private directory of this user; choose another name"));
        }
        let directory = Self { path: path.to_owned(), lock };
        directory.remove_if_unused();
        flock(&directory.lock, FlockOperation::LockShared)?;
        Ok(directory.is_in_place().then_some(directory))
    }

    /// Moves the finished directory to `path`. Gives false if another user got there first.
    pub fn publish(&mut self, path: &Path) -> io::Result<bool> {
        match fs::rename(&self.path, path) {
            Err(error) if matches!(error.kind(), ErrorKind::DirectoryNotEmpty | ErrorKind::AlreadyExists) => {
                Ok(false)
            }
            moved => moved.map(|()| {
                path.clone_into(&mut self.path);
                true
            }),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    fn is_in_place(&self) -> bool {
        let identity = |file: fs::Metadata| (file.dev(), file.ino());
        let at_path = fs::symlink_metadata(&self.path).map(identity);
        at_path.is_ok_and(|at_path| self.lock.metadata().is_ok_and(|held| identity(held) == at_path))
    }

    fn remove_if_unused(&self) {
        if flock(&self.lock, FlockOperation::NonBlockingLockExclusive).is_ok() && self.is_in_place() {
            // Emptied in place, the directory could be replaced by a new fabric half way.
            let doomed = self.path.with_file_name(format!("efa-fabric.{:016x}", fastrand::u64(..)));
            let _ = fs::rename(&self.path, &doomed).and_then(|()| fs::remove_dir_all(doomed));
        }
    }
}

impl Drop for Directory {
    fn drop(&mut self) {
        let _ = flock(&self.lock, FlockOperation::Unlock);
        self.remove_if_unused();
    }
}
