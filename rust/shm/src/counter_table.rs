//! A page of counters for each key, with a label that identifies it. A page is reassigned to
//! another key only when no free page is available and it has long been unused.

use std::io;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use crate::control_block::ControlBlock;
use crate::slots::KeySlots;
use crate::sparse::SparseFile;

const PAGES: usize = 1 << 16;
/// Callers cache their page, so a long search is rare, and it allows a higher load factor.
const WAYS: usize = 64;
/// A page holds the key that last cleared it, then its counters, then its label.
const PAGE_WORDS: usize = 64;
const LABEL_START: usize = 1 + CounterTable::COUNTERS;
/// After the keys comes the time bucket of each page's last use, or 0 if it is not allocated.
const LAST_USED_START: usize = PAGES * 8;
const PAGES_START: usize = LAST_USED_START + PAGES * 4;

pub struct CounterTable(SparseFile);

impl CounterTable {
    pub const COUNTERS: usize = 21;

    pub fn open(control_block: &ControlBlock) -> io::Result<Self> {
        let bytes = PAGES_START + PAGES * PAGE_WORDS * 8;
        SparseFile::open(control_block, "ledger", PAGES_START, bytes).map(Self)
    }

    #[inline]
    fn keys(&self) -> KeySlots<'_, WAYS> {
        KeySlots(self.0.get_words(0, PAGES))
    }

    #[inline]
    fn last_used(&self, page: u16) -> &AtomicU32 {
        &self.0.get_words(LAST_USED_START, PAGES)[usize::from(page)]
    }

    #[inline]
    fn get_page_offset(page: u16) -> usize {
        PAGES_START + usize::from(page) * PAGE_WORDS * 8
    }

    #[inline]
    fn get_page_words(&self, page: u16) -> &[AtomicU64] {
        self.0.get_words(Self::get_page_offset(page), PAGE_WORDS)
    }

    /// Finds or claims a page, and may evict one last used before `idle_before`. Every caller
    /// performs the whole initialization, so the next caller completes that of a killed process.
    pub fn claim(&self, key: u64, label: &str, time_bucket: u32, idle_before: u32) -> Option<u16> {
        let is_idle = |page| {
            let last_used = self.last_used(page as u16).load(Ordering::Acquire);
            (1..idle_before).contains(&last_used)
        };
        let page = self.keys().claim(key, is_idle)? as u16;
        self.0
            .reserve(Self::get_page_offset(page), PAGE_WORDS * 8)?;
        self.last_used(page).store(time_bucket, Ordering::Release);
        let previous_key = self.get_page_words(page)[0].swap(key | 1, Ordering::AcqRel);
        if previous_key != 0 && previous_key != key | 1 {
            let clear = |counter: &AtomicU64| counter.store(0, Ordering::Relaxed);
            self.get_counters(page).iter().for_each(clear);
        }
        let mut bytes = label.bytes();
        for word in &self.get_page_words(page)[LABEL_START..] {
            let chunk = std::array::from_fn(|_| bytes.next().unwrap_or(0));
            word.store(u64::from_ne_bytes(chunk), Ordering::Release);
        }
        Some(page)
    }

    /// Marks a claimed page as used. Returns false if it has been reassigned to another key.
    #[inline]
    pub fn touch(&self, page: u16, key: u64, time_bucket: u32) -> bool {
        let is_held = self.keys().0[usize::from(page)].load(Ordering::Acquire) == key | 1;
        if is_held && self.last_used(page).load(Ordering::Relaxed) != time_bucket {
            self.last_used(page).store(time_bucket, Ordering::Release);
        }
        is_held
    }

    pub fn find(&self, key: u64) -> Option<u16> {
        let page = self.keys().find(key)? as u16;
        (self.last_used(page).load(Ordering::Acquire) != 0).then_some(page)
    }

    #[inline]
    pub fn get_counters(&self, page: u16) -> &[AtomicU64] {
        &self.get_page_words(page)[1..LABEL_START]
    }

    pub fn read_label(&self, page: u16) -> String {
        let words = self.get_page_words(page)[LABEL_START..].iter();
        let bytes = words.flat_map(|word| word.load(Ordering::Acquire).to_ne_bytes());
        let bytes: Vec<u8> = bytes.take_while(|&byte| byte != 0).collect();
        String::from_utf8_lossy(&bytes).into_owned()
    }
}
