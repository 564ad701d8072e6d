//! One suite, run against both stores.

use std::process::Command;
use std::sync::Barrier;

use guard_tests::wire::{self, Client};
use guard_tests::{Lab, wait_for};
use nix::sys::signal::Signal;
use serde_json::json;

use crate::{policy, successes};

/// Guards that share one store.
pub struct Site {
    pub lab: Lab,
    pub dsn: Option<String>,
}

impl Site {
    pub fn start(&self, tools: &str, flags: &[&str]) -> Client {
        self.start_with(self.lab.guard(), tools, flags)
    }

    /// Each guard has a policy file of its own, so that starting one reloads no other.
    pub fn start_with(&self, mut command: Command, tools: &str, flags: &[&str]) -> Client {
        let file = format!("{}.yaml", self.lab.path("").read_dir().unwrap().count());
        self.lab.write(&file, policy(tools));
        command.envs(self.dsn.iter().map(|dsn| ("GUARD_STATE_DSN", dsn)));
        command
            .args(["run", "-c", &file, "--enforce", "none"])
            .args(flags);
        let mut client = Client::spawn(command.arg("--").args(wire::server(&self.lab)));
        client.initialize();
        client
    }
}

macro_rules! in_both_stores {
    ($($test:ident,)*) => {
        mod sqlite {$(
            #[test]
            fn $test() {
                super::$test(&super::Site { lab: Default::default(), dsn: None });
            }
        )*}

        #[cfg(feature = "tools")]
        mod redis {$(
            #[test]
            fn $test() {
                let redis = guard_tests::policy::Redis::start();
                let site = super::Site { lab: Default::default(), dsn: Some(redis.dsn()) };
                super::$test(&site);
                assert!(!site.lab.path("state/counters.db").exists());
            }
        )*}
    };
}

in_both_stores! {
    eight_racing_guards_admit_exactly_max,
    racing_guards_that_lease_admit_exactly_max,
    a_killed_guard_gives_nothing_back,
    a_stopped_guard_holds_up_no_other,
    a_window_reopens,
    sums_and_refunds,
    slots_are_shared_and_freed,
    prefixes_and_grants_keep_counts_apart,
}

/// Runs `work` on every client at once.
pub fn race(clients: &mut [Client], work: impl Fn(&mut Client) -> usize + Sync) -> usize {
    let start = Barrier::new(clients.len());
    std::thread::scope(|scope| {
        let racers = clients.iter_mut().map(|client| {
            scope.spawn(|| {
                start.wait();
                work(client)
            })
        });
        racers
            .collect::<Vec<_>>()
            .into_iter()
            .map(|racer| racer.join().unwrap())
            .sum()
    })
}

fn eight_racing_guards_admit_exactly_max(site: &Site) {
    let mut clients =
        [(); 8].map(|()| site.start("t: {limits: [{max: 100, window: day, scope: global}]}", &[]));
    assert_eq!(race(&mut clients, |client| successes(client, "t", 40)), 100);
    assert_eq!(wire::called(&site.lab).len(), 100);
}

fn racing_guards_that_lease_admit_exactly_max(site: &Site) {
    let tools = "t: {limits: [{max: 10000, window: day, scope: global, increment_from: args.n}]}";
    let passes = |client: &mut Client, amount: usize| {
        wire::succeeded(&client.call("t", json!({"n": amount})))
    };
    let mut clients = [(); 4].map(|()| site.start(tools, &[]));
    assert_eq!(
        race(&mut clients, |client| (0..100)
            .filter(|_| passes(client, 1))
            .count()),
        400
    );
    let [closed, _, _, last] = &mut clients;
    closed.close();
    wait_for("unused leases to come back", || {
        passes(last, 9600).then_some(())
    });
    assert!(clients[1..].iter_mut().all(|client| !passes(client, 1)));
}

fn a_killed_guard_gives_nothing_back(site: &Site) {
    let mut killed = site.start("t: {rate_limit: 5/day}", &[]);
    assert_eq!(successes(&mut killed, "t", 3), 3);
    killed.signal(Signal::SIGKILL);
    killed.wait();
    assert_eq!(
        successes(&mut site.start("t: {rate_limit: 5/day}", &[]), "t", 5),
        2
    );
}

