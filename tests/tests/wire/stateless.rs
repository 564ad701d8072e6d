//! The stateless revision: headers, shared servers, subscriptions and multi-round-trip calls.

use std::collections::HashSet;

use guard_tests::wire::Transport::{Sse, Stdio, Streamable};
use guard_tests::wire::{
    self, ALLOW_ALL, Pairing, Reply, Rig, call, modern, notification, refusing_rule, request,
    succeeded, text,
};
use guard_tests::{Lab, operator, wait_for};
use serde_json::{Value, json};

use crate::faults::{GUARDED, names};

const SUBSCRIPTION: &str = "io.modelcontextprotocol/subscriptionId";

fn each_modern(policy: &str, test: impl Fn(Rig) + Sync) {
    let both = [Stdio, Streamable];
    Pairing::among(&both, &both, |pairing| {
        test(pairing.start(Lab::default(), policy, &[], &[]))
    });
}

fn shared_server() -> Rig {
    Pairing::new(Streamable, Stdio).start(Lab::default(), ALLOW_ALL, &[], &[])
}

fn with_marked_tool(pairing: Pairing, header: &str) -> Rig {
    let lab = Lab::default();
    let tools = define_marked_tool(&lab, header);
    pairing.start(lab, ALLOW_ALL, &[], &["--tools", &tools])
}

fn define_marked_tool(lab: &Lab, header: &str) -> String {
    let properties = json!({"target": {"type": "string", "x-mcp-header": header}});
    let tools =
        json!([{"name": "halt", "inputSchema": {"type": "object", "properties": properties}}]);
    lab.write("tools.json", tools.to_string())
        .display()
        .to_string()
}

#[test]
fn a_filtered_list_is_private_and_short_lived() {
    each_modern(GUARDED, |mut rig| {
        let list = rig
            .client
            .exchange(&modern(request(1, "tools/list", json!({}))));
        assert_eq!(names(&list), ["echo", "read_memory"]);
        assert_eq!(list["result"]["cacheScope"], "private");
        assert_eq!(list["result"]["ttlMs"], 60_000);
    });
}

#[test]
fn a_failed_probe_leaves_the_handshake_open() {
    Pairing::each(|pairing| {
        let client = &mut pairing.start(Lab::default(), ALLOW_ALL, &[], &[]).client;
        let probe = modern(request(1, "server/discover", json!({"fail": "rpc"})));
        assert_eq!(text(&client.exchange(&probe)), "scripted failure");
        client.initialize();
        assert!(succeeded(&client.call("echo", json!({}))));
    });
}

#[test]
fn ten_first_calls_with_one_id_start_one_server_and_get_their_own_answers() {
    let rig = shared_server();
    let start = |n| {
        let call = modern(call(
            1,
            "echo",
            json!({"n": n, "wait_for": rig.lab.path("go")}),
        ));
        rig.http().start_post(call.to_string().as_bytes())
    };
    let calls: Vec<_> = (0..10).map(start).collect();
    wait_for("all ten", || {
        (wire::called(&rig.lab).len() == 10).then_some(())
    });
    rig.lab.write("go", "");
    let mut servers = HashSet::new();
    for (n, call) in calls.into_iter().enumerate() {
        let answer = Reply::read(call).message();
        let echo = &answer["result"]["structuredContent"];
        assert_eq!(
            (&answer["id"], &echo["arguments"]["n"]),
            (&json!(1), &json!(n))
        );
        servers.insert(echo["pid"].to_string());
    }
    assert_eq!(servers.len(), 1);
    let later = rig
        .http()
        .post(&modern(call(1, "echo", json!({}))))
        .message();
    assert_eq!(later["result"]["structuredContent"]["calls"], 11);
}

#[test]
fn a_cancellation_names_the_id_that_the_shared_server_saw() {
    let rig = shared_server();
    let cancel = |id| notification("notifications/cancelled", json!({"requestId": id}));
    let stateless = rig.http().with("mcp-protocol-version", wire::MODERN);
    let pending = stateless.start_post(
        modern(call(70, "slow", json!({"hang": true})))
            .to_string()
            .as_bytes(),
    );
    let seen = wire::arrival(&rig.lab, |message| message["method"] == "tools/call")["id"].clone();
    assert_ne!(seen, 70);
    assert_eq!(stateless.post(&cancel(seen.clone())).status, 202);
    stateless
        .post(&modern(call(1, "echo", json!({}))))
        .message();
    assert_eq!(
        wire::received(&rig.lab).len(),
        2,
        "the server's ids are not the client's to name"
    );
    assert_eq!(stateless.post(&cancel(json!(70))).status, 202);
    wire::arrival(&rig.lab, |message| *message == cancel(seen.clone()));
    assert_eq!(Reply::read(pending).data(), None);
}

