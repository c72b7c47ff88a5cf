//! Medians, ratios and tables.

use std::fs;
use std::path::Path;
use std::sync::Mutex;

use comfy_table::{Table, presets};
use itertools::Itertools;

/// The title and Markdown of each printed table that is not yet published.
static PRINTED_TABLES: Mutex<Vec<(String, String)>> = Mutex::new(Vec::new());

/// One measurement per round.
#[derive(Clone, Default)]
pub struct Series(pub Vec<f64>);

/// Formats `value` with thousands separators.
pub fn format_number(value: f64, decimals: usize) -> String {
    let mut text = format!("{value:.decimals$}");
    let digits = text.find('.').unwrap_or(text.len());
    let first_digit = usize::from(text.starts_with('-'));
    for index in (first_digit + 1..digits).rev().skip(2).step_by(3) {
        text.insert(index, ',');
    }
    text
}

impl Series {
    /// Returns the minimum, the median and the maximum.
    pub fn get_min_median_max(&self) -> [f64; 3] {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        [
            sorted[0],
            sorted[sorted.len() / 2],
            sorted[sorted.len() - 1],
        ]
    }

    pub fn format_median(&self, decimals: usize) -> String {
        format_number(self.get_min_median_max()[1], decimals)
    }

    pub fn format_with_range(&self, decimals: usize) -> String {
        let [min, median, max] = self
            .get_min_median_max()
            .map(|value| format_number(value, decimals));
        format!("{median} ({min} to {max})")
    }

    /// Formats `self / other`, computed per round so that drift in the machine's speed cancels.
    pub fn format_ratio(&self, other: &Self) -> String {
        Self(self.0.iter().zip(&other.0).map(|(a, b)| a / b).collect()).format_with_range(2)
    }
}

/// Measures each subject once per round. Returns a series for each subject and metric.
pub fn measure_interleaved<const METRICS: usize>(
    rounds: usize,
    subject_count: usize,
    mut measure: impl FnMut(usize) -> [f64; METRICS],
) -> Vec<[Series; METRICS]> {
    let mut results = vec![std::array::from_fn(|_| Series::default()); subject_count];
    for _ in 0..rounds {
        for (subject, series) in results.iter_mut().enumerate() {
            for (series, value) in series.iter_mut().zip(measure(subject)) {
                series.0.push(value);
            }
        }
    }
    results
}

/// Like [`measure_interleaved`], after one warm-up round.
pub fn measure_after_warmup<const METRICS: usize>(
    rounds: usize,
    subject_count: usize,
    mut measure: impl FnMut(usize) -> [f64; METRICS],
) -> Vec<[Series; METRICS]> {
    measure_interleaved(1, subject_count, &mut measure);
    measure_interleaved(rounds, subject_count, measure)
}

/// Like [`measure_after_warmup`], for a constant number of subjects.
pub fn measure_array<const SUBJECTS: usize, const METRICS: usize>(
    rounds: usize,
    measure: impl FnMut(usize) -> [f64; METRICS],
) -> [[Series; METRICS]; SUBJECTS] {
    let results = measure_after_warmup(rounds, SUBJECTS, measure);
    results.into_iter().collect_array().unwrap()
}

pub fn print_table<const COLUMNS: usize>(
    title: &str,
    header: [&str; COLUMNS],
    rows: Vec<[String; COLUMNS]>,
) {
    let mut table = Table::new();
    table
        .load_style(presets::ASCII_MARKDOWN)
        .set_header(header)
        .add_rows(rows);
    println!("\n{title}\n\n{table}");
    let printed = (title.into(), table.to_string());
    PRINTED_TABLES.lock().unwrap().push(printed);
}

/// Replaces the paragraph below each `<!-- TITLE -->` in `page` with the printed table of that
/// title.
pub fn publish_tables(page: &Path) {
    let mut text = fs::read_to_string(page).unwrap();
    for (title, table) in PRINTED_TABLES.lock().unwrap().drain(..) {
        let marker = format!("<!-- {title} -->\n");
        let Some((before, old)) = text.split_once(&marker) else {
            eprintln!("{} has no line {}", page.display(), marker.trim());
            continue;
        };
        let after = old.find("\n\n").map_or("\n", |end| &old[end..]);
        text = format!("{before}{marker}{table}{after}");
    }
    fs::write(page, text).unwrap();
}
