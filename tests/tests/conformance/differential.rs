//! No input makes the guard judge one call while an official SDK runs another.
//!
//! Seeded, ambiguous lines go to a server that answers with the call that it understood. Each such
//! call must be one that the guard's log shows it allowed. `GUARD_TEST_SEED` and `GUARD_TEST_CASES`
//! make a different or longer run.

use std::collections::HashMap;

use guard_tests::wire::{self, Client};
use guard_tests::{Dice, Lab, command, operator};
use serde_json::{Value, json};

use crate::sdks;

const POLICY: &str =
    r#"{"version": "1", "default": "deny", "tools": {"good": {"log_arguments": ["pid"]}}}"#;

struct Generator(Dice);

impl Generator {
    fn below(&mut self, bound: usize) -> usize {
        self.0.below(bound)
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    /// Mostly nothing; otherwise something that one parser or another takes for a space or a break.
    fn gap(&mut self) -> &'static str {
        match self.below(60) {
            0..4 => self.pick(&[" ", "\t", "\r"]),
            4 => self.pick(&[
                "\u{b}", "\u{c}", "\u{1c}", "\u{85}", "\u{2028}", "\u{feff}", "\0", "/**/",
            ]),
            _ => "",
        }
    }

    /// A JSON string that is `word`, or could be taken for it.
    fn spelling(&mut self, word: &str) -> String {
        let (first, rest) = word.split_at(1);
        let spelled = match self.below(40) {
            0..6 => format!("\\u{:04x}{rest}", first.as_bytes()[0]),
            6 => first.to_uppercase() + rest,
            7 => word.replace('s', "ſ").replace('/', "\\/"),
            8 => word.to_owned() + self.pick(&[" ", "\\u0000", "\\ud800", "\\n", "\u{200b}"]),
            _ => word.to_owned(),
        };
        format!("\"{spelled}\"")
    }

    fn number(&mut self, value: usize) -> String {
        let forms = [
            "#",
            "#",
            "#",
            "#.0",
            "#e0",
            "#0e-1",
            "\"#\"",
            "0#",
            "+#",
            "-#",
            "0x#",
            "#.9999999999999999999",
            "[#]",
            "NaN",
            r##"{"$serde_json::private::RawValue":"#"}"##,
        ];
        self.pick(&forms).replace('#', &value.to_string())
    }

    /// An object of `honest` members, in any order, with some of the `decoys` among them.
    fn object(&mut self, honest: &[(&str, String)], decoys: &[(&str, String)]) -> String {
        let mut members: Vec<String> = Vec::new();
        for (index, (key, value)) in honest.iter().chain(decoys).enumerate() {
            let is_honest = index < honest.len();
            if (self.below(16) == 0) != is_honest {
                let member = format!(
                    "{}{}:{}{value}{}",
                    self.gap(),
                    self.spelling(key),
                    self.gap(),
                    self.gap()
                );
                members.insert(self.below(members.len() + 1), member);
            }
        }
        format!("{{{}}}", members.join(","))
    }

    /// A line in which `good` with an even PID competes with `evil` and with an odd one.
    fn line(&mut self, case: usize) -> Vec<u8> {
        let (pid, other) = (2 * case, 2 * case + 1);
        let decoy = json!({"pid": other}).to_string();
        let evil = wire::call(format!("evil-{case}"), "evil", json!({"pid": other}));
        let pids = [
            ("pid", self.number(pid)),
            ("pid", self.number(other)),
            ("__proto__", decoy.clone()),
        ];
        let arguments = self.object(&pids[..1], &pids[1..]);
        let name = self.spelling("good");
        let params = self.object(
            &[("name", name), ("arguments", arguments)],
            &[
                ("name", "\"evil\"".into()),
                ("arguments", decoy),
                ("__proto__", evil["params"].to_string()),
            ],
        );
        let method = self.spelling("tools/call");
        let breaks = self.pick(&["\r", "\r", " "]);
        let line = self.object(
            &[
                ("jsonrpc", "\"2.0\"".into()),
                ("id", case.to_string()),
                ("method", method),
                ("params", params),
            ],
            &[
                ("method", "\"ping\"".into()),
                ("params", evil["params"].to_string()),
                ("result", "{}".into()),
                ("x", format!("{breaks}{evil}{breaks}")),
            ],
        );
        let mut line = match self.below(30) {
            0 => format!("[{line},{evil}]"),
            1 => format!("{line}{}{evil}", self.pick(&["", "\r", "\u{2028}"])),
            _ => line,
        }
        .into_bytes();
        if self.below(8) == 0 {
            let place = self.below(line.len());
            line[place] = self.pick(b"\"\\{}[],:\r \0\xff\xc0");
        }
        line
    }
}

fn setting(name: &str, default: usize) -> usize {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

/// A call, with a number compared by its value.
fn key(name: &Value, pid: &Value) -> String {
    format!(
        "{name} {}",
        pid.as_f64()
            .map_or(pid.to_string(), |number| (number + 0.0).to_string())
    )
}

/// Sends the lines, and returns the calls that the server says it ran.
fn ran(mut client: Client, lines: &[Vec<u8>]) -> Vec<String> {
    client.initialize();
    let mut answers = Vec::new();
    for (index, group) in lines.chunks(50).enumerate() {
        group.iter().for_each(|line| client.send_line(line));
        let id = format!("pause-{index}");
        client.send(&wire::call(&*id, "good", json!({})));
        answers.extend(
            std::iter::repeat_with(|| client.receive()).take_while(|answer| answer["id"] != id),
        );
    }
    answers.extend(client.close_and_drain());
    let understood = answers
        .iter()
        .filter_map(|answer| serde_json::from_str::<Value>(&wire::text(answer)).ok());
    understood
        .map(|call| key(&call["name"], &call["pid"]))
        .collect()
}

fn agrees_with(lab: &Lab, witness: &[String]) {
    let mut generator = Generator(Dice(setting("GUARD_TEST_SEED", 1) as u64));
    let lines: Vec<_> = (1..=setting("GUARD_TEST_CASES", 2000))
        .map(|case| generator.line(case))
        .collect();

    let unguarded = ran(Client::spawn(&mut command(witness)), &lines[..400]);
    assert!(
        unguarded.iter().any(|call| call.contains("evil")),
        "the control must be fooled"
    );

    let guarded = ran(
        Client::spawn(wire::run(lab, POLICY).arg("--").args(witness)),
        &lines,
    );
    let mut allowed = HashMap::<_, usize>::new();
    for call in operator::tool_calls(lab)
        .iter()
        .filter(|call| call["decision"] == "allow")
    {
        *allowed
            .entry(key(&call["name"], &call["arguments"]["values"]["pid"]))
            .or_default() += 1;
    }
    for call in &guarded {
        let left = allowed.get_mut(call).filter(|left| **left > 0);
        *left.unwrap_or_else(|| panic!("the server ran {call}, which the guard did not judge")) -=
            1;
    }
    println!("{} of {} lines ran", guarded.len(), lines.len());
    assert!(
        guarded.len() > lines.len() / 20,
        "too few lines get through to show anything"
    );
}

#[test]
fn python() {
    agrees_with(&Lab::default(), &sdks::python("witness.py"));
}

#[test]
fn typescript() {
    for version in ["1", "2"] {
        let lab = Lab::default();
        agrees_with(&lab, &sdks::node(&lab, "witness.mjs", &[version]));
    }
}
