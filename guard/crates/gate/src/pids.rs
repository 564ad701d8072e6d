//! Checks the PIDs that a call names against the target list, before the kernel has to.

use guard_host::tracer::Tracer;
use guard_host::{Domain, Standing, Tier};
use guard_os::process::Process;
use guard_policy::engine::PidUse;
use guard_policy::engine::Refusal;
use guard_types::scope::Rights;

pub(super) const RULE: &str = "(targets)";

/// A process that is neither in the domain nor a target, but could become one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Outsider {
    pub process: Process,
    pub started: u64,
    /// As the backend numbers it.
    pub named_as: u32,
    pub rights: Rights,
}

/// The outsiders among `uses`, or a refusal that no approval can lift.
pub(super) async fn check(
    domain: &Domain,
    uses: &[PidUse],
    is_anothers: impl Fn(u32) -> bool,
) -> Result<Vec<Outsider>, Refusal> {
    let mut outsiders: Vec<Outsider> = Vec::new();
    for &PidUse { pid, rights } in uses {
        let standing = domain.standing(pid).await.map_err(|error| {
            Refusal::new(RULE, format!("PID {pid} could not be looked up: {error}."))
        })?;
        if let Some(process) = opened_by_approval(&standing)
            && is_anothers(process.pid)
        {
            let message = format!(
                "{process} is open only for another grant's approved call, or for one that is over."
            );
            return Err(Refusal::new(RULE, message));
        }
        let judged = judge(standing, pid, rights, domain.name(), domain.tier());
        let Some(outsider) = judged.map_err(|message| Refusal::new(RULE, message))? else {
            continue;
        };
        match outsiders.iter_mut().find(|known| known.named_as == pid) {
            Some(known) => known.rights = known.rights | rights,
            None => outsiders.push(outsider),
        }
    }
    Ok(outsiders)
}

/// The target, if it may owe that to an approval. The guard's own list cannot tell: it keeps an
/// approval for a while after `guard allow` has replaced it.
fn opened_by_approval(standing: &Standing) -> Option<&Process> {
    match standing {
        Standing::Target {
            process,
            lasting: false,
            ..
        } => Some(process),
        _ => None,
    }
}

fn judge(
    standing: Standing,
    pid: u32,
    needed: Rights,
    domain: &str,
    tier: Tier,
) -> Result<Option<Outsider>, String> {
    match standing {
        Standing::Member(_) => Ok(None),
        Standing::Target { rights, .. } if rights.implied().contains(needed) => Ok(None),
        Standing::Target {
            process, rights, ..
        } => Err(format!(
            "{process} is a target with the rights {rights}, and this call needs {needed}. \
             The operator can widen them with `guard allow {domain} {} --rights {}`.",
            process.pid,
            rights | needed
        )),
        Standing::Outside { process, .. } if tier == Tier::Landlock => Err(format!(
            "{process} is outside the domain {domain}, and the landlock tier cannot open \
             outside processes. Start the program from the debugger instead, or ask the \
             operator for the ebpf tier (`guard doctor` says how)."
        )),
        Standing::Outside { process, started } => Ok(Some(Outsider {
            process,
            started,
            named_as: pid,
            rights: needed,
        })),
        Standing::Protected { process, reason } => {
            Err(format!("{process} can never be a target: {reason}."))
        }
        // Servers keep the output of a child that has ended under its PID.
        Standing::Missing if needed == Rights::INSPECT => Ok(None),
        // The number could be given to any process before the backend uses it.
        Standing::Missing => Err(format!("The backend can see no process with PID {pid}.")),
    }
}

impl Outsider {
    /// What would block it even as a target.
    pub fn obstacle(&self, tracer: &Tracer) -> Option<String> {
        tracer.obstacle(&self.process, self.rights)
    }

    /// Says what the operator can do. `approval` is the request that was filed for the call.
    pub fn refusal(&self, domain: &str, tier: Tier, approval: Option<&str>) -> Refusal {
        let Self {
            process, rights, ..
        } = self;
        let allow = format!("`guard allow {domain} {} --rights {rights}`", process.pid);
        let remedy = match (tier, approval) {
            (Tier::Ebpf, None) => format!("make it one with {allow}"),
            (Tier::Ebpf, Some(id)) => format!(
                "approve this call with `guard approvals approve {id}`, or make it a target \
                 with {allow}; then retry with the same arguments"
            ),
            (_, Some(id)) => format!(
                "approve this call with `guard approvals approve {id}`; then retry with the \
                 same arguments"
            ),
            (_, None) => "let such calls through with `require_approval` in the policy".to_owned(),
        };
        let message = format!(
            "{process} is outside the domain {domain} and is not one of its targets. \
             The operator can {remedy}."
        );
        Refusal::new(RULE, message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn process() -> Process {
        Process {
            pid: 4242,
            name: "web".to_owned(),
            uid: 0,
        }
    }

    fn target(rights: Rights, lasting: bool) -> Standing {
        Standing::Target {
            process: process(),
            rights,
            lasting,
        }
    }

    #[test]
    fn a_target_counts_as_an_approvals_unless_the_daemon_says_otherwise() {
        let released = serde_json::json!({"target": {"process": process(), "rights": ["read"]}});
        let released = serde_json::from_value(released).unwrap();
        assert_eq!(opened_by_approval(&released), Some(&process()));
        assert_eq!(opened_by_approval(&target(Rights::READ, true)), None);
    }

    #[test]
    fn a_target_needs_the_right_that_the_call_uses() {
        let judged = |rights, needed| judge(target(rights, true), 7, needed, "lab", Tier::Ebpf);
        assert_eq!(judged(Rights::CONTROL, Rights::SIGNAL), Ok(None));
        assert_eq!(judged(Rights::READ, Rights::INSPECT), Ok(None));
        let message = judged(Rights::READ, Rights::CONTROL).unwrap_err();
        assert!(message.contains("`guard allow lab 4242 --rights read,control`"));
    }

    #[test]
    fn the_remedy_uses_the_operators_number_for_the_process() {
        let (process, started) = (process(), 1);
        let standing = Standing::Outside { process, started };
        let outsider = judge(standing, 7, Rights::CONTROL, "lab", Tier::Ebpf);
        let refusal = outsider.unwrap().unwrap().refusal("lab", Tier::Ebpf, None);
        assert!(refusal.message.starts_with("web (PID 4242) is outside"));
        assert!(refusal.message.contains("guard allow lab 4242 "));
    }
}
