# pwndbg-mcp 0.2.0, for debugging and exploit development with pwndbg.
#
# GDB's shell and Python are allowed, so the agent can run any code inside the domain.
# The caps slow a runaway agent down. The kernel is what keeps it off other processes.
version: "1"
description: pwndbg-mcp with every tool, capped attaches and checked PIDs
default: deny
journal: true

# For `--pwndbg pwndbg`. By default the server starts the `gdb` on PATH.
sandbox_needs:
  programs: [pwndbg]

counters:
  attach: {max: 10, window: minute, refund: never}
  detach: {max: 10, window: minute, refund: never}
  pause: {max: 10, window: minute, refund: never}
  debug_session: {max: 10, window: minute, refund: never}
  memory_write: {max: 10, window: minute, refund: never}

# The log keeps each command and script whole, up to 64 KiB.
all_tools:
  log_bytes: 65536

tools:
  # The only way to attach, patch or detach.
  execute_command:
    risk: execute
    description: runs any GDB command, shell and Python included
    arguments:
      command: {gdb_commands: any}
    limits:
      - {counter: attach, per_command: [attach]}
      - {counter: detach, per_command: [detach]}
      - {counter: pause, per_command: [interrupt]}
      - {counter: memory_write, per_command: [write]}
    log_arguments: [command]
  # The server takes only a fixed set of words. Stepping is never capped.
  debug_control:
    risk: execute
    description: starts, steps, continues or kills the program
    log_arguments: [action]
  pwndbg_hard_reset:
    risk: destructive
    description: ends GDB and its program, and starts another GDB
    limits: [debug_session]
  pwndbg_status: {risk: read, description: "gives GDB's state, and collects what it has printed"}
  # The server has this tool only if it was given --d2dname, and its command line names the host.
  connect_decomp2dbg: {risk: write, description: connects GDB to a decompiler}

  # The server pastes these tools' text into a GDB command, so a line break would start a second one.
  load_executable:
    risk: write
    description: chooses the program to debug, and its arguments
    arguments:
      # After a quote, GDB would read the rest as options, whose values it evaluates.
      executable_path: {not_regex: '[\r\n"\\]', on_deny: The path must be one line with no double quote or backslash.}
      args.*: {not_regex: '[\r\n]', on_deny: Each argument must be one line.}
    log_arguments: [executable_path, args]
  context:
    risk: read
    description: shows registers, stack and code
    arguments:
      subsection: {regex: '^[a-z_ ]*$', on_deny: "Name sections in plain words, such as regs or stack."}
    log_arguments: [subsection]
  telescope:
    risk: read
    description: follows pointers, from an address that GDB evaluates
    arguments:
      statement: &pure {gdb_expression: pure, on_deny: This tool only reads. Use execute_command for more.}
    log_arguments: [statement, count]
  xinfo:
    risk: read
    description: says where an address lies, once GDB has evaluated it
    arguments:
      statement: *pure
    log_arguments: [statement]
  vmmap:
    risk: read
    description: lists mappings, by a name or an address that GDB evaluates
    arguments:
      pattern: *pure
    log_arguments: [pattern]

  backtrace: {risk: read, description: shows the call stack}
  bins: {risk: read, description: shows the allocator's free lists}
  heap: {risk: read, description: shows the heap's chunks}
  procinfo: {risk: read, description: describes the program's process}
  list_pwndbg_commands: {risk: read, description: lists pwndbg's commands}

  # The program's terminal
  send_to_process: {risk: write, description: writes to the program's input}
  eval_to_send_to_process:
    risk: execute
    description: "runs any Python in the server, and writes its value to the program's input"
    log_arguments: [statement]
  read_from_process: {risk: read, description: collects the program's output}
  interrupt_process:
    risk: write
    description: "types Ctrl-C, Ctrl-Z or Ctrl-D at the program"
    limits: [pause]
    log_arguments: [ctrl]
