# pwndbg-mcp for looking only: open a file and read it.
#
# Nothing here writes to a program, resumes it, signals it or runs the agent's code.
# The server has one GDB for all its clients, and `load_executable` replaces that GDB's file.
# So give a read-only agent a server of its own, as `--transport stdio` does.
version: "1"
description: pwndbg-mcp for reading files
extends: pwndbg-mcp

tools:
  # No typed attach: a second one makes GDB kill the process that it already holds.
  execute_command:
    arguments:
      command: {gdb_commands: [inspect]}
  load_executable:
    arguments:
      args.*: {exists: false, on_deny: This server is read-only. Leave args out.}

  debug_control: {action: deny, reason: This server is read-only.}
  pwndbg_hard_reset: {action: deny, reason: This server is read-only.}
  connect_decomp2dbg: {action: deny, reason: This server is read-only.}
  send_to_process: {action: deny, reason: This server is read-only.}
  eval_to_send_to_process: {action: deny, reason: This server is read-only.}
  read_from_process: {action: deny, reason: "This server is read-only, and runs no program."}
  interrupt_process: {action: deny, reason: This server is read-only.}
