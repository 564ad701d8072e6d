# mcp-gdb for looking only: open a file or a core dump, and read it.
#
# Nothing here writes to a program, resumes it, signals it or runs the agent's code.
# The server speaks only stdio, so no other grant shares its debug sessions.
version: "1"
description: mcp-gdb for reading files and core dumps
extends: mcp-gdb

tools:
  # gdbPath names a program to run, and workingDir chooses the folder whose scripts GDB loads.
  gdb_start:
    arguments:
      gdbPath: {exists: false, on_deny: This server is read-only. Leave gdbPath out.}
      workingDir: {exists: false, on_deny: This server is read-only. Leave workingDir out.}
  gdb_load:
    arguments:
      arguments.*: {exists: false, on_deny: This server is read-only. Leave arguments out.}
  # gdb_load_core quotes its path, which an older GDB takes for part of the name. So the plain
  # command is allowed too. No process can be held here, so it kills none.
  gdb_command:
    require:
      - conditions:
          - any_of:
              - {path: args.command, op: gdb_commands, value: [inspect]}
              - {path: args.command, op: regex, value: '^core-file [\w./][\w./+-]*$'}

  gdb_attach:
    action: deny
    reason: This server is read-only, and a later attach or core dump would make GDB kill the process.
  gdb_set_breakpoint: {action: deny, reason: This server is read-only.}
  gdb_continue: {action: deny, reason: This server is read-only.}
  gdb_step: {action: deny, reason: This server is read-only.}
  gdb_next: {action: deny, reason: This server is read-only.}
  gdb_finish: {action: deny, reason: This server is read-only.}
