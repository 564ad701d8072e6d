//! The daemon's logic against a fake kernel.

mod cgroup_parents;
mod fake;
mod patches;
mod sandbox;

use std::sync::Arc;

use guard_common::{DenialEvent, DomainId, EntryKey, Hold, Operation, Party, Rights};
use serde_json::{Value, json};
use tokio::sync::mpsc;

use self::fake::{Fake, FakeProcess, Task, cgroup, file};
use crate::daemon::{Answer, Call, Daemon};
use crate::events::{Events, Outbox};
use crate::kernel::{Hooks, Outcome, Peer};
use crate::record::Record;
use guard_audit::{Log, Retention};
use guard_host::ebpf::protocol::{Cause, Message};
use guard_os::state::StateDir;

// Above any real PID, since the logic knows the daemon's own.
const GUARD: u32 = 5_000_010;
const OPERATOR: u32 = 5_000_011;
const BACKEND: u32 = 5_000_012;
const TARGET: u32 = 5_000_020;
const OTHER: u32 = 5_000_021;
const SERVICE: u32 = 5_000_030;
const TICK_NS: u64 = 200_000_000;

struct Scene {
    kernel: Fake,
    daemon: Daemon,
    log: Arc<Log>,
    outbox: Outbox,
    messages: mpsc::Receiver<Message>,
}

fn with_log(test: impl FnOnce(Arc<Log>)) {
    let folder = tempfile::tempdir().unwrap();
    let state = StateDir::open(Some(&folder.path().join("state"))).unwrap();
    test(Arc::new(Log::open(&state, "", Retention::FOREVER).unwrap()));
}

fn start(kernel: &Fake, log: &Arc<Log>) -> Daemon {
    kernel.world().hooks |= Hooks::all() - Hooks::SANDBOX;
    Daemon::recover(
        Box::new(kernel.clone()),
        Events::new(log.clone(), "/".into()),
    )
    .unwrap()
}

impl Scene {
    /// An idle daemon, a unit `web`, and some processes.
    fn new(log: &Arc<Log>) -> Self {
        let kernel = Fake::default();
        for (pid, name) in [
            (GUARD, "guard"),
            (OPERATOR, "guard"),
            (BACKEND, "gdb"),
            (TARGET, "app"),
            (OTHER, "db"),
        ] {
            kernel.world().tasks.insert(
                pid,
                Task {
                    name,
                    cgroup: "session",
                    ..Task::default()
                },
            );
        }
        let ((outbox, messages), daemon, log) =
            (mpsc::channel(1024), start(&kernel, log), log.clone());
        let mut scene = Self {
            kernel,
            daemon,
            log,
            outbox,
            messages,
        };
        scene.start_unit(1, "server");
        scene.pass_seconds(3);
        assert_eq!(scene.kernel.world().hooks, Hooks::empty());
        scene
    }

    /// The same with a launched domain, `lab`.
    fn with_domain(log: &Arc<Log>) -> Self {
        let mut scene = Self::new(log);
        scene
            .ask(GUARD, json!({"request": "create", "name": "lab"}))
            .unwrap();
        scene
            .act(GUARD, json!({"do": "watch", "state": "/"}))
            .unwrap();
        scene.act(BACKEND, json!({"do": "join"})).unwrap();
        scene
    }

    /// The same, with the backend tracing a target.
    fn with_trace(log: &Arc<Log>) -> Self {
        let mut scene = Self::with_domain(log);
        scene.act(OPERATOR, allow(TARGET, "all")).unwrap();
        let mut world = scene.kernel.world();
        let entry = *world.contents.entries.keys().next().unwrap();
        let target = world.tasks.get_mut(&TARGET).unwrap();
        (target.hold, target.tracer) = (Some(Hold { entry, covered: 0 }), Some(BACKEND));
        drop(world);
        scene
    }

    fn with_adopted_unit(log: &Arc<Log>) -> Self {
        let mut scene = Self::new(log);
        scene.adopt().unwrap();
        scene
    }

    fn start_unit(&self, id: u64, name: &'static str) {
        let mut world = self.kernel.world();
        world.cgroups.insert(cgroup("web"), (id, false));
        world.tasks.insert(
            SERVICE,
            Task {
                name,
                cgroup: "web",
                ..Task::default()
            },
        );
    }

    fn restart_daemon(&mut self) {
        self.daemon = start(&self.kernel, &self.log);
    }

