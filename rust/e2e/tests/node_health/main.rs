//! Failures of the node itself, through real nginx nodes.

mod directories;
mod frozen_owner;
mod leader_contact;
mod memory;

#[allow(dead_code)]
#[path = "../commands/support.rs"]
mod commands;
#[allow(dead_code)]
#[path = "../metrics/support.rs"]
mod metrics;
#[allow(dead_code)]
#[path = "../cluster/network.rs"]
mod network;
