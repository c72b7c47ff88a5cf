//! Shared memory: one writer, any number of readers in other processes.
//!
//! A [`ControlBlock`] identifies the current segment. A segment is an append-only hash table, and one
//! atomic store publishes a whole generation. When it is full, the writer builds another and
//! unlinks the first, which the kernel frees once its last reader has unmapped it. So readers take
//! no lock and never retry, and a writer may stop or crash at any instruction.
//!
//! Origins' [`Health`] and [`Load`] are different: every worker writes them, one atomic word at a time.
//! So are the counters: [`Totals`], a [`CounterTable`] and each [`Timeline`].

pub mod activity;
mod control_block;
mod counter_table;
mod document;
pub mod entries;
mod health;
mod key;
mod load;
mod mapping;
pub mod metrics;
pub mod origins;
mod reader;
mod route;
mod segment;
mod slots;
mod sparse;
mod timeline;
mod timestamps;
mod totals;
mod writer;

pub use control_block::{ControlBlock, TableId};
pub use counter_table::CounterTable;
pub use document::Document;
pub use health::{DownCause, Health, HealthState};
pub use key::{Key, Space};
pub use load::{Load, OpenRequest};
pub use reader::Reader;
pub use route::Route;
pub use segment::{TableVersion, View};
pub use timeline::Timeline;
pub use timestamps::TimestampTable;
pub use totals::Totals;
pub use writer::{TableFull, Transaction, Writer};