    fn call(&self, pid: u32, request: Value) -> Call {
        let process = Box::new(FakeProcess(self.kernel.clone(), pid));
        let peer = Peer {
            process,
            uid: 0,
            gid: 0,
            groups: vec![0],
            is_sandboxed: false,
        };
        Call::new(
            Arc::new(peer),
            self.outbox.clone(),
            serde_json::from_value(request).unwrap(),
        )
    }

    fn ask(&mut self, pid: u32, request: Value) -> Outcome<Value> {
        let mut call = self.call(pid, request);
        loop {
            match self.daemon.answer(&mut call)? {
                Answer::Now(answer, _) => return Ok(answer),
                Answer::Later(_) => return Ok(Value::Null),
                Answer::NotYet => self.tick(),
            }
        }
    }

    fn act(&mut self, pid: u32, action: Value) -> Outcome<Value> {
        self.ask(
            pid,
            json!({"request": "on", "domain": "lab", "action": action}),
        )
    }

    fn adopt(&mut self) -> Outcome<Value> {
        let scope = json!({"targets": [rule(json!({"pid": TARGET}))]});
        self.ask(OPERATOR, json!({"request": "adopt", "name": "lab", "selector": {"unit": "web"}, "scope": scope, "observe": false}))
    }

    fn pass_seconds(&mut self, seconds: u64) {
        (0..seconds * 5).for_each(|_| self.tick());
    }

    fn tick(&mut self) {
        self.kernel.world().now_ns += TICK_NS;
        let _ = self.daemon.tick();
    }

    fn domain(&self) -> Option<DomainId> {
        self.kernel.world().contents.domains.keys().next().copied()
    }

    /// What the kernel gives: each entry's kind, process and rights.
    fn rights(&self) -> Vec<(u32, u32, Rights)> {
        let entries = self.kernel.world().contents.entries.clone().into_iter();
        let open = entries.filter(|(_, entry)| entry.rights != Rights::NONE);
        let mut rights: Vec<_> = open
            .map(|(key, entry)| (key.kind, entry.pid, entry.rights))
            .collect();
        rights.sort_by_key(|(kind, pid, _)| (*kind, *pid));
        rights
    }

    fn is_frozen(&self) -> bool {
        self.kernel.world().cgroups[&cgroup("web")].1
    }

    fn is_unit_confined(&self) -> bool {
        let world = self.kernel.world();
        let known = world
            .contents
            .cgroups
            .get(&world.cgroups[&cgroup("web")].0)
            .copied();
        known.is_some() && world.tasks[&SERVICE].label == known
    }

    fn change_task(&self, pid: u32, change: impl FnOnce(&mut Task)) {
        change(self.kernel.world().tasks.get_mut(&pid).unwrap());
    }

    fn is_traced(&self) -> bool {
        self.kernel.world().tasks[&TARGET].tracer.is_some()
    }

    fn is_clean(&self) -> bool {
        let world = self.kernel.world();
        let held = &world.contents;
        held.records.is_empty()
            && held.domains.is_empty()
            && held.cgroups.is_empty()
            && held.entries.is_empty()
            && held.rules.is_empty()
            && held.sandboxes.is_empty()
            && world.hooks == Hooks::empty()
    }

    fn told(&mut self) -> String {
        format!(
            "{:?}",
            std::iter::from_fn(|| self.messages.try_recv().ok()).collect::<Vec<_>>()
        )
    }
}

fn allow(pid: u32, rights: &str) -> Value {
    json!({"do": "allow", "pid": pid, "rights": [rights], "children": false})
}

fn revoke(pid: u32) -> Value {
    json!({"do": "revoke", "pid": pid, "wait": false})
}

fn rule(selector: Value) -> Value {
    json!({"selector": selector, "rights": ["all"], "children": true})
}

fn rescope(rules: &[Value]) -> Value {
    json!({"do": "rescope", "scope": {"targets": rules}})
}

fn program() -> Value {
    rule(json!({"executable": {"path": "/opt/app", "user": "0"}}))
}

const fn process(pid: u32) -> (u32, u32, Rights) {
    (EntryKey::TOKEN, pid, Rights::ALL)
}

/// Runs `work` and the two seconds after it once for each step that they take: with that step
/// failing, with it and the next few failing, and with all from there on failing. Then the host
/// recovers, and `check` gets the scene once it has settled, with what `work` gave.
fn with_each_step_failing<T>(
    set_up: fn(&Arc<Log>) -> Scene,
    work: impl Fn(&mut Scene) -> T,
    check: impl Fn(&mut Scene, T),
) {
    with_log(|log| {
        for failures in [1, 3, 1 << 30] {
            for step in 0.. {
                let mut scene = set_up(&log);
                let first = scene.kernel.world().steps + step;
                scene.kernel.world().failing = first..first + failures;
                let outcome = work(&mut scene);
                scene.pass_seconds(2);
                let has_failed = scene.kernel.world().steps > first;
                scene.kernel.world().failing = 0..0;
                scene.pass_seconds(8);
                scene.daemon.tick().unwrap();
                println!("{failures} failures from step {step}");
                check(&mut scene, outcome);
                if !has_failed {
                    assert!(step > 5, "hardly a step was taken");
                    break;
                }
            }
        }
    });
}