fn a_stopped_guard_holds_up_no_other(site: &Site) {
    let [mut stopped, mut other] = [(); 2].map(|()| site.start("t: {rate_limit: 1000/day}", &[]));
    assert_eq!(
        successes(&mut stopped, "t", 1) + successes(&mut other, "t", 1),
        2
    );
    for _ in 0..20 {
        let calls = [(); 10].map(|()| stopped.start_call("t", json!({})));
        stopped.signal(Signal::SIGSTOP);
        assert_eq!(successes(&mut other, "t", 1), 1);
        stopped.signal(Signal::SIGCONT);
        let answers = calls.map(|id| stopped.response(id));
        // The one that was waiting for Redis just then may have lost its answer.
        let mut refused = answers.iter().filter(|answer| !wire::succeeded(answer));
        let is_explained = |answer| wire::text(answer).contains("the guard was suspended");
        assert!(refused.next().is_none_or(is_explained), "{answers:?}");
        assert_eq!(refused.next(), None);
    }
}

fn a_window_reopens(site: &Site) {
    let mut client = site.start(
        "sliding: {rate_limit: 2/second}, fixed: {rules: [{rate_limit: 2/second}]}",
        &[],
    );
    for tool in ["sliding", "fixed"] {
        let refusal = wait_for("a refusal", || {
            Some(client.call(tool, json!({}))).filter(|answer| !wire::succeeded(answer))
        });
        let retry = &refusal["result"]["_meta"]["guard/refusal"]["retryAfterMs"];
        assert!(
            retry.as_u64().is_some_and(|millis| millis <= 1000),
            "{refusal}"
        );
        wait_for("the window to reopen", || {
            (successes(&mut client, tool, 1) == 1).then_some(())
        });
    }
}

fn sums_and_refunds(site: &Site) {
    let mut client = site.start(
        "t: {limits: [{max: 10, window: day, increment_from: args.n}]}",
        &[],
    );
    for (arguments, refused) in [
        (json!({"n": 10, "fail": "rpc"}), false),
        (json!({"n": 6, "fail": "tool"}), false),
        (json!({"n": 5}), true),
        (json!({"n": 4}), false),
        (json!({"n": 1}), true),
    ] {
        let response = client.call("t", arguments);
        assert_eq!(
            wire::refusing_rule(&response).is_some(),
            refused,
            "{response}"
        );
    }
}

fn slots_are_shared_and_freed(site: &Site) {
    let [mut busy, mut other] = [(); 2].map(|()| site.start("t: {limits: [{concurrent: 1}]}", &[]));
    assert_eq!(successes(&mut busy, "t", 3), 3);
    let slow = busy.start_call("t", json!({"wait_for": site.lab.path("go")}));
    wire::arrival(&site.lab, |message| {
        message["params"]["arguments"]["wait_for"].is_string()
    });
    assert_eq!(
        [successes(&mut busy, "t", 1), successes(&mut other, "t", 1)],
        [0, 0]
    );
    site.lab.write("go", "");
    assert!(wire::succeeded(&busy.response(slow)));
    wait_for("the slot", || {
        (successes(&mut other, "t", 1) == 1).then_some(())
    });
}

fn prefixes_and_grants_keep_counts_apart(site: &Site) {
    let passed = [
        &["--name", "a"][..],
        &["--name", "a"],
        &["--name", "b"],
        &["--name", "a", "--state-prefix", "lab:"],
    ]
    .map(|flags| successes(&mut site.start("t: {rate_limit: 2/day}", flags), "t", 3));
    assert_eq!(passed, [2, 0, 2, 2]);
}

#[test]
fn running_guards_report_removed_counts_and_go_on_sharing_one_count() {
    let site = Site {
        lab: Lab::default(),
        dsn: None,
    };
    let start = || site.start("t: {rate_limit: 5/day}", &[]);
    let [mut one, mut other] = [start(), start()];
    assert_eq!(
        successes(&mut one, "t", 2) + successes(&mut other, "t", 2),
        4
    );
    std::fs::remove_file(site.lab.path("state/counters.db")).unwrap();
    assert_eq!(successes(&mut start(), "t", 1), 1);
    assert_eq!(
        [successes(&mut one, "t", 2), successes(&mut other, "t", 9)],
        [2, 2]
    );
    for guard in [one, other] {
        assert!(
            guard
                .stderr_line("counters.db")
                .contains("was removed or replaced")
        );
    }
}
