//! Limits on writes, the journal's events, and what a closing takes out of a target.

use guard_common::patches::{PatchEvent, Route};

use super::*;

fn allow_within(ranges: &[&str]) -> Value {
    let mut action = allow(TARGET, "patch");
    action["ranges"] = json!(ranges);
    action
}

impl Scene {
    /// The start of each span that the kernel has for `base`, which stands for an image.
    fn spans(&self, base: u64) -> Vec<u64> {
        let limits = self.kernel.world().contents.limits.clone().into_iter();
        let limits = limits.filter(|(key, _)| key.image.stack_start == base);
        let spans = limits.flat_map(|(_, limit)| limit.spans);
        spans
            .filter(|it| it.length > 0)
            .map(|it| it.start)
            .collect()
    }
}

#[test]
fn new_ranges_replace_the_old_ones_wholly_or_not_at_all_and_outlast_the_daemon() {
    let set_up = |log: &Arc<Log>| {
        let mut scene = Scene::with_domain(log);
        scene.act(OPERATOR, allow_within(&["0x1000+8"])).unwrap();
        scene
    };
    let narrow = |scene: &mut Scene| scene.act(OPERATOR, allow_within(&["0x2000+8"]));
    with_each_step_failing(set_up, narrow, |scene, outcome| {
        scene.restart_daemon();
        scene.pass_seconds(2);
        assert_eq!(scene.spans(0), [outcome.map_or(0x1000, |_| 0x2000)]);
        let rights = scene.rights()[0].2;
        assert!(rights.contains(Rights::LIMITED) && !rights.contains(Rights::CONTROL));
        scene.act(OPERATOR, revoke(TARGET)).unwrap();
        scene.pass_seconds(2);
        assert!(scene.kernel.world().contents.limits.is_empty());
    });
}

#[test]
fn a_named_range_follows_an_exec_and_gives_nothing_until_it_is_found() {
    with_log(|log| {
        let mut scene = Scene::with_domain(&log);
        scene.change_task(TARGET, |task| task.base = 0x5000);
        scene.act(OPERATOR, allow_within(&["table"])).unwrap();
        assert_eq!(
            (scene.spans(0), scene.spans(0x5000)),
            (vec![], vec![0x5000])
        );

        scene.change_task(TARGET, |task| task.base = 0x7000);
        scene.kernel.world().hangs = true;
        scene.pass_seconds(2);
        assert_eq!((scene.spans(0x5000), scene.spans(0x7000)), (vec![], vec![]));
        scene.kernel.world().hangs = false;
        scene.pass_seconds(2);
        assert_eq!(scene.spans(0x7000), [0x7000]);
    });
}

#[test]
fn too_many_programs_are_reported_once_and_displace_no_earlier_one() {
    with_log(|log| {
        let mut scene = Scene::with_domain(&log);
        scene.change_task(SERVICE, |task| task.base = 0x90_0000);
        let mut unit = rule(json!({"unit": "web"}));
        (unit["rights"], unit["ranges"]) = (json!(["patch"]), json!(["table"]));
        let rescope = json!({"do": "rescope", "scope": {"targets": [unit]}});
        scene.act(GUARD, rescope).unwrap();
        for (count, notices) in [(15, 0), (20, 1)] {
            for number in 1..=count {
                let worker = Task {
                    cgroup: "web",
                    base: 0x1000 * u64::from(number),
                    ..Task::default()
                };
                scene.kernel.world().tasks.insert(SERVICE + number, worker);
            }
            scene.pass_seconds(5);
            assert_eq!(scene.told().matches("ranges stay closed").count(), notices);
            assert_eq!(scene.spans(0x90_0000), [0x90_0000]);
        }
    });
}

#[test]
fn a_target_runs_again_only_once_a_killed_tracers_breakpoints_are_out() {
    let killings: [fn(&mut Scene) -> Outcome<Value>; 4] = [
        |scene| scene.act(GUARD, json!({"do": "end"})),
        |scene| {
            let mut world = scene.kernel.world();
            (world.contents.records.values_mut()).for_each(|it| it.keeps_ptrace = true);
            drop(world);
            scene.restart_daemon();
            scene.act(OPERATOR, json!({"do": "release"}))
        },
        |scene| scene.act(OPERATOR, revoke(TARGET)),
        |scene| scene.act(OPERATOR, json!({"do": "kill"})),
    ];
    with_log(|log| {
        // Where the target's files hang, it must not stay stopped for good.
        for (kill, hangs) in killings
            .into_iter()
            .flat_map(|it| [(it, false), (it, true)])
        {
            let mut scene = Scene::with_trace(&log);
            scene.change_task(BACKEND, |task| task.ignores_sigterm = true);
            scene.change_task(TARGET, |task| task.breakpoints = 2);
            scene.kernel.world().hangs = hangs;
            kill(&mut scene).unwrap();
            scene.pass_seconds(20);
            assert!(!scene.is_traced() && !scene.kernel.world().tasks[&TARGET].is_stopped);
            assert_eq!(scene.kernel.world().tasks[&TARGET].is_doomed, hangs);
        }
    });
}

#[test]
fn a_release_is_logged_and_answered_although_the_guard_ends_the_domain_first() {
    let one = json!({"request": "on", "domain": "lab", "action": {"do": "release"}});
    let all = json!({"request": "release_all"});
    with_log(|log| {
        for (request, wanted) in [(one, json!("lab")), (all, json!(["lab"]))] {
            let mut scene = Scene::with_trace(&log);
            let mut world = scene.kernel.world();
            (world.contents.records.values_mut()).for_each(|it| it.keeps_ptrace = true);
            drop(world);
            scene.restart_daemon();
            let watch = json!({"do": "watch", "state": "/"});
            scene.act(GUARD, watch).unwrap();
            scene.change_task(TARGET, |task| task.breakpoints = 2);

            let mut release = scene.call(OPERATOR, request);
            let first = scene.daemon.answer(&mut release);
            assert!(matches!(first, Ok(Answer::NotYet)));
            scene.act(GUARD, json!({"do": "end"})).unwrap();
            assert_eq!(scene.domain(), None);
            let last = scene.daemon.answer(&mut release);
            assert!(matches!(last, Ok(Answer::Now(names, _)) if names == wanted));
            assert_eq!(scene.told().matches("action: Release").count(), 1);
        }
    });
}

#[test]
fn only_a_guard_that_asks_hears_of_patches_and_of_skipped_programs() {
    with_log(|log| {
        let mut scene = Scene::with_trace(&log);
        for asks in [false, true] {
            let watch = json!({"do": "watch", "state": "/", "patches": asks});
            scene.act(GUARD, watch).unwrap();
            let patch = PatchEvent {
                domain: scene.domain().unwrap(),
                route: Route::Poke as u32,
                ..PatchEvent::default()
            };
            scene.kernel.world().patches.push_back(patch);
            scene.kernel.world().skips += 3;
            scene.pass_seconds(2);
            let told = scene.told();
            assert_eq!(
                [
                    told.contains("Patch("),
                    told.contains("PatchesLost { count: 3")
                ],
                [asks; 2]
            );
        }
    });
}