#[test]
fn a_domain_is_made_whole_or_not_at_all() {
    let create = |scene: &mut Scene| scene.ask(GUARD, json!({"request": "create", "name": "lab"}));
    with_each_step_failing(Scene::new, create, |scene, outcome| match outcome {
        Ok(leased) => assert_eq!(scene.domain(), leased["id"].as_u64()),
        Err(refusal) => assert!(refusal.cause == Cause::Failed && scene.is_clean()),
    });
}

#[test]
fn an_entry_is_given_only_if_the_caller_is_told_so() {
    with_each_step_failing(
        Scene::with_domain,
        |scene| scene.act(OPERATOR, allow(TARGET, "all")),
        |scene, outcome| {
            assert_eq!(
                scene.rights(),
                Vec::from_iter(outcome.ok().map(|_| process(TARGET)))
            );
        },
    );
}

#[test]
fn new_targets_replace_the_old_ones_wholly_or_not_at_all() {
    let set_up = |log: &Arc<Log>| {
        let mut scene = Scene::with_domain(log);
        scene
            .act(GUARD, rescope(&[rule(json!({"pid": OTHER}))]))
            .unwrap();
        scene
    };
    let new = rescope(&[
        rule(json!({"unit": "web"})),
        rule(json!({"pid": TARGET})),
        program(),
    ]);
    with_each_step_failing(
        set_up,
        |scene| scene.act(GUARD, new.clone()),
        |scene, outcome| {
            let [heirs, unit, executable] =
                [EntryKey::TOKEN, EntryKey::CGROUP, EntryKey::EXECUTABLE]
                    .map(|kind| (kind, 0, Rights::ALL));
            let expected = match outcome {
                Ok(_) => vec![heirs, process(TARGET), unit, executable],
                Err(_) => vec![process(OTHER)],
            };
            assert_eq!(scene.rights(), expected);
            scene.restart_daemon();
            scene.pass_seconds(2);
            assert_eq!(scene.rights(), expected);
        },
    );
}

#[test]
fn a_revocation_that_was_taken_is_finished_and_its_trace_ended() {
    with_each_step_failing(
        Scene::with_trace,
        |scene| scene.act(OPERATOR, revoke(TARGET)),
        |scene, outcome| {
            let is_taken = outcome
                .err()
                .is_none_or(|refusal| refusal.message.contains("keeps trying"));
            assert_eq!(scene.kernel.world().contents.entries.is_empty(), is_taken);
            assert_eq!(scene.is_traced(), !is_taken);
            assert_eq!(
                scene.told().contains("was ended; the target runs on"),
                is_taken
            );
        },
    );
}

#[test]
fn an_adoption_leaves_nothing_frozen_or_half_confined() {
    with_each_step_failing(Scene::new, Scene::adopt, |scene, outcome| {
        assert!(!scene.is_frozen());
        match scene.domain() {
            Some(_) => assert!(scene.is_unit_confined() && scene.rights() == [process(TARGET)]),
            None => assert!(outcome.is_err() && scene.is_clean()),
        }
    });
}

#[test]
fn a_restarted_unit_is_never_given_up() {
    let restart = |scene: &mut Scene| {
        scene.start_unit(2, "guard");
        scene.pass_seconds(1);
    };
    with_each_step_failing(Scene::with_adopted_unit, restart, |scene, ()| {
        assert!(scene.is_unit_confined() && !scene.is_frozen());
        assert_eq!(scene.kernel.world().contents.cgroups.len(), 1);
    });
}

#[test]
fn a_release_or_an_end_that_was_taken_leaves_nothing_behind() {
    let release = |scene: &mut Scene| {
        scene.kernel.world().has_signal_owners = true;
        scene.act(OPERATOR, json!({"do": "release"}))
    };
    with_each_step_failing(Scene::with_adopted_unit, release, |scene, outcome| {
        let is_taken = outcome
            .err()
            .is_none_or(|refusal| refusal.message.contains("keeps trying"));
        assert_eq!(
            (scene.is_clean(), scene.is_unit_confined()),
            (is_taken, !is_taken)
        );
    });
    with_each_step_failing(
        Scene::with_domain,
        |scene| scene.act(GUARD, json!({"do": "end"})),
        |scene, outcome| {
            assert!(scene.is_clean() || outcome.is_err());
            assert_eq!(
                scene.is_clean(),
                !scene.kernel.world().tasks.contains_key(&BACKEND)
            );
        },
    );
}

