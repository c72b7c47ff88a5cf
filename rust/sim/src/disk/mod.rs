//! A simulated directory with fault injection.

mod file;

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::sync::Arc;

use memchr::memmem;
use parking_lot::{Mutex, MutexGuard};
use waypost_cluster::{Disk, DiskFile};

use self::file::Inode;
use crate::Bug;

type File = Arc<Mutex<Inode>>;
/// The directory entries that one operation changes. They are persisted atomically.
type DirectoryUpdate = Vec<(String, Option<File>)>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Crash {
    /// The owner is killed. The page cache, shared memory and the other workers are unaffected.
    Kill,
    /// nginx is stopped and started, and loses its shared memory.
    Restart,
    PowerCut,
}

#[derive(Clone, Copy, Debug)]
pub enum Corruption {
    FlippedBit,
    Truncated,
    Missing,
}

impl Corruption {
    pub const ALL: [Self; 3] = [Self::FlippedBit, Self::Truncated, Self::Missing];
}

#[derive(Clone)]
pub struct SimDisk(Arc<Mutex<DiskState>>);

pub struct DiskState {
    rng: fastrand::Rng,
    bug: Option<Bug>,
    names: BTreeMap<String, File>,
    stored_names: BTreeMap<String, File>,
    unsynced: Vec<DirectoryUpdate>,
    /// A crash to trigger after this many more mutations.
    pub scheduled_crash: Option<(u32, Crash)>,
    /// A triggered crash. Every mutation fails until the host has handled it.
    pub triggered_crash: Option<Crash>,
    pub full: bool,
    /// One sync fails, after this many more.
    pub failing_sync: Option<u32>,
    /// Whether the disk has returned an error that justifies stopping the replica.
    pub has_returned_error: bool,
    pub written_bytes: usize,
}

struct Handle(SimDisk, File);

fn apply_update(names: &mut BTreeMap<String, File>, update: DirectoryUpdate) {
    for (name, file) in update {
        match file {
            Some(file) => names.insert(name, file),
            None => names.remove(&name),
        };
    }
}

impl SimDisk {
    pub fn new(seed: u64, bug: Option<Bug>) -> Self {
        Self(Arc::new(Mutex::new(DiskState {
            rng: fastrand::Rng::with_seed(seed),
            bug,
            names: BTreeMap::new(),
            stored_names: BTreeMap::new(),
            unsynced: Vec::new(),
            scheduled_crash: None,
            triggered_crash: None,
            full: false,
            failing_sync: None,
            has_returned_error: false,
            written_bytes: 0,
        })))
    }

    pub fn copy(&self) -> Self {
        let copy = Self::new(0, None);
        for (name, file) in &self.state().names {
            let file = Arc::new(Mutex::new(file.lock().clone()));
            copy.state()
                .update_directory(vec![(name.clone(), Some(file))]);
        }
        copy.state().persist_unsynced(1.0);
        copy
    }

    pub fn state(&self) -> MutexGuard<'_, DiskState> {
        self.0.lock()
    }

    /// Counts a mutation toward `scheduled_crash`, and fails if the crash has been triggered.
    fn begin_mutation(&self) -> io::Result<MutexGuard<'_, DiskState>> {
        let mut state = self.state();
        match &mut state.scheduled_crash {
            Some((0, _)) => {
                state.triggered_crash = state.scheduled_crash.take().map(|(_, crash)| crash)
            }
            Some((remaining, _)) => *remaining -= 1,
            None => {}
        }
        match state.triggered_crash {
            Some(_) => Err(ErrorKind::Interrupted.into()),
            None => Ok(state),
        }
    }
}

impl DiskState {
    fn get_file(&self, name: &str) -> io::Result<File> {
        self.names
            .get(name)
            .cloned()
            .ok_or(ErrorKind::NotFound.into())
    }

    fn update_directory(&mut self, update: DirectoryUpdate) {
        apply_update(&mut self.names, update.clone());
        self.unsynced.push(update);
    }

    fn fail_if(&mut self, condition: bool, kind: ErrorKind) -> io::Result<()> {
        self.has_returned_error |= condition;
        if condition { Err(kind.into()) } else { Ok(()) }
    }

    fn should_fail_sync(&mut self) -> bool {
        let fails = self.failing_sync == Some(0);
        self.failing_sync = self
            .failing_sync
            .and_then(|remaining| remaining.checked_sub(1));
        fails
    }

    fn persist_names(&mut self, probability: f32) {
        for update in self
            .unsynced
            .drain(..)
            .filter(|_| self.rng.f32() < probability)
        {
            apply_update(&mut self.stored_names, update);
        }
    }

    /// Persists each unsynced directory update and sector independently, with `probability`.
    fn persist_unsynced(&mut self, probability: f32) {
        self.persist_names(probability);
        for file in self.stored_names.values() {
            file.lock().write_back(|| self.rng.f32() < probability);
        }
    }

