//! Replicas, Sentinels and real failovers.

use guard_tests::policy::{Authority, Redis};
use guard_tests::wait_for;
use guard_tests::wire;
use nix::sys::signal::Signal;

use super::{KEY, documented_acl, host, host_at, refusal_to_start, store_refusal, tls_flags};
use crate::successes;

const NO_REPLICAS: [&str; 2] = ["--state-replicas", "0"];

fn addresses(sentinels: &[Redis]) -> String {
    let addresses: Vec<_> = sentinels.iter().map(|it| it.address.to_string()).collect();
    addresses.join(",")
}

fn plain_dsn(sentinels: &[Redis]) -> String {
    let (password, hosts, master) = (Redis::PASSWORD, addresses(sentinels), Redis::MASTER);
    format!("redis+sentinel://:{password}@{hosts}/{master}?sentinel_password={password}")
}

fn tell(sentinel: &Redis, command: &str, words: &[&str]) -> String {
    sentinel.command(&[&["SENTINEL", command, Redis::MASTER], words].concat())
}

/// Waits until every Sentinel names the same one of `candidates`.
fn promoted<'a>(sentinels: &[Redis], candidates: &'a [Redis]) -> &'a Redis {
    let names = |sentinel, redis: &Redis| {
        let address = tell(sentinel, "GET-MASTER-ADDR-BY-NAME", &[]);
        address.replace('\n', ":") == redis.address.to_string()
    };
    wait_for("a failover", || {
        (candidates.iter()).find(|redis| sentinels.iter().all(|sentinel| names(sentinel, redis)))
    })
}

#[test]
fn two_hosts_admit_exactly_max_across_a_failover_with_tls_and_the_documented_users() {
    let authority = Authority::default();
    let tls = Some(&authority);
    let mut master = Redis::master(tls);
    let replicas = [(); 2].map(|()| master.replica(tls));
    master.await_replicas(2);
    let sentinels = [(); 2].map(|()| master.sentinel(tls));
    for redis in replicas.iter().chain([&master]) {
        assert_eq!(redis.command(&documented_acl(0)), "OK");
    }
    for sentinel in &sentinels {
        assert_eq!(sentinel.command(&documented_acl(1)), "OK");
        wait_for("a Sentinel to find the others", || {
            let report = sentinel.command(&["INFO", "sentinel"]);
            report.contains("slaves=2,sentinels=2").then_some(())
        });
    }
    let (hosts, name) = (addresses(&sentinels), Redis::MASTER);
    let dsn = format!(
        "rediss+sentinel://guard:PASSWORD@{hosts}/{name}/3\
         ?sentinel_user=guard&sentinel_password=SENTINEL_PASSWORD"
    );
    let (ca, [cert, key]) = (authority.certificate(), authority.client());
    let stranger = Authority::default();
    let message = refusal_to_start(&dsn, &tls_flags(&stranger.certificate(), &cert, &key));
    assert!(message.contains("the Sentinel") && message.contains("--state-ca"));

    let [(mut one, one_lab), (mut other, other_lab)] =
        [(); 2].map(|()| host_at(&dsn, &tls_flags(&ca, &cert, &key)));
    assert_eq!(successes(&mut one, "t", 3), 3);
    assert_eq!(successes(&mut other, "t", 3), 3);
    master.crash();
    let message = store_refusal(&mut one);
    assert!(message.contains("is unavailable"), "{message}");
    assert_eq!(successes(&mut one, "free", 1), 1);

    assert_eq!(tell(&sentinels[0], "SET", &["quorum", "1"]), "OK");
    let heir = promoted(&sentinels, &replicas);
    assert_eq!(tell(&sentinels[0], "SET", &["quorum", "9"]), "OK");
    heir.await_replicas(1);
    assert_eq!(successes(&mut other, "t", 2), 2);
    assert_eq!(successes(&mut one, "t", 9), 2);
    let forwarded = wire::called(&one_lab).len() + wire::called(&other_lab).len();
    assert_eq!(forwarded, 10 + 1);

    let [status, log] = ["status", "log"].map(|it| crate::guard(&one_lab, &[it, "--json"]).1);
    assert!(status.contains(&format!("rediss+sentinel://{hosts}/{name}/3")));
    let said = [message, one.stderr(), status, log].concat();
    assert!(!said.contains("PASSWORD"), "{said}");
}

