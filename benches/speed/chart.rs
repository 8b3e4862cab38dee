//! Throughline's lead in each contest, as bars on a logarithmic scale.

use crate::report::{Lead, number};

const WIDTH: f64 = 900.0;
const ROW_HEIGHT: f64 = 19.0;
const TOP: f64 = 56.0;
const PLOT: std::ops::Range<f64> = 450.0..840.0;

pub fn svg(leads: &[Lead]) -> String {
    let bars: Vec<_> = leads.iter().filter(|lead| lead.ratio.is_normal()).collect();
    let powers = || bars.iter().map(|bar| bar.ratio.log2());
    let (low, high) = (powers().fold(-1.0, f64::min).floor(), powers().fold(1.0, f64::max).ceil());
    let x = |ratio: f64| PLOT.start + (ratio.log2() - low) / (high - low) * (PLOT.end - PLOT.start);
    let bottom = TOP + ROW_HEIGHT * bars.len() as f64;

    let heading = "Throughline's lead over the same application on plain Redis, and over each other contestant";
    let mut shapes = vec![text(10.0, 20.0, "start", heading)];
    for ratio in (low as i32..=high as i32).map(|power| 2f64.powi(power)) {
        let colour = if ratio == 1.0 { "#555" } else { "#ddd" };
        shapes.push(rectangle(x(ratio), TOP - 4.0, 1.0, bottom - TOP + 4.0, colour));
        shapes.push(text(x(ratio), TOP - 10.0, "middle", &format!("{ratio}x")));
    }
    for (row, bar) in bars.iter().enumerate() {
        let y = TOP + ROW_HEIGHT * row as f64;
        let (left, right) = (x(bar.ratio.min(1.0)), x(bar.ratio.max(1.0)));
        let colour = if bar.ratio >= 1.0 { "#2a7ab0" } else { "#d9822b" };
        if row == 0 || bars[row - 1].title != bar.title {
            shapes.push(text(10.0, y + 13.0, "start", &bar.title));
        }
        shapes.push(text(PLOT.start - 10.0, y + 13.0, "end", &bar.label));
        shapes.push(rectangle(left, y + 3.0, right - left, ROW_HEIGHT - 6.0, colour));
        shapes.push(text(WIDTH - 10.0, y + 13.0, "end", &format!("{}x", number(bar.ratio))));
    }
    let height = bottom + 10.0;
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 {WIDTH} {height}\" \
         font-family=\"sans-serif\" font-size=\"12\">\n{}\n{}\n</svg>\n",
        rectangle(0.0, 0.0, WIDTH, height, "#fff"),
        shapes.join("\n")
    )
}

fn rectangle(x: f64, y: f64, width: f64, height: f64, colour: &str) -> String {
    format!(r#"<rect x="{x:.1}" y="{y}" width="{width:.1}" height="{height}" fill="{colour}"/>"#)
}

fn text(x: f64, y: f64, anchor: &str, words: &str) -> String {
    let words = words.replace('&', "&amp;").replace('<', "&lt;");
    format!(r#"<text x="{x:.1}" y="{y}" text-anchor="{anchor}">{words}</text>"#)
}