#[test]
fn hanging_up_cancels_and_a_cancellation_hangs_up() {
    let slow = modern(call(70, "slow", json!({"hang": true})));
    let arrival = |rig: &Rig| wire::arrival(&rig.lab, |message| message["method"] == "tools/call");
    let hung_up = |rig: &Rig| {
        wait_for("the hang-up", || {
            wire::requests(&rig.lab)
                .into_iter()
                .find(|request| request["hung_up"] == true)
        })
    };
    Pairing::among(&[Streamable], &[Stdio, Streamable], |pairing| {
        let rig = pairing.start(Lab::default(), ALLOW_ALL, &[], &[]);
        let connection = rig.http().start_post(slow.to_string().as_bytes());
        let seen = arrival(&rig)["id"].clone();
        drop(connection);
        match pairing.server {
            Stdio => wire::arrival(&rig.lab, |message| message["params"]["requestId"] == seen),
            _ => hung_up(&rig),
        };
    });
    let mut rig = Pairing::new(Stdio, Streamable).start(Lab::default(), ALLOW_ALL, &[], &[]);
    rig.client.send(&slow);
    arrival(&rig);
    rig.client.send(&notification(
        "notifications/cancelled",
        json!({"requestId": 70}),
    ));
    hung_up(&rig);
}

#[test]
fn progress_tokens_and_subscription_ids_are_given_back_as_the_client_wrote_them() {
    each_modern(ALLOW_ALL, |mut rig| {
        let tagged = r#"{"jsonrpc":"2.0","method":"notifications/subscriptions/acknowledged","params":{"notifications":{"toolsListChanged":true},"_meta":{"TAG":$ID}}}"#;
        let script = json!({"raw": tagged.replace("TAG", SUBSCRIPTION), "keep_open": true});
        rig.client
            .send(&modern(request("mine", "subscriptions/listen", script)));
        assert_eq!(
            rig.client.receive()["params"]["_meta"][SUBSCRIPTION],
            "mine"
        );

        rig.lab.write("policy.json", GUARDED);
        assert_eq!(operator::run(&rig.lab, &["reload"]).code, 0);
        let changed = rig.client.notified("notifications/tools/list_changed");
        assert_eq!(changed["params"]["_meta"][SUBSCRIPTION], "mine");

        let mut slow = modern(call("c", "echo", json!({"progress": true})));
        slow["params"]["_meta"]["progressToken"] = "token".into();
        rig.client.send(&slow);
        assert_eq!(
            rig.client.notified("notifications/progress")["params"]["progressToken"],
            "token"
        );
        assert!(succeeded(&rig.client.response("c")));
    });
}

#[test]
fn headers_that_disagree_with_the_body_are_refused() {
    Pairing::among(&[Streamable], &[Stdio, Streamable], |pairing| {
        let rig = with_marked_tool(pairing, "Target");
        rig.http()
            .post(&modern(request(1, "tools/list", json!({}))))
            .message();
        let halt = modern(call(2, "halt", json!({"target": "core0"})));
        let honest = rig.http().with("mcp-param-target", "=?base64?Y29yZTA=?=");
        for (name, value) in [
            ("mcp-name", "echo"),
            ("mcp-name", ""),
            ("mcp-method", "ping"),
            ("mcp-protocol-version", wire::LEGACY),
            ("mcp-param-target", "core1"),
            ("mcp-param-target", ""),
        ] {
            let mut reply = honest.with(name, value).post(&halt);
            assert_eq!(
                (reply.status, &reply.message()["error"]["code"]),
                (400, &json!(-32020)),
                "{name}"
            );
        }
        assert_eq!(
            honest.with("MCP-NAME", "halt").post(&halt).status,
            400,
            "a repeated header"
        );
        assert!(wire::called(&rig.lab).is_empty());
        assert!(succeeded(&honest.post(&halt).message()));
    });
}

#[test]
fn a_missing_header_does_not_reveal_a_hidden_tool() {
    Pairing::among(&[Streamable], &[Stdio, Streamable], |pairing| {
        let rig = with_marked_tool(pairing, "Target");
        let answer = |message| rig.http().post(&modern(message)).message();
        let code = || answer(call(2, "halt", json!({"target": "core0"})))["error"]["code"].clone();
        answer(request(1, "tools/list", json!({})));
        assert_eq!(code(), -32020);
        let hiding = r#"{"version": "1", "default": "allow", "hide": ["halt"]}"#;
        rig.lab.write("policy.json", hiding);
        operator::output(&rig.lab, &["reload"]);
        assert_eq!(code(), -32602);
        answer(request(1, "tools/list", json!({})));
        assert_eq!(code(), -32602);
    });
}