#[test]
fn a_deposed_master_that_still_takes_writes_gets_none() {
    let mut old = Redis::start();
    let replicas = [old.replica(None)];
    old.await_replicas(1);
    let sentinels = [old.sentinel(None)];
    let (mut careful, _lab) = host_at(&plain_dsn(&sentinels), &[]);
    let (mut hasty, _lab) = host_at(&plain_dsn(&sentinels), &NO_REPLICAS);
    assert_eq!(successes(&mut careful, "t", 2), 2);
    assert_eq!(successes(&mut hasty, "t", 1), 1);
    let before = old.command(&["GET", KEY]);

    // So that the Sentinel cannot tell it of the failover.
    old.command(&["ACL", "SETUSER", "default", "-slaveof", "-replicaof"]);
    wait_for("the Sentinel to find the replica", || {
        (tell(&sentinels[0], "FAILOVER", &[]) == "OK").then_some(())
    });
    let heir = promoted(&sentinels, &replicas);
    assert_eq!(successes(&mut hasty, "t", 2), 2);
    assert!(old.command(&["ROLE"]).starts_with("master"));
    assert_eq!(old.command(&["GET", KEY]), before);
    assert_ne!(heir.command(&["GET", KEY]), before);
    // The new master has no replica, and by default it needs one.
    assert!(store_refusal(&mut careful).contains("--state-replicas"));

    old.crash();
    let (ip, port) = (old.address.ip().to_string(), old.address.port().to_string());
    heir.command(&["REPLICAOF", &ip, &port]);
    assert!(store_refusal(&mut hasty).contains("no longer the master"));
}

#[test]
fn a_master_that_its_replica_has_left_admits_nothing_and_charges_only_the_first_refusal() {
    let master = Redis::start();
    let replica = master.replica(None);
    master.await_replicas(1);
    let flags = ["--state-replicas", "1", "--state-fail-mode", "open"];
    let (mut client, _lab) = host(&master, &flags);
    assert_eq!(successes(&mut client, "t", 3), 3);
    assert_eq!(
        replica.command(&["GET", KEY]),
        master.command(&["GET", KEY])
    );

    replica.command(&["REPLICAOF", "NO", "ONE"]);
    for _ in 0..3 {
        assert!(store_refusal(&mut client).contains("0 of its replicas"));
    }
    let _another = master.replica(None);
    master.await_replicas(1);
    assert_eq!(successes(&mut client, "t", 10), 10 - 3 - 1);
}

#[test]
fn one_sentinel_that_answers_is_needed_and_is_enough() {
    let master = Redis::start();
    let mut sentinels = [(); 2].map(|()| master.sentinel(None));
    let dsn = plain_dsn(&sentinels);
    let password = Redis::PASSWORD;
    for (right, wrong, wanted) in [
        (format!("={password}"), "=hunter2", "the Sentinel"),
        (format!(":{password}"), ":hunter2", "the master"),
        (format!("/{}", Redis::MASTER), "/other", "knows no master"),
    ] {
        let message = refusal_to_start(&dsn.replace(&right, wrong), &[]);
        assert!(message.contains(wanted), "{message}");
    }
    let (mut client, _lab) = host_at(&dsn, &NO_REPLICAS);
    sentinels[0].signal(Signal::SIGSTOP);
    assert_eq!(successes(&mut client, "t", 3), 3);
    sentinels.iter_mut().for_each(Redis::crash);
    assert!(store_refusal(&mut client).contains("every Sentinel is unavailable"));
    sentinels[0].revive();
    assert_eq!(successes(&mut client, "t", 10), 7);
}

#[test]
fn a_sentinel_that_names_a_dead_master_gives_way_to_the_next() {
    let mut masters = [(); 2].map(|()| Redis::start());
    let sentinels = masters.each_ref().map(|master| master.sentinel(None));
    let (mut client, _lab) = host_at(&plain_dsn(&sentinels), &NO_REPLICAS);
    assert_eq!(successes(&mut client, "t", 1), 1);
    masters[0].crash();
    assert!(store_refusal(&mut client).contains("is unavailable"));
    assert_eq!(successes(&mut client, "t", 2), 2);
}
