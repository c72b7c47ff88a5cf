//! Installing, configuring and upgrading a node, and taking over from the old daemon.

mod atlas;
mod clients;
mod directories;
mod existing_nginx;
mod import;
mod import_log;
mod machine;
mod outside_atlas;
mod packages;
mod private_keys;
mod push;
mod swap;
mod system;
mod units;
mod upgrade;
