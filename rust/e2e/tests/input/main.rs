//! Non-canonical, oversized, slow and high-volume input.

mod disk_full;
mod large_limits;
mod limits;
mod non_canonical;
mod slow_clients;
mod support;
