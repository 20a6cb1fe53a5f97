//! Line plots as inline SVG. Their texts must have been escaped.

const WIDTH: f64 = 520.0;
const HEIGHT: f64 = 290.0;
const LEFT: f64 = 84.0;
const RIGHT: f64 = WIDTH - 30.0;
const TOP: f64 = 12.0;
const BOTTOM: f64 = HEIGHT - 46.0;
/// A line with more points has no dots.
const MOST_DOTS: usize = 60;
/// Told apart with any kind of colour vision, on white and on black.
const COLOURS: [&str; 7] =
    ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8c8c8c"];

/// Labelled values, of which the first and the last are its ends.
pub struct Axis(Vec<(f64, String)>);

impl Axis {
    /// From zero to at least `most`, in round steps.
    pub fn up_to(most: f64, label: impl Fn(f64) -> String) -> Self {
        let rough = if most > 0.0 { most / 5.0 } else { 1.0 };
        let power = 10f64.powf(rough.log10().floor());
        let step =
            [1.0, 2.0, 5.0].into_iter().find(|it| it * power >= rough).unwrap_or(10.0) * power;
        let steps = (most / step).ceil().max(1.0) as u32;
        Self((0..=steps).map(|it| f64::from(it) * step).map(|it| (it, label(it))).collect())
    }

    /// With the names at 0, 1, 2 and so on.
    pub fn of_names(names: impl ExactSizeIterator<Item = String>) -> Self {
        let end = (names.len() as f64 - 0.5, String::new());
        let named = (0u32..).map(f64::from).zip(names);
        Self([(-0.5, String::new())].into_iter().chain(named).chain([end]).collect())
    }

    fn place(&self, value: f64, from: f64, to: f64) -> f64 {
        let (first, last) = (self.0[0].0, self.0[self.0.len() - 1].0);
        from + (to - from) * (value - first) / (last - first).max(f64::MIN_POSITIVE)
    }
}

pub struct Series {
    pub name: String,
    pub points: Vec<(f64, f64)>,
}

pub struct Plot<'a> {
    pub title: &'a str,
    pub x_title: &'a str,
    pub x: Axis,
    pub series: Vec<Series>,
    /// Writes a value of the other axis.
    pub label: fn(f64) -> String,
}

impl Plot<'_> {
    pub fn figure(&self) -> String {
        let Self { title, x_title, x, series, label } = self;
        let values = series.iter().flat_map(|series| &series.points);
        let y = Axis::up_to(values.map(|point| point.1).fold(0.0, f64::max), label);
        let (mut svg, mut legend) = (String::new(), String::new());
        for (value, text) in &y.0 {
            let at = y.place(*value, BOTTOM, TOP);
            svg += &format!(
                r#"<path class="grid" d="M{LEFT} {at:.1}H{RIGHT}"/><text x="{}" y="{:.1}" text-anchor="end">{text}</text>"#,
                LEFT - 8.0,
                at + 4.0
            );
        }
        let centred = |x: f64, y: f64, text: &str| {
            format!(r#"<text x="{x:.1}" y="{y}" text-anchor="middle">{text}</text>"#)
        };
        for (value, text) in x.0.iter().step_by(x.0.len().div_ceil(14)) {
            svg += &centred(x.place(*value, LEFT, RIGHT), BOTTOM + 18.0, text);
        }
        svg += &centred((LEFT + RIGHT) / 2.0, HEIGHT - 6.0, x_title);
        // The first series matters most, so it is drawn last.
        for (number, Series { name, points }) in series.iter().enumerate().rev() {
            let colour = COLOURS[number % COLOURS.len()];
            let (mut line, mut dots) = (String::new(), String::new());
            for &(across, up) in points {
                let (cx, cy) = (x.place(across, LEFT, RIGHT), y.place(up, BOTTOM, TOP));
                line += &format!("{cx:.1},{cy:.1} ");
                if points.len() > MOST_DOTS {
                    continue;
                }
                dots += &format!(
                    r#"<circle cx="{cx:.1}" cy="{cy:.1}" r="3.5" fill="{colour}"><title>{name}: {}</title></circle>"#,
                    label(up)
                );
            }
            svg += &format!(r#"<polyline points="{line}" stroke="{colour}"/>{dots}"#);
            legend = format!(r#"<span><i style="background:{colour}"></i>{name}</span> {legend}"#);
        }
        format!(
            r#"<figure><h2>{title}</h2><svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{title}">{svg}</svg><figcaption>{legend}</figcaption></figure>"#
        )
    }
}
