//! Prints the figures.

#[derive(Clone, Copy)]
pub enum Target {
    AtMost(f64),
    AtLeast(f64),
    None,
}

pub fn begin() {
    row(["work", "baseline", "guard", "figure (range)", "target"]);
}

/// The ratio of the guard's quantile to the baseline's, round by round.
pub fn compare(work: &str, unit: &str, rounds: &[[Vec<f64>; 2]], share: f64, target: Target) {
    let [baseline, guard] = [0, 1].map(|side| {
        let figures = rounds.iter().map(|round| quantile(&round[side], share));
        figures.collect::<Vec<_>>()
    });
    let ratios: Vec<_> = guard.iter().zip(&baseline).map(|(a, b)| a / b).collect();
    let [baseline, guard] = [baseline, guard].map(|side| match quantile(&side, 0.5) {
        large @ 1000.0.. => format!("{large:.0} {unit}"),
        small => format!("{small:.1} {unit}"),
    });
    row([
        work,
        &baseline,
        &guard,
        &spread(&ratios, "×"),
        &verdict(&ratios, target),
    ]);
}

pub fn single(work: &str, unit: &str, figures: &[f64], target: Target) {
    row([
        work,
        "",
        "",
        &spread(figures, unit),
        &verdict(figures, target),
    ]);
}

pub fn quantile(samples: &[f64], share: f64) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[((sorted.len() - 1) as f64 * share).round() as usize]
}

fn spread(figures: &[f64], unit: &str) -> String {
    let [least, median, most] = [0.0, 0.5, 1.0].map(|share| quantile(figures, share));
    match figures.len() {
        1 => format!("{median:.2} {unit}"),
        _ => format!("{median:.2} {unit} ({least:.2} to {most:.2})"),
    }
}

fn verdict(figures: &[f64], target: Target) -> String {
    let median = quantile(figures, 0.5);
    let (sign, bound, met) = match target {
        Target::AtMost(bound) => ('≤', bound, median <= bound),
        Target::AtLeast(bound) => ('≥', bound, median >= bound),
        Target::None => return String::new(),
    };
    format!("{sign} {bound}, {}", if met { "met" } else { "MISSED" })
}

fn row([work, baseline, guard, figure, target]: [&str; 5]) {
    let line = format!("{work:30}{baseline:>16}{guard:>16}   {figure:28}{target}");
    println!("{}", line.trim_end());
}