    pub fn cut_power(&mut self) {
        let probability = [0.0, 0.0, 0.5, 0.9, 1.0][self.rng.usize(..5)];
        self.persist_unsynced(probability);
        self.names = self.stored_names.clone();
        for file in self.names.values() {
            let mut file = file.lock();
            file.cached = file.stored.clone();
        }
    }

    /// Flips a bit of a file whose name starts with `prefix`, within `marker` if given. Persists
    /// all unsynced data first, because bit rot is slower than kernel writeback.
    pub fn flip_bit(&mut self, prefix: &str, marker: Option<&str>) {
        self.persist_unsynced(1.0);
        let mut files: Vec<_> = self
            .names
            .iter()
            .filter(|(name, _)| name.starts_with(prefix))
            .collect();
        self.rng.shuffle(&mut files);
        for (_, file) in files {
            let mut file = file.lock();
            match marker.map(|marker| memmem::find(&file.stored.bytes, marker.as_bytes())) {
                None => return file.flip_random_bit(&mut self.rng),
                Some(Some(position)) => return file.flip_bit_at(position, 0),
                Some(None) => {}
            }
        }
    }

    pub fn corrupt_file(&mut self, name: &str, corruption: Corruption) {
        self.persist_unsynced(1.0);
        let file = self.get_file(name).expect("the file to corrupt exists");
        let mut file = file.lock();
        match corruption {
            Corruption::FlippedBit => file.flip_random_bit(&mut self.rng),
            Corruption::Truncated => {
                let size = self.rng.usize(..file.cached.bytes.len().max(1));
                file.truncate(size);
            }
            Corruption::Missing => {
                self.names.remove(name);
                self.stored_names.remove(name);
            }
        }
    }

    /// Whether `marker` is in a file that any power cut would leave.
    pub fn has_stored(&self, marker: &str) -> bool {
        let contains_marker =
            |file: &File| memmem::find(&file.lock().stored.bytes, marker.as_bytes()).is_some();
        self.stored_names.values().rev().any(contains_marker)
    }

    /// The size of the files whose names start with `prefix`.
    pub fn count_bytes(&self, prefix: &str) -> usize {
        let files = self
            .names
            .iter()
            .filter(|(name, _)| name.starts_with(prefix));
        files.map(|(_, file)| file.lock().cached.size).sum()
    }
}

impl Disk for SimDisk {
    fn list(&self) -> io::Result<Vec<String>> {
        Ok(self.state().names.keys().cloned().collect())
    }

    fn open(&self, name: &str) -> io::Result<Box<dyn DiskFile>> {
        Ok(Box::new(Handle(self.clone(), self.state().get_file(name)?)))
    }

    fn open_to_write(&self, name: &str) -> io::Result<Box<dyn DiskFile>> {
        self.open(name)
    }

    fn create(&self, name: &str) -> io::Result<Box<dyn DiskFile>> {
        self.begin_mutation()?
            .update_directory(vec![(name.into(), Some(File::default()))]);
        self.open(name)
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let mut state = self.begin_mutation()?;
        let file = state.get_file(from)?;
        state.update_directory(vec![(from.into(), None), (to.into(), Some(file))]);
        Ok(())
    }

    fn link(&self, from: &str, to: &str) -> io::Result<()> {
        let mut state = self.begin_mutation()?;
        let file = state.get_file(from)?;
        if state.names.contains_key(to) {
            return Err(ErrorKind::AlreadyExists.into());
        }
        state.update_directory(vec![(to.into(), Some(file))]);
        Ok(())
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        let mut state = self.begin_mutation()?;
        state.get_file(name)?;
        if state.bug != Some(Bug::SkippedRemove) {
            state.update_directory(vec![(name.into(), None)]);
        }
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        let mut state = self.begin_mutation()?;
        let fails = state.should_fail_sync();
        state.fail_if(fails, ErrorKind::Other)?;
        state.persist_names(1.0);
        Ok(())
    }
}

impl DiskFile for Handle {
    fn size(&self) -> io::Result<usize> {
        Ok(self.1.lock().cached.size)
    }

    fn read(&self, offset: usize, length: usize) -> io::Result<Vec<u8>> {
        if length > 0 && offset + length > self.size()? {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        Ok(self.1.lock().cached.read(offset, length))
    }

    fn write(&self, offset: usize, bytes: &[u8]) -> io::Result<()> {
        let mut state = self.0.begin_mutation()?;
        let is_out_of_space = state.full && offset + bytes.len() > self.size()?;
        state.fail_if(is_out_of_space, ErrorKind::StorageFull)?;
        state.written_bytes += bytes.len();
        self.1.lock().write(offset, bytes);
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        let (mut state, mut file) = (self.0.begin_mutation()?, self.1.lock());
        let fails = state.should_fail_sync();
        // Skipping only the syncs of appends leaves no file corrupt, which is harder to detect.
        if state.bug != Some(Bug::SkippedSync) || file.stored.size != file.cached.size {
            file.write_back(|| !fails);
        }
        state.fail_if(fails, ErrorKind::Other)
    }
}
