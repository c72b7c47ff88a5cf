//! The SVG chart of request rates.

use std::path::Path;
use std::sync::Mutex;

use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::report::Series;

const PANELS_MIN: usize = 3;
const WIDTH: u32 = 760;
const ROW_HEIGHT: i32 = 24;
const NAMES_WIDTH: i32 = 150;
const BARS_WIDTH: f64 = 520.0;
const WAYPOST_COLOR: RGBColor = RGBColor(31, 111, 235);
const PEER_COLOR: RGBColor = RGBColor(160, 168, 178);

type Panel = (String, Vec<(String, Series)>);

static PANELS: Mutex<Vec<Panel>> = Mutex::new(Vec::new());

/// Adds a panel to the chart. The first of `bars` must be Waypost's.
pub fn add_panel(title: &str, bars: Vec<(String, Series)>) {
    PANELS.lock().unwrap().push((title.into(), bars));
}

/// Writes the chart to `path`, unless a partial run produced fewer than `PANELS_MIN` panels.
pub fn write_svg(path: &Path) {
    let panels = PANELS.lock().unwrap();
    if panels.len() < PANELS_MIN {
        return;
    }
    let bars = || panels.iter().flat_map(|panel| &panel.1);
    let max_rate = bars()
        .map(|bar| bar.1.get_min_median_max()[1])
        .fold(0.0, f64::max);
    let height = (bars().count() + panels.len() * 2) as u32 * ROW_HEIGHT as u32;
    let area = SVGBackend::new(path, (WIDTH, height)).into_drawing_area();
    area.fill(&WHITE).unwrap();
    let draw_text = |text: &str, size: u32, alignment, position| {
        let style = TextStyle::from(("sans-serif", size)).pos(Pos::new(alignment, VPos::Center));
        area.draw_text(text, &style, position).unwrap();
    };
    let mut y = ROW_HEIGHT;
    for (title, bars) in panels.iter() {
        draw_text(
            &format!("{title}, requests a second"),
            19,
            HPos::Left,
            (10, y),
        );
        for (n, (name, rate)) in bars.iter().enumerate() {
            y += ROW_HEIGHT;
            let end =
                NAMES_WIDTH + (rate.get_min_median_max()[1] / max_rate * BARS_WIDTH).ceil() as i32;
            let color = if n == 0 { WAYPOST_COLOR } else { PEER_COLOR };
            let bar = Rectangle::new([(NAMES_WIDTH, y - 9), (end, y + 9)], color.filled());
            area.draw(&bar).unwrap();
            draw_text(name, 16, HPos::Right, (NAMES_WIDTH - 8, y));
            draw_text(&rate.format_median(0), 16, HPos::Left, (end + 6, y));
        }
        y += 2 * ROW_HEIGHT;
    }
    area.present().unwrap();
}
