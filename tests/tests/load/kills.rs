//! SIGKILL for busy guards that share a limit large enough to be leased in blocks.

use std::io;
use std::process::Stdio;
use std::time::Duration;

use guard_tests::Dice;
use guard_tests::Lab;
use guard_tests::load::{Answer, Client, Running};

use crate::{allowed_in_log, forwarded, guard_on_pipes};

const IN_FLIGHT: u64 = 8;

/// Calls until the guard dies or refuses, and returns the rule if it refused.
fn keep_calling(client: &mut Client, first: u64, mut answered: impl FnMut()) -> io::Result<String> {
    let mut number = first;
    loop {
        client.send("echo", number)?;
        number += 1;
        if number - first >= IN_FLIGHT {
            match client.receive()? {
                Answer::Served(_) => answered(),
                Answer::Refused(rule) => return Ok(rule),
            }
        }
    }
}

fn survive(kills: u64, max: u64) {
    let lab = Lab::default();
    let (tally, limit) = (lab.path("tally"), format!("{{max: {max}, window: day}}"));
    let mut command = guard_on_pipes(&lab, &limit, &tally);
    command.stderr(Stdio::null());
    let mut dice = Dice(1);
    let mut below = |bound: u64| dice.below(bound as usize) as u64;
    for pair in 0..kills / 2 {
        std::thread::scope(|scope| {
            for turn in [2 * pair, 2 * pair + 1] {
                let mut guard = Running::start(&mut command);
                let (calls, pause) = (1 + below(max / kills), Duration::from_micros(below(500)));
                scope.spawn(move || {
                    let mut client = Client::on_pipes(&mut guard.child).unwrap();
                    let mut served = 0;
                    let ended = keep_calling(&mut client, (turn + 1) << 32, || {
                        served += 1;
                        if served == calls {
                            // The calls in flight keep the guard busy meanwhile.
                            std::thread::sleep(pause);
                            guard.child.kill().unwrap();
                        }
                    });
                    assert!(ended.is_err(), "refused by {ended:?}");
                });
            }
        });
    }
    let mut guard = Running::start(&mut command);
    let mut client = Client::on_pipes(&mut guard.child).unwrap();
    let rule = keep_calling(&mut client, 1, || {}).unwrap();
    assert!(rule.contains("limit"), "{rule}");
    guard.stop();

    let (forwarded, logged) = (forwarded(&tally), allowed_in_log(&lab));
    let (reached, allowed) = (forwarded.len() as u64, logged.len() as u64);
    println!("{kills} kills under a limit of {max}: {allowed} calls allowed, {reached} forwarded");
    assert!((max / 2..=max).contains(&allowed));
    assert!(
        forwarded
            .iter()
            .all(|number| logged.binary_search(number).is_ok())
    );
}

#[test]
fn kills_give_no_leased_quota_back() {
    survive(10, 14_000);
}

#[test]
#[ignore = "full size"]
fn two_hundred_kills_give_no_leased_quota_back() {
    survive(200, 400_000);
}
