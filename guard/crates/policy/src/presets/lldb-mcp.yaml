# LLDB 22's own lldb-mcp, for debugging with all of LLDB.
#
# LLDB's shell and Python are allowed, so the agent can run any code inside the domain.
# The caps slow a runaway agent down. The kernel is what keeps it off other processes.
version: "1"
description: LLDB's lldb-mcp with every command, capped attaches and checked PIDs
default: deny
journal: true

sandbox_needs:
  # LLDB's built-in Python takes its library from the python3 on PATH.
  programs: [$LLDB_EXE_PATH, python3]

counters:
  attach: {max: 10, window: minute, refund: never}
  detach: {max: 10, window: minute, refund: never}
  pause: {max: 10, window: minute, refund: never}
  memory_write: {max: 10, window: minute, refund: never}

tools:
  debugger_list: {risk: read, description: lists the debuggers}

  # Stepping and reading are never capped. The log keeps a command whole, up to 64 KiB.
  command:
    risk: execute
    description: runs any LLDB command, shell and Python included
    arguments:
      # With no command, LLDB repeats the last one.
      command: {lldb_commands: any, exists: true}
    limits:
      - {counter: attach, per_command: [attach]}
      - {counter: detach, per_command: [detach]}
      - {counter: pause, per_command: [interrupt]}
      - {counter: memory_write, per_command: [write]}
    log_arguments: [command]
    log_bytes: 65536

resources:
  "lldb://debugger/*": {description: names a debugger or one of its targets}
