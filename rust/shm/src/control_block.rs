//! The control words that all of a node's workers share. All zeros is a valid initial state, so any
//! worker may create the file.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use nix::time::{ClockId, clock_gettime};

use crate::mapping::{self, Mapping};

/// Part of each file's name, so that two versions of the library never read each other's layout.
const LAYOUT_VERSION: u32 = 1;
const FILE_PREFIX: &str = "shm.";
const CONTROL_BLOCK_BYTES: usize = 4096;
/// Each word has its own cache line, since readers poll some while the owner writes others.
const WORD_SPACING: usize = 64;

/// Identifies one of a node's two tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TableId {
    /// The replicated state.
    Routes,
    /// Data that is local to this node: DNS results and fetched pages.
    LocalCache,
}

pub struct ControlBlock {
    mapping: Mapping,
    directory: PathBuf,
    stem: String,
}

pub(crate) fn get_private_file_options() -> OpenOptions {
    let mut options = File::options();
    options.read(true).write(true).mode(0o600);
    options
}

fn open_zeroed(path: &Path, bytes: usize) -> io::Result<(File, Mapping)> {
    let file = get_private_file_options().create(true).open(path)?;
    mapping::reserve(&file, 0, bytes)?;
    let mapping = Mapping::new(&file)?;
    Ok((file, mapping))
}

fn get_control_block_path(directory: &Path, stem: &str) -> PathBuf {
    directory.join(format!("{stem}.board"))
}

fn get_uptime() -> Duration {
    let uptime = clock_gettime(ClockId::CLOCK_BOOTTIME);
    uptime.expect("Linux has this clock").into()
}

impl ControlBlock {
    pub fn open(directory: &Path) -> io::Result<Self> {
        // Files on a disk survive a power loss but may lack pages, so each boot uses new names.
        let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
        let stem = format!("{FILE_PREFIX}v{LAYOUT_VERSION}.{}", boot_id.trim());
        let (_, mapping) = open_zeroed(
            &get_control_block_path(directory, &stem),
            CONTROL_BLOCK_BYTES,
        )?;
        Ok(Self {
            mapping,
            directory: directory.to_owned(),
            stem,
        })
    }

    pub fn get_path(&self) -> PathBuf {
        get_control_block_path(&self.directory, &self.stem)
    }

    /// Opens another file that all workers share, and creates it if necessary.
    pub(crate) fn open_shared_file(&self, name: &str, bytes: usize) -> io::Result<(File, Mapping)> {
        open_zeroed(&self.directory.join(format!("{}.{name}", self.stem)), bytes)
    }

    #[inline]
    fn get_word(&self, index: usize) -> &AtomicU64 {
        &self
            .mapping
            .atomics(index * WORD_SPACING, 1)
            .expect("the control block is one page")[0]
    }

    /// The current segment's id, or 0 while there is none.
    #[inline]
    pub(crate) fn segment_id(&self, table_id: TableId) -> &AtomicU64 {
        self.get_word(table_id as usize)
    }

    /// The process id of the worker that listens on the owner's socket, or 0.
    pub fn owner_pid(&self) -> &AtomicU64 {
        self.get_word(2)
    }

    /// The process id of the last master under which an owner finished loading.
    pub fn loaded_master_pid(&self) -> &AtomicU64 {
        self.get_word(3)
    }

    /// The index of the last log entry that this node applied.
    pub fn applied_index(&self) -> &AtomicU64 {
        self.get_word(4)
    }

    /// The owner's process id in the high half and a count that it keeps raising in the low half, or 0.
    pub fn owner_heartbeat(&self) -> &AtomicU64 {
        self.get_word(5)
    }

    /// Identifies a worker that has found a file missing from the run directory, or is 0.
    pub fn run_dir_report(&self) -> &AtomicU64 {
        self.get_word(6)
    }

    /// The uptime in milliseconds at which this node last heard from a leader, or 0.
    fn leader_contact_ms(&self) -> &AtomicU64 {
        self.get_word(7)
    }

    pub fn record_leader_contact(&self) {
        let uptime_ms = get_uptime().as_millis() as u64;
        self.leader_contact_ms().store(uptime_ms, Ordering::Release);
    }

    /// The time since [`Self::record_leader_contact`] was last called, if it has been.
    pub fn get_leader_contact_age(&self) -> Option<Duration> {
        let contact_ms = self.leader_contact_ms().load(Ordering::Acquire);
        (contact_ms != 0).then(|| get_uptime().saturating_sub(Duration::from_millis(contact_ms)))
    }

    /// The path of the table's current segment, if its file has been deleted.
    pub fn find_deleted_segment(&self, table_id: TableId) -> Option<PathBuf> {
        let load_id = || self.segment_id(table_id).load(Ordering::Acquire);
        let id = load_id();
        let path = self.segment_path(table_id, id);
        // The writer deletes a segment after it has published the next.
        (id != 0 && matches!(path.try_exists(), Ok(false)) && load_id() == id).then_some(path)
    }

    fn segment_prefix(&self, table_id: TableId) -> String {
        format!(
            "{}.{}.",
            self.stem,
            ["routes", "findings"][table_id as usize]
        )
    }

    pub(crate) fn segment_path(&self, table_id: TableId, id: u64) -> PathBuf {
        self.directory
            .join(format!("{}{id:016x}", self.segment_prefix(table_id)))
    }

    /// Removes the table's old segments, and the files of other boots and layout versions.
    pub(crate) fn remove_stale_files(&self, table_id: TableId) -> io::Result<()> {
        let current_path =
            self.segment_path(table_id, self.segment_id(table_id).load(Ordering::Acquire));
        let segment_prefix = self.segment_prefix(table_id);
        for entry in fs::read_dir(&self.directory)? {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().into_owned();
            let is_foreign = name.starts_with(FILE_PREFIX) && !name.starts_with(&self.stem);
            if is_foreign || (name.starts_with(&segment_prefix) && entry.path() != current_path) {
                // The other table's writer may remove the same file concurrently.
                fs::remove_file(entry.path()).ok();
            }
        }
        Ok(())
    }
}
