//! The built-in policies. Each is an ordinary policy file.

macro_rules! presets {
    ($($name:literal,)*) => {
        pub const NAMES: &[&str] = &[$($name,)*];

        pub fn text(name: &str) -> Option<&'static str> {
            match name {
                $($name => Some(include_str!(concat!($name, ".yaml"))),)*
                _ => None,
            }
        }
    };
}

presets! {
    "frida-mcp",
    "frida-mcp-readonly",
    "gdb-mcp",
    "gdb-mcp-readonly",
    "lldb-mcp",
    "lldb-mcp-readonly",
    "mcp-debugger",
    "mcp-debugger-readonly",
    "mcp-gdb",
    "mcp-gdb-readonly",
    "pwndbg-mcp",
    "pwndbg-mcp-readonly",
    "pwno",
    "pwno-readonly",
    "x64dbg",
    "x64dbg-readonly",
}
