//! Access to a node's state directory.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;

/// Linux may cache one write as one folio, and then traverses all of it for each later record and
/// sync.
const WRITE_BYTES_MAX: usize = 32 << 10;

/// Directory entries are durable after [`Disk::sync`], and file contents after [`DiskFile::sync`].
pub trait Disk: Send + Sync {
    fn list(&self) -> io::Result<Vec<String>>;
    fn open(&self, name: &str) -> io::Result<Box<dyn DiskFile>>;
    fn open_to_write(&self, name: &str) -> io::Result<Box<dyn DiskFile>>;
    /// Creates the file `name`, or truncates it if it exists.
    fn create(&self, name: &str) -> io::Result<Box<dyn DiskFile>>;
    fn rename(&self, from: &str, to: &str) -> io::Result<()>;
    fn link(&self, from: &str, to: &str) -> io::Result<()>;
    fn remove(&self, name: &str) -> io::Result<()>;
    fn sync(&self) -> io::Result<()>;
}

pub trait DiskFile: Send {
    fn size(&self) -> io::Result<usize>;
    fn read(&self, offset: usize, length: usize) -> io::Result<Vec<u8>>;
    fn write(&self, offset: usize, bytes: &[u8]) -> io::Result<()>;
    fn sync(&self) -> io::Result<()>;

    fn read_all(&self) -> io::Result<Vec<u8>> {
        self.read(0, self.size()?)
    }
}

/// A directory of the real file system. Its files have mode 0600.
pub struct StateDirectory(pub PathBuf);

impl Disk for StateDirectory {
    fn list(&self) -> io::Result<Vec<String>> {
        fs::read_dir(&self.0)?
            .map(|entry| Ok(entry?.file_name().to_string_lossy().into()))
            .collect()
    }

    fn open(&self, name: &str) -> io::Result<Box<dyn DiskFile>> {
        Ok(Box::new(File::open(self.0.join(name))?))
    }

    fn open_to_write(&self, name: &str) -> io::Result<Box<dyn DiskFile>> {
        Ok(Box::new(
            File::options().write(true).open(self.0.join(name))?,
        ))
    }

    fn create(&self, name: &str) -> io::Result<Box<dyn DiskFile>> {
        let mut options = File::options();
        options.write(true).create(true).truncate(true).mode(0o600);
        Ok(Box::new(options.open(self.0.join(name))?))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        fs::rename(self.0.join(from), self.0.join(to))
    }

    fn link(&self, from: &str, to: &str) -> io::Result<()> {
        fs::hard_link(self.0.join(from), self.0.join(to))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        fs::remove_file(self.0.join(name))
    }

    fn sync(&self) -> io::Result<()> {
        File::open(&self.0)?.sync_all()
    }
}

impl DiskFile for File {
    fn size(&self) -> io::Result<usize> {
        Ok(self.metadata()?.len() as usize)
    }

    fn read(&self, offset: usize, length: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.read_exact_at(&mut bytes, offset as u64)?;
        Ok(bytes)
    }

    fn write(&self, offset: usize, bytes: &[u8]) -> io::Result<()> {
        let mut chunks = bytes
            .chunks(WRITE_BYTES_MAX)
            .zip((offset..).step_by(WRITE_BYTES_MAX));
        chunks.try_for_each(|(chunk, offset)| self.write_all_at(chunk, offset as u64))
    }

    fn sync(&self) -> io::Result<()> {
        self.sync_data()
    }
}
