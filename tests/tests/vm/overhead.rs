//! What the eBPF programs cost: `cargo xtask bench-kernel`.
//!
//! That guest's clock counts instructions, so the host's load moves only what waits for the host.
//! The daemon and the guards are stopped for some rounds: their chores are not the programs' cost,
//! and this is a barely optimised build of them.

use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::time::Instant;

use guard_tests::Lab;
use guard_tests::confine::debugging::{debuggee, gdb, results};
use guard_tests::confine::{Probe, exec, probe, while_stopped};
use guard_tests::{binary, load, wait_for};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use serde_json::json;

use crate::guest::{self, PINS, SOCKET, ask_daemon, shell};
use crate::patches::{run_confined, write_policy};

const WORK: [(&str, u32); 4] = [("fork", 20), ("exec", 10), ("open", 500), ("read", 500)];
const ROUNDS: usize = 9;

/// The least of the rounds, and their spread as a share of it. The work is the same in each, and
/// timer interrupts and background tasks only add to it.
#[derive(Clone, Copy)]
struct Cost(f64, f64);

impl Cost {
    fn of(mut rounds: Vec<f64>) -> Self {
        assert_eq!(rounds.len(), ROUNDS);
        rounds.sort_by(f64::total_cmp);
        Self(rounds[0], rounds[ROUNDS - 1] / rounds[0] - 1.0)
    }

    fn against(self, base: Self) -> String {
        format!(
            "{:+.1}% (spread {:.1}%)",
            (self.0 / base.0 - 1.0) * 100.0,
            self.1.max(base.1) * 100.0
        )
    }
}

fn ordinary_work(worker: &mut Probe, lab: &Lab) -> Vec<(&'static str, Cost)> {
    let bare_calls = WORK.map(|(kind, times)| {
        let line = format!("work {kind} {times} {}", lab.path("true").display());
        worker.get(&line);
        let rounds = (0..ROUNDS).map(|_| worker.number(&line).into());
        (kind, Cost::of(rounds.collect()))
    });
    let search = || {
        let began = Instant::now();
        let mut grep = Command::new(lab.path("grep"));
        let status = grep.args(["-rF", "absent"]).arg(lab.path("tree")).status();
        assert_eq!(status.unwrap().code(), Some(1));
        began.elapsed().as_nanos() as f64
    };
    let searches = std::iter::repeat_with(search).skip(1).take(ROUNDS);
    [
        &bare_calls[..],
        &[("grep -r", Cost::of(searches.collect()))],
    ]
    .concat()
}

/// The GDB command that prints the nanoseconds that `work` takes, for each round.
fn timed(work: &str) -> String {
    format!(
        "python import timeit; [print('=>', t * 1e7) for t in timeit.repeat(lambda: {work}, number=100, repeat={ROUNDS})]"
    )
}

/// A step, and a read of 4 KiB, as GDB itself times them.
fn debugging(run: impl Fn(&[String]) -> Vec<String>) -> [Cost; 2] {
    let step = timed("gdb.execute('stepi', to_string=True)");
    let read = timed("gdb.selected_inferior().read_memory(top, 4096)");
    let mut line = gdb(&[
        "starti",
        "python top = int(gdb.parse_and_eval('$sp')) - 4096",
        &step,
        &read,
    ]);
    line.push(debuggee().display().to_string());
    let times: Vec<f64> = run(&line)
        .iter()
        .map(|time| time.parse().unwrap())
        .collect();
    [&times[..ROUNDS], &times[ROUNDS..]].map(|rounds| Cost::of(rounds.to_vec()))
}

/// A step while two breakpoints go in and out around it, with and without the journal.
fn stepping_with_breakpoints(lab: &Lab) -> [Cost; 2] {
    ["journal: false", "journal: true"].map(|keys| {
        write_policy(lab, keys);
        let mut line = gdb(&[
            "starti",
            "break in_thread",
            "break after_exec",
            &timed("gdb.execute('stepi', to_string=True)"),
        ]);
        line.push(debuggee().display().to_string());
        let times = run_confined(lab, &line).into_iter();
        Cost::of(times.map(|time| time.parse().unwrap()).collect())
    })
}

/// A call over stdio, with an argument rule, a limit and the log.
fn stdio_call(tier: &str) -> Cost {
    const CALLS: u64 = 100;
    let lab = Lab::default();
    lab.write("policy.yaml", load::policy("{max: 9999, window: day}"));
    let mut run = lab.guard();
    run.args(["run", "-c", "policy.yaml", "--enforce", tier, "--"]);
    let mut guard = load::Running::start(run.arg(binary("bench-echo")));
    let mut client = load::Client::on_pipes(&mut guard.child).unwrap();
    let rounds = (0..=ROUNDS as u64).map(|round| {
        let began = Instant::now();
        (0..CALLS).for_each(|call| client.call("echo", round * CALLS + call));
        began.elapsed().as_nanos() as f64 / CALLS as f64
    });
    Cost::of(rounds.collect::<Vec<_>>().split_off(1))
}

