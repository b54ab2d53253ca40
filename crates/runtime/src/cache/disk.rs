//! The disk cache: a file for each entry. Any failure is a miss, and so costs only a compile.
//!
//! Entries are machine code, so only files that nobody else could have written are read.

use std::fs::{self, DirBuilder, File, Metadata};
use std::hash::Hash;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use tempfile::NamedTempFile;

use super::Key;

const MAX_BYTES: u64 = 512 << 20;
/// What a file system spends on even the smallest file.
const BLOCK_BYTES: u64 = 4096;
/// One write in this many is followed by a check of the folder's size.
const WRITES_PER_SWEEP: u128 = 1024;
/// A hit renews an entry's time if that is older than this.
const RENEW_AFTER: Duration = Duration::from_secs(24 * 60 * 60);
const EXTENSION: &str = "millcode";

pub struct DiskCache {
    folder: PathBuf,
    identity: Key,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DiskUsage {
    pub entries: usize,
    pub bytes: u64,
    pub limit_bytes: u64,
}

impl DiskCache {
    /// `None` if this build cannot be told from others. The folder is made by the first write.
    pub fn open(folder: &Path, identity: impl Hash) -> Option<Self> {
        let build = fs::metadata(own_binary()?).ok()?;
        let identity = Key::of((identity, build.len(), build.modified().ok()?));
        Some(Self { folder: folder.into(), identity })
    }

    pub fn get(&self, key: Key) -> Option<Vec<u8>> {
        let name = self.name(key);
        let mut file = File::open(self.path(name)).ok()?;
        let metadata = file.metadata().ok()?;
        if !is_private(&metadata) || metadata.len() > MAX_BYTES {
            return None;
        }
        let mut contents = vec![0; metadata.len() as usize];
        file.read_exact(&mut contents).ok()?;
        let (payload, stored) = contents.split_last_chunk()?;
        if *stored != checksum(name, payload) {
            return None;
        }
        if metadata.modified().ok()?.elapsed().is_ok_and(|age| age > RENEW_AFTER) {
            let _ = file.set_modified(SystemTime::now());
        }
        contents.truncate(payload.len());
        Some(contents)
    }

    pub fn put(&self, key: Key, payload: &[u8]) {
        let name = self.name(key);
        let _ = self.write(name, payload);
        // The hash decides, so that many short processes sweep as often as one long one.
        let blocks = u128::from((payload.len() as u64).div_ceil(BLOCK_BYTES));
        if name.0 % WRITES_PER_SWEEP < blocks {
            let _ = Self::shrink(&self.folder, MAX_BYTES);
        }
    }

    pub fn usage(folder: &Path) -> io::Result<DiskUsage> {
        let entries = entries(folder)?;
        let bytes = entries.iter().map(|entry| entry.bytes).sum();
        Ok(DiskUsage { entries: entries.len(), bytes, limit_bytes: MAX_BYTES })
    }

    /// Removes the oldest entries until at most `limit` bytes are left. Other files stay.
    pub fn shrink(folder: &Path, limit: u64) -> io::Result<()> {
        let mut entries = entries(folder)?;
        entries.sort_unstable_by_key(|entry| std::cmp::Reverse(entry.modified));
        let mut total = 0;
        for entry in entries {
            total += entry.bytes;
            if total > limit {
                unless_missing(fs::remove_file(entry.path))?;
            }
        }
        Ok(())
    }

    fn name(&self, key: Key) -> Key {
        Key::of((self.identity, key))
    }

    fn path(&self, name: Key) -> PathBuf {
        self.folder.join(format!("{:032x}.{EXTENSION}", name.0))
    }

    fn write(&self, name: Key, payload: &[u8]) -> io::Result<()> {
        let mut folder = DirBuilder::new();
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut folder, 0o700);
        folder.recursive(true).create(&self.folder)?;
        // Only its owner can use it, and the extension has it swept if this process dies.
        let mut file = NamedTempFile::with_suffix_in(format!(".{EXTENSION}"), &self.folder)?;
        file.write_all(&[payload, &checksum(name, payload)].concat())?;
        file.persist(self.path(name))?;
        Ok(())
    }
}

/// It covers the name, so that an entry is valid under no other.
fn checksum(name: Key, payload: &[u8]) -> [u8; 16] {
    Key::of((name, payload)).0.to_le_bytes()
}

struct Entry {
    path: PathBuf,
    bytes: u64,
    modified: SystemTime,
}

fn entries(folder: &Path) -> io::Result<Vec<Entry>> {
    let files = unless_missing(fs::read_dir(folder))?.into_iter().flatten();
    let entry = |file: io::Result<fs::DirEntry>| {
        let file = file.ok()?;
        let path = Some(file.path()).filter(|path| path.extension() == Some(EXTENSION.as_ref()))?;
        let metadata = file.metadata().ok()?;
        let bytes = metadata.len().max(1).next_multiple_of(BLOCK_BYTES);
        Some(Entry { path, bytes, modified: metadata.modified().ok()? })
    };
    Ok(files.filter_map(entry).collect())
}

/// Another process may remove a file at any time.
fn unless_missing<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}

#[cfg(unix)]
fn is_private(metadata: &Metadata) -> bool {
    use std::os::unix::fs::MetadataExt;
    // SAFETY: `geteuid` has no preconditions.
    metadata.is_file()
        && metadata.uid() == unsafe { libc::geteuid() }
        && metadata.mode() & 0o022 == 0
}

/// Windows keeps a user's cache folder private by its access list.
#[cfg(not(unix))]
fn is_private(metadata: &Metadata) -> bool {
    metadata.is_file()
}

/// The library or program that holds this code.
fn own_binary() -> Option<PathBuf> {
    // For a program, the loader may know only the name by which it was called.
    let library = process_path::get_dylib_path().filter(|path| path.is_absolute());
    library.or_else(|| std::env::current_exe().ok())
}
