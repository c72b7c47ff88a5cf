//! Prints the trace of a run.

use crate::world::get_clock;

struct TraceLogger;

impl log::Log for TraceLogger {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        let (now_ms, node) = get_clock();
        let node_prefix = node.map_or(String::new(), |node| format!("n{node}:"));
        println!("{now_ms:>6} {node_prefix:3} {}", record.args());
    }

    fn flush(&self) {}
}

/// Installs a logger that prints each injected fault and the nodes' log records.
pub fn enable_trace_logging() {
    if log::set_logger(&TraceLogger).is_ok() {
        log::set_max_level(log::LevelFilter::Info);
    }
}