/// A start of `true` and a compile, without a sandbox and in one, in the folder `work`.
fn sandbox_costs(lab: &Lab) -> [[Cost; 2]; 2] {
    lab.write("work/program.c", include_str!("../../tools/vm/debuggee.c"));
    let timed = |clock: &dyn Fn() -> f64, work: &mut dyn FnMut()| {
        let rounds = std::iter::repeat_with(|| {
            let began = clock();
            work();
            clock() - began
        });
        Cost::of(rounds.skip(1).take(ROUNDS).collect())
    };
    let began = Instant::now();
    [("plain", &[][..]), ("sandboxed", &["--sandbox"])].map(|(name, flags)| {
        let guard = |more: &[&str]| {
            let mut guard = exec(lab, "ebpf", &[flags, more].concat());
            guard.current_dir(lab.path("work")).stderr(Stdio::null());
            guard
        };
        let mut backend = Probe::start(guard(&["--name", name]).arg(probe()));
        let start = timed(&|| began.elapsed().as_nanos() as f64, &mut || {
            assert!(guard(&[]).arg("/bin/true").status().unwrap().success());
        });
        // gcc waits for the host's files, and the guest's clock goes by real time while it is idle.
        let cgroup = guest::cgroup_of(name);
        let compile = while_stopped(&[guest::daemon(), backend.launcher()], || {
            timed(&|| cpu_time_ns(&cgroup), &mut || {
                backend.get("sh gcc -O2 -pthread program.c");
            })
        });
        [start, compile]
    })
}

fn cpu_time_ns(cgroup: &str) -> f64 {
    let stat = std::fs::read_to_string(format!("{cgroup}/cpu.stat")).unwrap();
    let used = stat
        .lines()
        .find_map(|line| line.strip_prefix("usage_usec "));
    used.unwrap().parse::<f64>().unwrap() * 1e3
}

#[test]
#[ignore = "a benchmark"]
fn overhead() {
    let (lab, mut worker) = (Lab::default(), Probe::unguarded());
    // A static program, as loading libraries over 9p would drown the figure.
    for name in ["true", "grep"] {
        std::fs::copy("/bin/busybox", lab.path(name)).unwrap();
    }
    std::fs::create_dir(lab.path("tree")).unwrap();
    for file in 0..200 {
        lab.write(
            &format!("tree/{file}"),
            format!("{:63}\n", "text").repeat(64),
        );
    }
    assert!(!std::path::Path::new(PINS).exists());
    let base = ordinary_work(&mut worker, &lab);
    let watched = {
        let inotify = Inotify::init(InitFlags::IN_CLOEXEC).unwrap();
        let elsewhere = Lab::default();
        (inotify.add_watch(&elsewhere.path(""), AddWatchFlags::IN_MOVE_SELF)).unwrap();
        ordinary_work(&mut worker, &lab)
    };
    let unguarded = debugging(|line| results(&mut guard_tests::command(line)));

    let (daemon, mut domains, mut loaded) = (guest::daemon(), 0, vec![watched]);
    wait_for("the programs to be detached", || {
        guest::attached().is_empty().then_some(())
    });
    loaded.push(ordinary_work(&mut worker, &lab));
    let calls = ["landlock", "ebpf"].map(stdio_call);
    let guarded = debugging(|line| results(exec(&lab, "ebpf", &[]).args(line)));
    let [stepping, journaled] = stepping_with_breakpoints(&lab);
    std::fs::create_dir(lab.path("work")).unwrap();
    let [plain, sandboxed] = sandbox_costs(&lab);
    for flags in [&[][..], &["--sandbox"]] {
        let mut guard = exec(&lab, "ebpf", flags);
        let mut backend = Probe::start(guard.current_dir(lab.path("work")).arg(probe()));
        let resting = [daemon, backend.launcher()];
        loaded.push(while_stopped(&resting, || ordinary_work(&mut worker, &lab)));
        backend.finish();
    }
    let target = Probe::unguarded();
    let socket = UnixStream::connect(SOCKET).unwrap();
    for (wanted, has_target) in [(1, false), (100, false), (100, true)] {
        while domains < wanted {
            domains += 1;
            let created = ask_daemon(
                &socket,
                &json!({"version": 1, "request": "create", "name": format!("idle-{domains}")}),
            );
            assert!(created["answer"].is_object());
        }
        if has_target {
            let allow =
                json!({"do": "allow", "pid": target.pid, "rights": ["read"], "children": false});
            assert!(guest::act("idle-1", allow)["answer"].is_object());
        }
        assert_eq!(
            guest::attached().contains(&"file_permission".into()),
            has_target
        );
        loaded.push(while_stopped(&[daemon], || {
            ordinary_work(&mut worker, &lab)
        }));
    }

    println!(
        "\n| work | instructions without | with any inotify watch | with no domain | with a guard | and a sandbox | with 1 | with 100 | and a target |\n{}|",
        "|---".repeat(9)
    );
    for (place, (kind, base)) in base.into_iter().enumerate() {
        let costs: Vec<_> = loaded
            .iter()
            .map(|run| run[place].1.against(base))
            .collect();
        println!("| {kind} | {:.0} | {} |", base.0, costs.join(" | "));
    }
    let [landlock, ebpf] = calls;
    println!(
        "| stdio call, against Landlock | {:.0} | | | {} | | | | |",
        landlock.0,
        ebpf.against(landlock)
    );
    for (place, kind) in ["GDB stepi", "GDB memory read"].into_iter().enumerate() {
        println!(
            "| {kind} | {:.0} | | | {} | | | | |",
            unguarded[place].0,
            guarded[place].against(unguarded[place])
        );
    }
    println!(
        "| GDB stepi with breakpoints, against no journal | {:.0} | | | {} | | | | |",
        stepping.0,
        journaled.against(stepping)
    );
    for (place, kind) in ["start-up", "a compile"].into_iter().enumerate() {
        let (plain, cost) = (plain[place].0, sandboxed[place].against(plain[place]));
        println!("| {kind}, against no sandbox | {plain:.0} | | | | {cost} | | | |");
    }
    println!("\nInstructions that the verifier went through, by program:");
    println!(
        "{}",
        shell(&format!(
            "for link in $(find {PINS}/links-* -maxdepth 1 -type f | sort); do echo ${{link##*/}} $({} verified $link); done | sed 's/ ok//' | paste -sd,",
            probe().display()
        ))
    );
}
