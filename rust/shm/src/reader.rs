//! Reads the current segment, and remaps when the writer replaces it.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use crate::control_block::{ControlBlock, TableId, get_private_file_options};
use crate::segment::{Segment, View};

/// One thread's read handle for a table.
pub struct Reader {
    control_block: Arc<ControlBlock>,
    table_id: TableId,
    id: u64,
    segment: Option<Segment>,
    discard: fn(Box<dyn Send>),
}

impl Reader {
    /// Unmapping a large segment takes milliseconds, so an event loop passes a `discard` that
    /// drops its argument on another thread.
    pub fn new(
        control_block: Arc<ControlBlock>,
        table_id: TableId,
        discard: fn(Box<dyn Send>),
    ) -> Self {
        Self {
            control_block,
            table_id,
            id: 0,
            segment: None,
            discard,
        }
    }

    /// The newest generation, or `None` while nothing has been published.
    #[inline]
    pub fn view(&mut self) -> Option<View<'_>> {
        if self
            .control_block
            .segment_id(self.table_id)
            .load(Ordering::Acquire)
            != self.id
        {
            self.remap();
        }
        self.segment.as_ref().map(Segment::view)
    }

    /// Unmaps the segment until it is next needed.
    pub fn release(&mut self) {
        self.id = 0;
        self.segment
            .take()
            .into_iter()
            .for_each(|old| (self.discard)(Box::new(old)));
    }

    #[cold]
    fn remap(&mut self) {
        let mut attempted_id = self.id;
        // The loop repeats only if the writer replaced the segment meanwhile. After any other
        // failure, such as running out of file descriptors, the old segment is used until the next
        // call.
        loop {
            let id = self
                .control_block
                .segment_id(self.table_id)
                .load(Ordering::Acquire);
            if id == attempted_id {
                return;
            }
            attempted_id = id;
            if let Ok(next) = self.open(id) {
                self.id = id;
                let old = std::mem::replace(&mut self.segment, next);
                return old.map_or((), |old| (self.discard)(Box::new(old)));
            }
        }
    }

    fn open(&self, id: u64) -> io::Result<Option<Segment>> {
        let map = || {
            Segment::map(
                &get_private_file_options()
                    .open(self.control_block.segment_path(self.table_id, id))?,
            )
        };
        (id != 0).then(map).transpose()
    }
}
