//! Replication between real nginx nodes.

mod corruption;
mod dev;
mod durability;
mod fault_injection;
mod features;
mod history;
mod membership;
mod mirrors;
mod network;
mod ownership;
mod releases;
mod reloads;
mod replication;
mod rotation;
mod upgrades;
mod writers;
