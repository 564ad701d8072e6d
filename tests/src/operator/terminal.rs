//! A real terminal: a tmux server of the test's own.

use std::path::PathBuf;
use std::process::Command;
use std::time::Instant;

use crate::{Lab, PATIENCE, binary};

pub struct Terminal {
    socket: PathBuf,
}

impl Terminal {
    /// Runs `guard top`, and then says how it ended.
    pub fn top(lab: &Lab, columns: u16, rows: u16) -> Self {
        let terminal = Self {
            socket: lab.path("tmux"),
        };
        let (guard, state) = (binary("guard-under-test"), lab.state());
        let script = r#""$0" --state-dir "$1" top; echo "ended with $?"; read -r _"#;
        let (columns, rows) = (columns.to_string(), rows.to_string());
        let session = [
            "new-session",
            "-d",
            "-x",
            &columns,
            "-y",
            &rows,
            "sh",
            "-c",
            script,
        ];
        let paths = [guard.to_str().unwrap(), state.to_str().unwrap()];
        terminal.tmux(&[&session[..], &paths].concat());
        terminal
    }

    pub fn tmux(&self, arguments: &[&str]) -> String {
        let output = self.command().args(arguments).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    fn command(&self) -> Command {
        let mut tmux = Command::new("tmux");
        tmux.args(["-u", "-f", "/dev/null", "-S"]).arg(&self.socket);
        tmux.env("LC_ALL", "C.UTF-8").env_remove("TMUX");
        tmux
    }

    /// Types `keys` in one burst.
    pub fn press(&self, keys: &[&str]) {
        self.tmux(&[&["send-keys"], keys].concat());
    }

    /// Waits until the screen shows every one of `texts`, and returns it.
    #[track_caller]
    pub fn shows(&self, texts: &[&str]) -> String {
        let asked = Instant::now();
        loop {
            let screen = self.tmux(&["capture-pane", "-p"]);
            if texts.iter().all(|text| screen.contains(text)) {
                return screen;
            }
            assert!(asked.elapsed() < PATIENCE, "no {texts:?} in:\n{screen}");
            std::thread::sleep(std::time::Duration::from_millis(50));
        }
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.command().arg("kill-server").output();
    }
}
