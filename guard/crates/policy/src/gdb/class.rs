//! The kinds of thing that a GDB or LLDB command can do.

use std::fmt;

macro_rules! classes {
    ($($class:ident $name:literal $meaning:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum Class {
            $(#[doc = $meaning] $class,)*
        }

        impl Class {
            pub const ALL: &[Self] = &[$(Self::$class,)*];

            /// The spelling in policies.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$class => $name,)*
                }
            }

            /// Completes the sentence "The command …".
            pub fn meaning(self) -> &'static str {
                match self {
                    $(Self::$class => $meaning,)*
                }
            }
        }
    };
}

classes! {
    Inspect "inspect" "only reads",
    Breakpoint "breakpoint" "changes breakpoints",
    Step "step" "resumes the program",
    Run "run" "starts the program",
    Interrupt "interrupt" "pauses the program",
    Signal "signal" "signals or ends the program",
    Write "write" "writes to memory",
    Register "register" "assigns to a register or a convenience variable",
    Call "call" "may call a function in the program",
    Attach "attach" "attaches to a process",
    Detach "detach" "detaches from a process",
    Load "load" "loads a program or its symbols",
    Target "target" "switches to or drives another target",
    Setting "setting" "changes a setting",
    Save "save" "writes a file",
    Shell "shell" "runs a shell command",
    Script "script" "runs or defines a script",
    Unknown "unknown" "is not one that the guard can judge",
}

impl Class {
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|class| class.name() == name)
    }
}

impl fmt::Display for Class {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

impl serde::Serialize for Class {
    fn serialize<S: serde::Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        output.serialize_str(self.name())
    }
}
