# mcp-gdb 0.1.3, from npm, for debugging with all of GDB. PyPI's gdb-mcp is another server.
#
# GDB's shell and Python are allowed, so the agent can run any code inside the domain.
# The caps slow a runaway agent down. The kernel is what keeps it off other processes.
version: "1"
description: mcp-gdb with every tool, capped attaches and checked PIDs
default: deny
journal: true

counters:
  attach: {max: 10, window: minute, refund: never}
  detach: {max: 10, window: minute, refund: never}
  pause: {max: 10, window: minute, refund: never}
  debug_session: {max: 10, window: minute, refund: never}
  memory_write: {max: 10, window: minute, refund: never}

# The log keeps each command whole, up to 64 KiB.
all_tools:
  log_bytes: 65536

# The server checks no argument's type, and pastes each into a GDB command as it came. So a line
# break would start a second command, even in an argument that should be a number.
tools:
  gdb_start:
    risk: execute
    description: "starts a GDB, or any program in its place"
    arguments:
      # It becomes part of the path that gdb_load pastes. After a quote, GDB would read the rest of
      # a path as options, whose values it evaluates.
      workingDir: &path {not_regex: '[\r\n"\\]', on_deny: The path must be one line with no double quote or backslash.}
    limits: [debug_session]
    log_arguments: [gdbPath, workingDir]
  gdb_terminate: {risk: destructive, description: ends a GDB and the program it started}
  gdb_list_sessions: {risk: read, description: lists the debug sessions}

  gdb_load:
    risk: write
    description: chooses the program to debug, and its arguments
    arguments:
      program: *path
      arguments.*: {not_regex: '[\r\n]', on_deny: Each argument must be one line.}
    log_arguments: [program, arguments]
  gdb_load_core:
    risk: write
    description: opens a core dump, and kills any program that this GDB holds
    arguments:
      program: *path
      corePath: *path
    log_arguments: [program, corePath]
  gdb_attach:
    risk: execute
    description: takes control of a running process
    effect: attach
    arguments:
      pid: {pid: control, exists: true}
    limits: [attach]
    log_arguments: [pid]

  # The only way to run, patch or detach. What is typed is charged to the same caps as the tools.
  gdb_command:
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
  gdb_set_breakpoint:
    risk: write
    description: plants a breakpoint, whose condition runs in the program
    arguments:
      location: {not_regex: '[\r\n]', on_deny: The location must be one line.}
      condition: {not_regex: '[\r\n]', on_deny: The condition must be one line.}
    # GDB evaluates an *address and a condition, so one that assigns is charged.
    limits:
      - counter: memory_write
        when:
          - any_of:
              - {path: args.location, op: regex, value: '(\*|\bif?\b).*(<<=|>>=|[^=!<>]=[^=]|\+\+|--|\b(and|x?or)_eq\b)'}
              - all_of:
                  - {path: args.condition, op: exists, value: true}
                  - {path: args.condition, op: regex, value: '(<<=|>>=|[^=!<>]=[^=]|\+\+|--|\b(and|x?or)_eq\b)'}
    log_arguments: [location, condition]

  # Stepping and reading are never capped.
  gdb_continue: {risk: execute, description: resumes the program}
  gdb_step: {risk: execute, description: steps the program into calls}
  gdb_next: {risk: execute, description: steps the program over calls}
  gdb_finish: {risk: execute, description: resumes the program until the function returns}

  gdb_backtrace: {risk: read, description: shows the call stack}
  gdb_print:
    risk: read
    description: shows the value of an expression that GDB evaluates
    arguments:
      expression: &pure {gdb_expression: pure, on_deny: This tool only reads. Use gdb_command for more.}
    log_arguments: [expression]
  gdb_examine:
    risk: read
    description: reads memory, at an address that GDB evaluates
    arguments:
      expression: *pure
      format: {regex: '^[a-z]{0,3}$', on_deny: "Give the format as letters, such as x or xg."}
      count: {gdb_expression: pure, lte: 1048576, on_deny: Give count as a number of at most 1048576.}
    # With the count "1 " and the format f, the server would make `x/1 f (2)` of `(2)`, which calls f.
    deny_if:
      - conditions:
          - {path: args.count, op: exists, value: true}
          - {path: args.expression, op: regex, value: '^\s*[(<]'}
        on_deny: Beside count, the expression must not start with a bracket. Put 0+ before it.
    log_arguments: [expression, format, count]
  gdb_info_registers:
    risk: read
    description: shows registers
    arguments:
      register: {regex: '^[\w$ -]*$', on_deny: "Name registers in plain words, such as rip."}
    log_arguments: [register]
  gdb_list_source:
    risk: read
    description: shows source lines, at a location that GDB may evaluate
    arguments:
      location: *pure
    log_arguments: [location]
