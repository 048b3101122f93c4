//! The data directory: its lock, its format, and the atomic replacement of its database.

use std::{
    fs::{self, DirBuilder, File, TryLockError},
    io::{self, ErrorKind, Write},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    time::SystemTime,
};

use super::error::OpenErrorKind;

const DATABASE: &str = "fjall";
/// A database that is being written.
const DRAFT: &str = "fjall.new";
/// The database that a restore replaces, between the restore's two renames.
const REPLACED: &str = "fjall.old";
/// The complete result of a repair, before its rename.
const REPAIRED: &str = "fjall.repaired";

const FORMAT_DRAFT: &str = "FORMAT.new";

/// The layout of the directory, its entries and its records.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Format {
    V1 = 1,
    /// Adds the watermark.
    V2 = 2,
}

/// A data directory that this process has locked, until it is dropped or the process dies.
pub(super) struct Directory {
    path: PathBuf,
    lock: File,
}

impl Drop for Directory {
    /// Closing the file is not enough: a child process shares the lock between `fork` and `exec`.
    fn drop(&mut self) {
        self.lock.unlock().ok();
    }
}

impl Directory {
    /// Locks the directory at `path`, which is created if it is missing.
    pub(super) fn create_and_lock(path: &Path) -> Result<Self, OpenErrorKind> {
        DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        Self::lock(path)
    }

    /// Locks the directory at `path`, in which a store must have run.
    pub(super) fn lock_existing(path: &Path) -> Result<Self, OpenErrorKind> {
        if !path.join("FORMAT").try_exists()? && !path.join(DATABASE).try_exists()? {
            return Err(OpenErrorKind::Uninitialized);
        }
        Self::lock(path)
    }

    fn lock(path: &Path) -> Result<Self, OpenErrorKind> {
        let lock_path = path.join("LOCK");
        // NFS locks only a file that is open for writing, and `verify` accepts a read-only mount.
        let lock = File::options().append(true).create(true).open(&lock_path);
        let lock = lock.or_else(|error| File::open(&lock_path).map_err(|_| error))?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => OpenErrorKind::Locked,
            TryLockError::Error(error) => error.into(),
        })?;
        Ok(Self { path: path.canonicalize()?, lock })
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn database_path(&self) -> PathBuf {
        self.path.join(DATABASE)
    }

    pub(super) fn format_path(&self) -> PathBuf {
        self.path.join("FORMAT")
    }

    /// If the directory is new, calls `create` with the path for its database, and returns `true`.
    ///
    /// `FORMAT` is created last, so a `FORMAT` file without a database always means lost data.
    pub(super) fn initialize(
        &self,
        create: impl FnOnce(&Path) -> Result<(), OpenErrorKind>,
    ) -> Result<bool, OpenErrorKind> {
        if self.format_path().try_exists()? {
            return Ok(false);
        }
        let is_new = self.find_database()?.is_none();
        if is_new {
            self.write_format_draft()?;
            self.create_draft(create)?;
            self.rename(DRAFT, DATABASE)?;
        }
        if self.path.join(FORMAT_DRAFT).try_exists()? {
            // The data directory may be new, and its entry is durable only once its parent is
            // synced.
            for parent in self.path.ancestors().skip(1).flat_map(File::open) {
                parent.sync_all().ok();
            }
            self.rename(FORMAT_DRAFT, "FORMAT")?;
        }
        Ok(is_new)
    }

    /// Returns `None` if the `FORMAT` file is missing or corrupt.
    pub(super) fn read_format(&self) -> Result<Option<Format>, OpenErrorKind> {
        let content = match fs::read(self.format_path()) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            content => content?,
        };
        match String::from_utf8_lossy(&content).trim().parse() {
            Ok(1) => Ok(Some(Format::V1)),
            Ok(2) => Ok(Some(Format::V2)),
            Ok(other) => Err(OpenErrorKind::OtherFormat(other)),
            Err(_) => Ok(None),
        }
    }

    /// Atomically sets the `FORMAT` file to the latest format.
    pub(super) fn write_format(&self) -> io::Result<()> {
        self.write_format_draft()?;
        self.rename(FORMAT_DRAFT, "FORMAT")
    }

    /// Returns the database's path, which differs if a restore or repair was interrupted.
    pub(super) fn find_database(&self) -> io::Result<Option<PathBuf>> {
        for path in [DATABASE, REPLACED, REPAIRED].map(|name| self.path.join(name)) {
            if path.try_exists()? {
                return Ok(Some(path));
            }
        }
        Ok(None)
    }

    /// Moves the database to its usual path after an interrupted restore or repair.
    pub(super) fn restore_database_path(&self) -> io::Result<()> {
        if let Some(path) = self.find_database()?.filter(|path| *path != self.database_path()) {
            self.rename(path, DATABASE)?;
        }
        Ok(())
    }

    /// Removes the temporary databases of an interrupted restore or repair.
    pub(super) fn remove_temporary_databases(&self) -> io::Result<()> {
        [DRAFT, REPLACED, REPAIRED].into_iter().try_for_each(|name| self.remove_directory(name))
    }

    /// Lets `create` write a database, which then replaces the current, closed one.
    pub(super) fn replace_database<T, E: From<OpenErrorKind>>(
        &self,
        create: impl FnOnce(&Path) -> Result<T, E>,
    ) -> Result<T, E> {
        let created = self.create_draft(create)?;
        self.rename(DATABASE, REPLACED)
            .and_then(|()| self.rename(DRAFT, DATABASE))
            .and_then(|()| self.remove_directory(REPLACED))
            .map_err(OpenErrorKind::Io)?;
        Ok(created)
    }

    /// Like `replace_database`, but keeps the current database and also returns its new path.
    pub(super) fn replace_and_keep_database<T>(
        &self,
        create: impl FnOnce(&Path) -> Result<T, OpenErrorKind>,
    ) -> Result<(T, PathBuf), OpenErrorKind> {
        let created = self.create_draft(create)?;
        let timestamp = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
        let original_name = format!("fjall.before-repair-{}", timestamp.replace([':', '-'], ""));
        self.rename(DRAFT, REPAIRED)?;
        self.rename(DATABASE, &original_name)?;
        self.rename(REPAIRED, DATABASE)?;
        Ok((created, self.path.join(original_name)))
    }

    fn create_draft<T, E: From<OpenErrorKind>>(
        &self,
        create: impl FnOnce(&Path) -> Result<T, E>,
    ) -> Result<T, E> {
        self.remove_directory(DRAFT).map_err(OpenErrorKind::Io)?;
        create(&self.path.join(DRAFT)).inspect_err(|_| _ = self.remove_directory(DRAFT))
    }

    fn write_format_draft(&self) -> io::Result<()> {
        let mut file = File::create(self.path.join(FORMAT_DRAFT))?;
        writeln!(file, "{}", Format::V2 as u32)?;
        file.sync_all()?;
        File::open(&self.path)?.sync_all()
    }

    fn rename(&self, source: impl AsRef<Path>, target: &str) -> io::Result<()> {
        fs::rename(self.path.join(source), self.path.join(target))?;
        File::open(&self.path)?.sync_all()
    }

    fn remove_directory(&self, name: &str) -> io::Result<()> {
        match fs::remove_dir_all(self.path.join(name)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            result => result,
        }
    }
}
