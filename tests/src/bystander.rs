//! A process of the test's own, outside every domain, which ends when it is dropped.

use std::process::{Child, Command, Stdio};

use crate::wait_for;

pub struct Bystander(Child);

impl Bystander {
    pub fn start(command: &mut Command) -> Self {
        Self(command.spawn().unwrap())
    }

    /// An idle one.
    pub fn named(name: &str) -> Self {
        let script = r#"printf %s "$0" > /proc/$$/comm; read -r _"#;
        let mut shell = Command::new("sh");
        let bystander = Self::start(shell.args(["-c", script, name]).stdin(Stdio::piped()));
        let comm = format!("/proc/{}/comm", bystander.pid());
        wait_for("the bystander to name itself", || {
            (std::fs::read_to_string(&comm).ok()? == format!("{name}\n")).then_some(())
        });
        bystander
    }

    pub fn pid(&self) -> u32 {
        self.0.id()
    }

    pub fn is_alive(&mut self) -> bool {
        self.0.try_wait().unwrap().is_none()
    }
}

impl Drop for Bystander {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
