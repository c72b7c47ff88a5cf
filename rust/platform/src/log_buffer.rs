//! Buffers log lines for nginx's error log, which only a worker's main thread may write.

use log::{Level, LevelFilter, Metadata, Record};
use parking_lot::Mutex;

const LINES_MAX: usize = 4096;

struct LogBuffer(Mutex<Vec<(Level, String)>>);

static LOG_BUFFER: LogBuffer = LogBuffer(Mutex::new(Vec::new()));

impl log::Log for LogBuffer {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target().starts_with("waypost")
    }

    fn log(&self, record: &Record<'_>) {
        if !self.enabled(record.metadata()) {
            return;
        }
        let line = (
            record.level(),
            format!("waypost: {}", sanitize_line(&record.args().to_string())),
        );
        let mut lines = self.0.lock();
        match lines.len() {
            ..LINES_MAX => lines.push(line),
            LINES_MAX => lines.push((
                Level::Warn,
                "waypost: the log buffer is full; lines were dropped".into(),
            )),
            _ => {}
        }
    }

    fn flush(&self) {}
}

/// Replaces control characters with spaces, so that untrusted `text` cannot forge a log line.
pub fn sanitize_line(text: &str) -> String {
    text.replace(char::is_control, " ")
}

pub fn install_logger() {
    if log::set_logger(&LOG_BUFFER).is_ok() {
        log::set_max_level(LevelFilter::Info);
        std::panic::set_hook(Box::new(|panic| log::error!("{panic}")));
    }
}

pub fn take_lines() -> Vec<(Level, String)> {
    std::mem::take(&mut LOG_BUFFER.0.lock())
}