#[test]
fn a_unit_that_does_not_halt_stays_frozen_and_the_next_daemon_finishes() {
    with_log(|log| {
        let mut scene = Scene::new(&log);
        scene.kernel.world().never_halts = true;
        assert!(scene.adopt().unwrap_err().message.contains("stay frozen"));
        assert!(scene.is_unit_confined() && scene.is_frozen());
        scene.restart_daemon();
        scene.kernel.world().never_halts = false;
        scene.pass_seconds(1);
        assert!(scene.is_unit_confined() && !scene.is_frozen());
    });
}

#[test]
fn the_next_daemon_ends_a_trace_and_kills_a_tracer_that_stays() {
    with_log(|log| {
        let mut scene = Scene::with_trace(&log);
        scene.change_task(BACKEND, |task| task.ignores_sigterm = true);
        scene.act(OPERATOR, revoke(TARGET)).unwrap();
        scene.restart_daemon();
        scene.pass_seconds(4);
        assert!(scene.is_traced() && scene.rights().is_empty());
        scene.pass_seconds(2);
        assert!(!scene.is_traced() && scene.kernel.world().contents.entries.is_empty());
    });
}

#[test]
fn a_trace_goes_on_under_an_entry_that_replaces_its_own() {
    with_log(|log| {
        let mut scene = Scene::with_trace(&log);
        scene
            .act(GUARD, rescope(&[rule(json!({"pid": TARGET}))]))
            .unwrap();
        scene.pass_seconds(7);
        assert!(scene.is_traced() && scene.kernel.world().contents.entries.len() == 1);
    });
}

#[test]
fn an_approval_neither_replaces_nor_revokes_the_operators_entry() {
    with_log(|log| {
        for order in [[GUARD, OPERATOR], [OPERATOR, GUARD]] {
            let mut scene = Scene::with_domain(&log);
            for caller in order {
                scene.act(caller, allow(TARGET, "all")).unwrap();
            }
            scene.act(GUARD, allow(OTHER, "all")).unwrap();
            for pid in [TARGET, OTHER, OTHER] {
                scene.act(GUARD, revoke(pid)).unwrap();
            }
            assert_eq!(scene.rights(), [process(TARGET)]);
        }
    });
}

#[test]
fn a_target_is_lasting_once_the_operator_has_replaced_its_approval() {
    with_log(|log| {
        let mut scene = Scene::with_domain(&log);
        for (caller, lasting) in [(GUARD, false), (OPERATOR, true)] {
            scene.act(caller, allow(TARGET, "all")).unwrap();
            let standing = scene.act(GUARD, json!({"do": "standing", "pid": TARGET}));
            assert_eq!(standing.unwrap()["target"]["lasting"], lasting);
        }
    });
}

#[test]
fn what_approvals_opened_closes_with_their_guard() {
    with_log(|log| {
        let mut scene = Scene::with_domain(&log);
        scene.act(OPERATOR, allow(TARGET, "all")).unwrap();
        scene.act(GUARD, allow(OTHER, "all")).unwrap();
        scene.kernel.world().end(GUARD);
        scene.pass_seconds(1);
        assert_eq!(scene.rights(), [process(TARGET)]);
    });
}

#[test]
fn a_hung_filesystem_holds_up_no_revocation() {
    with_log(|log| {
        let mut scene = Scene::with_trace(&log);
        scene.kernel.world().hangs = true;
        let mut reload = scene.call(
            GUARD,
            json!({"request": "on", "domain": "lab", "action": rescope(&[program()])}),
        );
        assert!(matches!(
            scene.daemon.answer(&mut reload),
            Ok(Answer::NotYet)
        ));
        scene.act(OPERATOR, revoke(TARGET)).unwrap();
        scene.pass_seconds(1);
        assert!(!scene.is_traced());
        scene.pass_seconds(10);
        assert!(
            scene
                .daemon
                .answer(&mut reload)
                .is_err_and(|refusal| refusal.cause == Cause::Failed)
        );
    });
}

#[test]
fn a_replaced_state_folder_and_its_successor_are_both_hidden() {
    with_log(|log| {
        let mut scene = Scene::with_domain(&log);
        scene.kernel.world().state_folder = 9;
        scene.restart_daemon();
        scene.pass_seconds(1);
        let sealed: Vec<_> = scene
            .kernel
            .world()
            .contents
            .seals
            .keys()
            .map(|key| key.file)
            .collect();
        assert_eq!(sealed, [file(0).id, file(9).id]);
    });
}