#[test]
fn a_shared_servers_errors_get_their_http_statuses() {
    let rig = shared_server();
    let status = |message: &Value| {
        rig.http()
            .with("mcp-protocol-version", wire::MODERN)
            .post(message)
            .status
    };
    assert_eq!(
        status(&modern(request(1, "vendor/unknown", json!({})))),
        404
    );
    assert_eq!(
        status(&modern(request(1, "resources/subscribe", json!({})))),
        404
    );
    assert_eq!(status(&request(1, "tools/list", json!({}))), 400);
    assert_eq!(rig.http().send("GET", b"").status, 405);
    let mut future = modern(request(1, "tools/list", json!({})));
    future["params"]["_meta"]["io.modelcontextprotocol/protocolVersion"] = "2099-01-01".into();
    let error = &rig.http().post(&future).message()["error"];
    assert_eq!(
        (&error["code"], &error["data"]["supported"]),
        (&json!(-32022), &json!([wire::MODERN]))
    );
}

#[test]
fn a_bridged_request_gets_its_headers_and_a_changed_schema_is_fetched_again() {
    Pairing::among(&[Stdio, Sse], &[Streamable], |pairing| {
        let mut rig = with_marked_tool(pairing, "Target");
        let last_headers = |lab: &Lab| wire::requests(lab).pop().unwrap()["headers"].clone();
        assert!(succeeded(&rig.client.exchange(&modern(request(
            1,
            "server/discover",
            json!({})
        )))));
        let headers = last_headers(&rig.lab);
        assert_eq!(headers["mcp-method"], "server/discover");
        assert_eq!(headers["mcp-protocol-version"], wire::MODERN);

        let halt = |needs: &str| {
            modern(call(
                2,
                "halt",
                json!({"target": "core0", "needs_header": needs}),
            ))
        };
        assert!(succeeded(&rig.client.exchange(&halt("mcp-param-target"))));
        let headers = last_headers(&rig.lab);
        assert_eq!(
            (&headers["mcp-name"], &headers["mcp-param-target"]),
            (&json!("halt"), &json!("core0"))
        );

        define_marked_tool(&rig.lab, "Core");
        let answer = rig.client.exchange(&halt("mcp-param-core"));
        assert_eq!(
            answer["result"]["structuredContent"]["calls"], 2,
            "it ran once"
        );
        assert_eq!(
            rig.client.exchange(&halt("mcp-param-none"))["error"]["code"],
            -32020
        );
    });
}

#[test]
fn a_call_of_several_rounds_is_charged_once_and_its_state_is_good_for_one_retry() {
    let policy =
        r#"{"version": "1", "default": "allow", "tools": {"attach": {"rate_limit": "1/hour"}}}"#;
    each_modern(policy, |mut rig| {
        let mut round = |pid: u32, state: Option<&str>| {
            let asks = json!({"resultType": "input_required", "requestState": "s"});
            let mut call = modern(call(1, "attach", json!({"pid": pid, "first_result": asks})));
            if let Some(state) = state {
                call["params"]["requestState"] = state.into();
            }
            rig.client.exchange(&call)
        };
        assert_eq!(round(7, None)["result"]["resultType"], "input_required");
        assert!(
            refusing_rule(&round(8, Some("s"))).is_some(),
            "other arguments"
        );
        assert!(refusing_rule(&round(7, Some("forged"))).is_some());
        assert_eq!(text(&round(7, Some("s"))), "ran attach");
        assert!(
            refusing_rule(&round(7, Some("s"))).is_some(),
            "a second use"
        );
    });
}

#[test]
fn input_requests_inside_a_result_are_judged() {
    let policy = r#"{"version": "1", "default": "deny", "tools": {"ask": {}},
      "server_requests": {"elicitation/create": {}}}"#;
    each_modern(policy, |mut rig| {
        let mut ask = |method| {
            let result =
                json!({"resultType": "input_required", "inputRequests": {"q": {"method": method}}});
            rig.client
                .exchange(&modern(call(1, "ask", json!({"result": result}))))
        };
        assert!(ask("elicitation/create")["result"]["inputRequests"].is_object());
        let refused = ask("sampling/createMessage");
        assert_eq!(refusing_rule(&refused), Some("(default deny)"));
        assert_eq!(refused["result"].get("inputRequests"), None);
    });
}
