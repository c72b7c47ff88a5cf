//! An empty crate whose manifest enables the dependency features that only tests would enable.
//!
//! Cargo unifies features across the selected packages. Without this crate, `cargo build` and
//! `cargo test --workspace` would each compile their own copy of those dependencies and of every
//! crate that depends on them. To find a difference, compare the output of
//! `cargo tree --prefix none --format '{p} {f}'` with `--edges no-dev` and with `--workspace`.

use rand as _;
use zerocopy as _;
