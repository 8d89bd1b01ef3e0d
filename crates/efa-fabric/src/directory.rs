//! A fabric's directory, which goes away with its last user.
//!
//! Each user holds a shared `flock` on the directory, and whoever gets an exclusive one removes it.
//! What killed users leave behind goes when the next fabric is made.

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

const PREFIX: &str = "efa-fabric";
/// A file that tells a fabric from any other directory with such a name. It is made once the lock is held.
const MARK: &str = "in-use-while-locked";
/// libibverbs holds a sysfs path in 256 bytes, and a fabric's names take up to 140 of them.
const LONGEST_PARENT: usize = 110;

/// Where fabrics live: `$TMPDIR`, or `/tmp` if that is too long for libibverbs.
pub fn parent() -> PathBuf {
    let chosen = std::env::temp_dir();
    let chosen = chosen.canonicalize().unwrap_or(chosen);
    if chosen.as_os_str().len() <= LONGEST_PARENT { chosen } else { "/tmp".into() }
}

/// Waits until the fabric in `path` has no user, and then removes it.
pub fn remove_when_unused(path: &Path) -> io::Result<()> {
    if let Some(directory) = Directory::open(path)?.filter(|_| path.join(MARK).exists()) {
        flock(&directory.lock, FlockOperation::LockExclusive)?;
        directory.remove_if_unused();
    }
    Ok(())
}

fn remove_abandoned(parent: &Path) {
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        if entry.file_name().as_encoded_bytes().starts_with(PREFIX.as_bytes())
            && entry.path().join(MARK).exists()
        {
            // Letting go of it removes it, unless it has a user.
            drop(Directory::open(&entry.path()));
        }
    }
}

/// One user's hold on a directory.
#[derive(Debug)]
pub struct Directory {
    path: PathBuf,
    lock: File,
}

impl Directory {
    /// Makes a private directory under [`parent`].
    pub fn create() -> io::Result<Self> {
        let (parent, private) = (parent(), Permissions::from_mode(0o700));
        remove_abandoned(&parent);
        let made =
            tempfile::Builder::new().prefix(&format!("{PREFIX}.")).permissions(private).tempdir_in(parent)?;
        let (path, lock) = (made.path().canonicalize()?, File::open(made.path())?);
        flock(&lock, FlockOperation::LockShared)?;
        File::create(path.join(MARK))?;
        let _ = made.keep();
        Ok(Self { path, lock })
    }

    /// Where this user's fabric called `name` lives.
    pub fn named(name: &str) -> io::Result<PathBuf> {
        Ok(parent().canonicalize()?.join(format!("{PREFIX}-{}-{name}", geteuid().as_raw())))
    }

    /// Opens a directory of this user, without a hold on it yet.
    fn open(path: &Path) -> io::Result<Option<Self>> {
        let lock = match File::open(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            opened => opened?,
        };
        let found = lock.metadata()?;
        if !found.is_dir() || found.uid() != geteuid().as_raw() || found.mode() & 0o077 != 0 {
            return Err(io::Error::other("it is not a private directory of this user; choose another name"));
        }
        Ok(Some(Self { path: path.to_owned(), lock }))
    }

    /// Joins the users of `path`. Gives `None` if it has none, and then clears what killed ones left.
    pub fn join(path: &Path) -> io::Result<Option<Self>> {
        let Some(directory) = Self::open(path)? else { return Ok(None) };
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
            let doomed = self.path.with_file_name(format!("{PREFIX}.{:016x}", fastrand::u64(..)));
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
