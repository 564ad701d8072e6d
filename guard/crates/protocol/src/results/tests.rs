use proptest::prelude::*;
use serde_json::Value;

use super::*;

const REDACTS: ResultRules = ResultRules {
    max_size: None,
    redacts: true,
};

fn capped(size: u32) -> ResultRules {
    ResultRules {
        max_size: Some(size),
        redacts: false,
    }
}

/// The text of `member` afterwards, if it has changed.
fn run(member: &str, body: impl ToString, rules: ResultRules) -> Result<Option<String>, Withheld> {
    let start = format!(r#"{{"jsonrpc":"2.0","id":1,"{member}":"#);
    let line = format!("{start}{}}}", body.to_string());
    let filtered = filter(
        &Message::parse(line.into(), Peer::Server).unwrap(),
        false,
        rules,
    )?;
    Ok(filtered.map(|message| {
        let line = str::from_utf8(message.bytes()).unwrap();
        line[start.len()..line.len() - 1].to_owned()
    }))
}

fn changed(result: impl ToString, rules: ResultRules) -> Value {
    let text = run("result", result, rules).unwrap().unwrap();
    assert!(rules.max_size.is_none_or(|max| text.len() <= max as usize));
    text.parse().unwrap()
}

fn saying(text: impl Into<String>) -> Value {
    json!({"content": [{"type": "text", "text": text.into()}]})
}

fn text_of(result: &Value, block: usize) -> &str {
    result["content"][block]["text"].as_str().unwrap()
}

fn dump() -> String {
    let line = |n: usize| format!("{:#x}:\t0x00007ffff7dd{n:04x} \"é\"\n", 0x1000 + n * 8);
    (0..2000).map(line).collect()
}

#[test]
fn what_needs_no_change_is_not_copied() {
    let result = saying("x".repeat(2000)).to_string();
    let exact = capped(result.len() as u32).and(REDACTS);
    assert!(run("result", &result, exact).unwrap().is_none());
    changed(&result, capped(result.len() as u32 - 1));
    let list = json!({"tools": [{"name": "token=abc", "description": dump()}]});
    assert!(run("result", list, exact).unwrap().is_none());
}

#[test]
fn a_text_ends_with_a_whole_line_and_says_how_much_is_missing() {
    let (dump, result) = (dump(), changed(saying(dump()), capped(4096)));
    let (kept, mark) = text_of(&result, 0).rsplit_once('\n').unwrap();
    assert!(dump.starts_with(&format!("{kept}\n")) && kept.len() > 3000);
    let lost = dump.len() - kept.len();
    assert_eq!(mark, format!("[guard] {lost} bytes were cut."));
    assert!(text_of(&result, 1).contains("max_result_size of 4096"));
}

#[test]
fn a_single_line_ends_with_a_whole_word() {
    let result = changed(saying("0xdeadbeef ".repeat(999)), capped(1024));
    let kept = text_of(&result, 0).lines().next().unwrap();
    assert!(kept.split(' ').all(|word| word == "0xdeadbeef"));
}

#[test]
fn structure_survives_in_both_copies() {
    let frames: Vec<_> = (0..999).map(|n| json!({"level": n, "at": "f"})).collect();
    let data = json!({"stack": dump(), "frames": frames, "success": true, "pc": u64::MAX});
    let mut result = saying(format!("{data:#}"));
    result["structuredContent"] = data;
    let result = changed(result, capped(8192));
    for data in [
        &result["structuredContent"],
        &text_of(&result, 0).parse().unwrap(),
    ] {
        let kept = data["frames"].as_array().unwrap();
        assert!(kept.len() > 20 && frames.starts_with(kept), "{data}");
        assert!(data["stack"].as_str().unwrap().len() > 1000);
        assert!(data["success"] == true && data["pc"] == u64::MAX);
    }
}

#[test]
fn a_member_that_cannot_be_cut_takes_its_room_from_one_that_can() {
    let registers: Value = (0..90)
        .map(|n| (format!("r{n}"), "0x7ffff7dd0000"))
        .collect();
    let data = json!({"registers": registers, "stack": dump()});
    let result = changed(json!({"structuredContent": data}), capped(4096));
    assert_eq!(result["structuredContent"]["registers"], registers);
}

#[test]
fn an_image_stays_whole_or_goes() {
    let image = |size| json!({"type": "image", "mimeType": "image/png", "data": "A".repeat(size)});
    let after = json!({"type": "text", "text": "after"});
    let content = json!({"content": [image(9000), image(80), after]});
    let result = changed(content, capped(2048));
    let blocks = result["content"].as_array().unwrap();
    assert_eq!(blocks[..2], [image(80), after]);
}

#[test]
fn an_error_and_a_tasks_result_are_cut_too() {
    let error = json!({"code": 1, "message": dump(), "data": dump()});
    let cut = run("error", &error, capped(2048)).unwrap().unwrap();
    assert!(cut.len() <= 2048 && cut.contains("max_result_size"));
    for (key, body) in [("result", saying(dump())), ("error", error)] {
        let state = json!({"taskId": "t", "status": "completed", key: body});
        let cut = run("result", state, capped(2048)).unwrap().unwrap();
        assert!(cut.len() < 2100 && cut.contains("max_result_size"), "{cut}");
    }
}

#[test]
fn what_cannot_be_cut_or_searched_is_withheld() {
    let symbols: Value = (0..999).map(|n| (format!("symbol{n}"), n)).collect();
    let wide = run(
        "result",
        json!({"structuredContent": symbols}),
        capped(1024),
    );
    assert!(matches!(wide, Err(Withheld::TooLarge { max: 1024, .. })));
    let twice = run("result", r#"{"content":[{"a":1,"a":2}]}"#, REDACTS);
    assert!(matches!(twice, Err(Withheld::Unreadable(_))));
}

#[test]
fn secrets_go_and_a_programs_state_stays() {
    for (text, kept) in [
        ("API_KEY=hush\nHOME=/h", "API_KEY=#\nHOME=/h"),
        (
            r#"password = 0x4006f4 "hush", n = 1"#,
            "password = #, n = 1",
        ),
        (r#"secret = 0x4040 <cfg::buf+8> L"a\"hush""#, "secret = #"),
        (
            "p = 0x40 \"Enter password: \"\npassword = 0x41 \"hush\"\nn = 1",
            "p = 0x40 \"Enter password: \"\npassword = #\nn = 1",
        ),
        (
            "RDI 'password: '\nin Tokenizer::next (secret='hush)\nRSI 'a'",
            "RDI 'password: '\nin Tokenizer::next (secret=#\nRSI 'a'",
        ),
        (
            r#"{"tokens":[{"kind":"IDENT"}],"token":"0x1337","secrets":["hush"]}"#,
            r##"{"tokens":[{"kind":"IDENT"}],"token":"0x1337","secrets":["#"]}"##,
        ),
        (
            "token = 0x1337\nghp_0123456789abcdefgh",
            "token = 0x1337\n#",
        ),
        (
            r#"{"password": "hush", "tokens": 1e2}"#,
            r##"{"password": "#", "tokens": 1e2}"##,
        ),
        (
            r#"[{"name":"db_password","value":"hush"},{"name":"n","value":"1"}]"#,
            r##"[{"name":"db_password","value":"#"},{"name":"n","value":"1"}]"##,
        ),
    ] {
        let result = changed(saying(text), REDACTS);
        assert_eq!(text_of(&result, 0), kept.replace('#', REDACTED));
        assert!(text_of(&result, 1).starts_with("[guard] The policy has replaced"));
    }
}

#[test]
fn redaction_reads_escapes_and_spares_what_the_client_needs() {
    let result = r#"{"contents":[{"text":"\udc80 \u0074oken=hush"},{"blob":"+AKIA0123456789abcdef"}],
        "_meta":{"progressToken":"p"},"requestState":"token=mine"}"#;
    let result = changed(result, REDACTS);
    let text = result["contents"][0]["text"].as_str().unwrap();
    assert!(text.ends_with(" token=[redacted]"), "{text}");
    assert_eq!(result["contents"][1]["blob"], "+AKIA0123456789abcdef");
    assert!(result["_meta"]["progressToken"] == "p" && result["requestState"] == "token=mine");
}

#[test]
fn a_cut_cannot_leave_the_start_of_a_secret() {
    for padding in 400..700 {
        let text = format!("{}-ghp_{}", "x".repeat(padding), "s".repeat(2000));
        let result = changed(saying(text + &".".repeat(999)), capped(1024).and(REDACTS));
        assert!(!result.to_string().contains("ghp_"));
    }
}

fn any_json() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        any::<i64>().prop_map(Value::from),
        "([a-c \n\"\\\\\u{1}é𝄞]{0,20}|token=a ){0,40}".prop_map(Value::from),
    ];
    leaf.prop_recursive(4, 64, 8, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..8).prop_map(Value::from),
            prop::collection::btree_map("[a-e\"]", inner.clone(), 0..5).prop_map(Value::from_iter),
            inner.prop_map(|value| value.to_string().into()),
        ]
    })
}

