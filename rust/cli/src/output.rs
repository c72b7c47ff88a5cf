//! Output for terminals and scripts. Control characters in user-supplied text are always escaped.

use std::borrow::Cow;
use std::fmt::Write as _;
use std::io::{self, BufWriter, ErrorKind, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use comfy_table::{Table, presets};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use serde::Serialize;

/// Operations shorter than this show no spinner.
const PROGRESS_DELAY: Duration = Duration::from_millis(300);

static IS_STDOUT_CLOSED: AtomicBool = AtomicBool::new(false);
static IS_SPINNER_ACTIVE: AtomicBool = AtomicBool::new(false);

/// Prints one line.
macro_rules! print_line {
    ($($argument:tt)*) => { $crate::output::print_lines([format!($($argument)*)]) };
}
pub(crate) use print_line;

/// Whether `c` is a control character, or a bidirectional mark that makes a terminal reorder text.
pub fn is_unsafe_char(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Uses JSON's escape syntax, so that escaped JSON has the same value.
fn escape_except(text: &str, is_allowed: impl Fn(char) -> bool) -> Cow<'_, str> {
    let needs_escape = |c| is_unsafe_char(c) && !is_allowed(c);
    if !text.contains(needs_escape) {
        return text.into();
    }
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        if needs_escape(c) {
            write!(escaped, "\\u{:04x}", u32::from(c)).expect("a string grows as needed");
        } else {
            escaped.push(c);
        }
    }
    escaped.into()
}

pub fn escape_line(text: &str) -> Cow<'_, str> {
    escape_except(text, |_| false)
}

pub fn escape_text(text: &str) -> Cow<'_, str> {
    escape_except(text, |c| c == '\n')
}

/// Writes to standard output. A broken pipe is not an error, since `waypost apply FILE | head` must
/// still apply the file.
pub fn write_stdout(operation: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    match operation(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => {
            IS_STDOUT_CLOSED.store(true, Ordering::Relaxed);
            Ok(())
        }
        result => result.context("cannot write the output"),
    }
}

pub fn is_stdout_closed() -> bool {
    IS_STDOUT_CLOSED.load(Ordering::Relaxed)
}

pub fn print_lines(lines: impl IntoIterator<Item = impl AsRef<str>>) -> Result<()> {
    let mut lines = lines.into_iter();
    write_stdout(|out| lines.try_for_each(|line| writeln!(out, "{}", escape_line(line.as_ref()))))
}

/// Prints `text`, and keeps its line breaks. Other control characters are escaped.
pub fn print_text(text: &str) -> Result<()> {
    print_lines(text.split('\n'))
}

pub fn print_json(value: &impl Serialize) -> Result<()> {
    print_lines([serde_json::to_string(value)?])
}

/// Prints `text` to standard error.
pub fn print_diagnostic(text: &str) {
    writeln!(io::stderr(), "waypost: {}", escape_text(text)).ok();
}

/// Prints each row on one line, however long, so that `grep` and `awk` can read it.
pub fn print_table<const N: usize>(header: [&str; N], rows: &[[impl AsRef<str>; N]]) -> Result<()> {
    // The last column bypasses the layout, which would pad every line to the longest cell, and
    // wrap a cell of more than `u16::MAX` characters.
    let mut table = Table::new();
    table.load_style(presets::NOTHING).add_row(&header[..N - 1]);
    for row in rows {
        table.add_row(row[..N - 1].iter().map(|cell| escape_line(cell.as_ref())));
    }
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    let last_cells =
        std::iter::once(header[N - 1]).chain(rows.iter().map(|row| row[N - 1].as_ref()));
    let mut lines = table.lines().zip(last_cells);
    write_stdout(|out| {
        lines.try_for_each(|(line, cell)| writeln!(out, "{line}{}", escape_line(cell)))
    })
}

/// Prints two columns in the format of [`print_table`], which takes about four times as long and
/// twice the memory for a million rows.
pub fn print_long_listing(header: (&str, &str), rows: &[(&str, &str)]) -> Result<()> {
    let lines = || std::iter::once(&header).chain(rows);
    let widths = lines().map(|(key, _)| escape_line(key).chars().count());
    let width = widths.max().unwrap_or_default();
    write_stdout(|out| {
        lines().try_for_each(|(key, value)| {
            writeln!(out, "{:width$}  {}", escape_line(key), escape_line(value))
        })
    })
}

/// Quotes `text` as one shell argument, if necessary. Only a NUL, which no argument has, fails.
pub fn quote_for_shell(text: &str) -> Cow<'_, str> {
    shlex::try_quote(text).unwrap_or(text.into())
}

pub fn format_count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Runs `operation`. If that is slow, a terminal shows a spinner with `label`. In nested calls,
/// only the outermost one shows a spinner.
pub fn with_spinner<T>(label: &str, operation: impl FnOnce() -> T) -> T {
    if !io::stderr().is_terminal() || IS_SPINNER_ACTIVE.swap(true, Ordering::Relaxed) {
        return operation();
    }
    let (sender, receiver) = std::sync::mpsc::channel::<()>();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            let style = ProgressStyle::with_template("{spinner} {msg} {elapsed}");
            let spinner = ProgressBar::with_draw_target(None, ProgressDrawTarget::stderr())
                .with_style(style.expect("the template is a constant"));
            let mut timeout = PROGRESS_DELAY;
            while receiver.recv_timeout(timeout) == Err(std::sync::mpsc::RecvTimeoutError::Timeout)
            {
                spinner.set_message(escape_line(label).into_owned());
                spinner.tick();
                timeout = PROGRESS_DELAY / 3;
            }
            spinner.finish_and_clear();
            IS_SPINNER_ACTIVE.store(false, Ordering::Relaxed);
        });
        let _sender = sender;
        operation()
    })
}

pub fn confirm(prompt: &str) -> Result<bool> {
    write_stdout(|out| write!(out, "{prompt} [y/N] "))?;
    let mut input = String::new();
    io::stdin().read_line(&mut input)?;
    Ok(matches!(input.trim().to_lowercase().as_str(), "y" | "yes"))
}
