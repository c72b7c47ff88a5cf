//! Cache policy. nginx's cache is the store.

mod disk_space;
mod fill_metadata;
mod key;
mod policy;

pub use self::disk_space::DiskSpaceMonitor;
pub use self::fill_metadata::{FillMetadata, complete_logged_response_time};
pub use self::key::{UncacheableKeys, write_key};
pub use self::policy::{OriginResponse, remove_cookie_from_vary};
