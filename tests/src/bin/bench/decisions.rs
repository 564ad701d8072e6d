//! The engine alone, on policies of 10 and of 10,000 tools.

use std::hint::black_box;

use serde_json::json;

use crate::table::{Target, compare, quantile, single};
use crate::{interleave, seconds};

const DECISIONS: usize = 20_000;

pub fn run() {
    let name = |tool| format!("tool_{tool}");
    let judges = [10, 10_000].map(|tools| {
        let entry = "{arguments: {size: {gte: 1, lte: 4096}}, rate_limit: 10/minute}";
        let entries = (0..tools).map(|tool| format!("  {}: {entry}\n", name(tool)));
        let entries: String = entries.collect();
        guard::internals::judge(&format!("version: 1\ndefault: deny\ntools:\n{entries}"))
    });
    let (allowed, refused) = (
        json!({"address": "0x401000", "size": 64}),
        json!({"size": 0}),
    );
    let measure = |called: [usize; 2]| {
        let names = called.map(|tools| (0..tools).map(name).collect::<Vec<_>>());
        interleave(5, |side, nanos| {
            let judge = &judges[side];
            assert!(!judge(&name(0), &refused));
            let mut calls = names[side].iter().cycle().take(DECISIONS);
            let time = seconds(|| assert!(calls.all(|tool| judge(black_box(tool), &allowed))));
            nanos.push(1e9 * time / DECISIONS as f64);
        })
    };
    let (same_ten, each_in_turn) = (measure([10, 10]), measure([10, 10_000]));
    let micros = |[_, large]: &[Vec<f64>; 2]| quantile(large, 0.5) / 1e3;
    let micros: Vec<_> = each_in_turn.iter().map(micros).collect();
    single(
        "one decision, 10,000 tools",
        "µs",
        &micros,
        Target::AtMost(2.0),
    );
    compare(
        "  against 10, ten in use",
        "ns",
        &same_ten,
        0.5,
        Target::None,
    );
    compare(
        "  against 10, all in use",
        "ns",
        &each_in_turn,
        0.5,
        Target::None,
    );
}