#[test]
fn what_changes_behind_the_daemons_back_is_put_right() {
    with_log(|log| {
        let mut scene = Scene::with_adopted_unit(&log);
        scene.pass_seconds(1);
        let before = scene.kernel.world().contents.clone();
        let mut world = scene.kernel.world();
        world.contents.cgroups.clear();
        let (key, entry) = world.contents.entries.pop_first().unwrap();
        world
            .contents
            .entries
            .insert(EntryKey { number: 5, ..key }, entry);
        drop(world);
        scene.pass_seconds(61);
        assert_eq!(scene.kernel.world().contents, before);
    });
}

#[test]
fn the_programs_stay_while_a_file_has_outlived_its_domain() {
    with_log(|log| {
        let mut scene = Scene::with_domain(&log);
        assert_eq!(scene.kernel.world().hooks, Hooks::BASIC);
        scene.kernel.world().has_signal_owners = true;
        scene.act(GUARD, json!({"do": "end"})).unwrap();
        scene.pass_seconds(5);
        assert_eq!(
            (scene.domain(), scene.kernel.world().hooks),
            (None, Hooks::BASIC)
        );
        scene.kernel.world().has_signal_owners = false;
        scene.pass_seconds(1);
        assert!(scene.is_clean());
    });
}

#[test]
fn a_record_of_the_first_release_keeps_every_program_attached() {
    with_log(|log| {
        let mut scene = Scene::new(&log);
        let stored = Record::parse(include_bytes!(
            "../../../../../tests/fixtures/formats/domain-v1.json"
        ))
        .unwrap();
        let record = Record {
            adopted: None,
            rules: Vec::new(),
            ..stored
        };
        let mut world = scene.kernel.world();
        world.tasks.get_mut(&BACKEND).unwrap().label = Some(record.id);
        world
            .contents
            .domains
            .insert(record.id, record.for_the_kernel());
        let seals = record
            .seals
            .iter()
            .map(|sealed| (sealed.key(record.id), sealed.bits));
        world.contents.seals.extend(seals);
        world.contents.records.insert(record.id, record);
        drop(world);
        scene.restart_daemon();
        scene.pass_seconds(5);
        assert_eq!(scene.domain(), Some(7021));
        assert_eq!(scene.kernel.world().hooks, Hooks::all() - Hooks::SANDBOX);
    });
}

#[test]
fn a_flush_passes_on_a_denial_that_is_still_being_folded() {
    with_log(|log| {
        let mut scene = Scene::with_domain(&log);
        let (domain, operation) = (scene.domain().unwrap(), Operation::Ptrace as u32);
        let (actor, target) = <(Party, Party)>::default();
        let denial = DenialEvent {
            domain,
            time_ns: 0,
            operation,
            number: 0,
            enforced: 1,
            actor,
            target,
            file: [0; _],
        };
        for _ in 0..2 {
            scene.kernel.world().denials.push_back(denial);
            scene.ask(GUARD, json!({"request": "flush"})).unwrap();
            assert!(scene.told().contains("ptrace"));
        }
        let refusal = scene.ask(BACKEND, json!({"request": "list"})).unwrap_err();
        assert_eq!(refusal.cause, Cause::Forbidden);
    });
}

#[test]
fn reads_stay_checked_while_a_domain_lasts_that_ran_beside_a_target() {
    with_log(|log| {
        let mut scene = Scene::with_adopted_unit(&log);
        scene
            .ask(GUARD, json!({"request": "create", "name": "beside"}))
            .unwrap();
        scene.act(OPERATOR, json!({"do": "release"})).unwrap();
        scene.restart_daemon();
        scene.pass_seconds(3);
        assert_eq!(scene.kernel.world().hooks, Hooks::all() - Hooks::SANDBOX);
    });
}

#[test]
fn an_adoption_that_waits_does_not_undo_a_release() {
    with_log(|log| {
        let mut scene = Scene::new(&log);
        let adopt = json!({"request": "adopt", "name": "lab", "selector": {"unit": "web"}, "scope": {"targets": []}, "observe": false});
        let mut call = scene.call(OPERATOR, adopt);
        assert!(matches!(scene.daemon.answer(&mut call), Ok(Answer::NotYet)));
        scene.act(OPERATOR, json!({"do": "release"})).unwrap();
        assert!(scene.daemon.answer(&mut call).is_err() && scene.domain().is_none());
    });
}