fn has_shape_of(cut: &Value, whole: &Value) -> bool {
    match (cut, whole) {
        (Value::String(_), Value::String(_)) => true,
        (Value::Array(cut), Value::Array(whole)) => {
            cut.len() <= whole.len() && cut.iter().zip(whole).all(|(a, b)| has_shape_of(a, b))
        }
        (Value::Object(cut), Value::Object(whole)) => {
            cut.keys().eq(whole.keys())
                && (cut.values().zip(whole.values())).all(|(a, b)| has_shape_of(a, b))
        }
        _ => cut == whole,
    }
}

proptest! {
    #![proptest_config(guard_types::testing::seeded(256))]

    #[test]
    fn whatever_passes_fits_and_keeps_its_shape(
        data in any_json(),
        max in 1024..4096u32,
        redacts: bool,
    ) {
        let mut result = saying(data.to_string());
        result["structuredContent"] = data.clone();
        let rules = ResultRules { max_size: Some(max), redacts };
        match run("result", &result, rules) {
            Ok(None) => prop_assert!(result.to_string().len() <= max as usize),
            Ok(Some(text)) => {
                prop_assert!(text.len() <= max as usize);
                let cut: Value = text.parse().unwrap();
                prop_assert!(has_shape_of(&cut["structuredContent"], &data));
            }
            Err(why) => prop_assert!(matches!(why, Withheld::TooLarge { .. }), "{}", why),
        }
    }
}
