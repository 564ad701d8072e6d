# pwno-mcp 0.2.0, for debugging and exploit development.
#
# Shell, Python and pwncli are allowed, so the agent can run any code inside the domain.
# The caps slow a runaway agent down. The kernel is what keeps it off other processes.
version: "1"
description: pwno-mcp with every tool, capped attaches and checked PIDs
default: deny
journal: true

# The server loads programs only from /workspace. Its GDB is pwndbg's, and uv runs its drivers.
sandbox_needs:
  write: [/workspace]
  programs: [pwndbg, uv]

counters:
  attach: {max: 10, window: minute, refund: never}
  detach: {max: 10, window: minute, refund: never}
  pause: {max: 10, window: minute, refund: never}
  debug_session: {max: 10, window: minute, refund: never}
  memory_write: {max: 10, window: minute, refund: never}

# The log keeps each command and script whole, up to 64 KiB.
# The server reports most failures inside a successful result.
all_tools:
  log_bytes: 65536
  failed_if: {success: false}

tools:
  # Debug sessions
  create_debug_session:
    risk: execute
    description: starts another GDB
    opens_session: session.session_id
    limits: [debug_session]
  close_debug_session: {risk: destructive, description: ends a GDB and the program it started}
  list_debug_sessions: {risk: read, description: lists the debug sessions of every client}
  get_session_info: {risk: read, description: describes one debug session}

  # The server pastes these tools' text into a GDB command, so a line break would start a second one.
  set_file:
    risk: write
    description: chooses the program to debug
    arguments:
      binary_path: {not_regex: '[\r\n]', on_deny: The path must be one line.}
    log_arguments: [binary_path]
  run:
    risk: execute
    description: starts the program through a shell
    arguments:
      args: {not_regex: '[\r\n]', on_deny: The arguments must be one line.}
    log_arguments: [args]
  set_breakpoint:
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
              - {path: args.location, op: regex, value: &assigning '(^|[\s"])(\*|-c\s|if\s).*(<<=|>>=|[^=!<>]=[^=]|\+\+|--|\b(and|x?or)_eq\b)'}
              - all_of:
                  - {path: args.condition, op: exists, value: true}
                  - {path: args.condition, op: regex, value: '(<<=|>>=|[^=!<>]=[^=]|\+\+|--|\b(and|x?or)_eq\b)'}
    log_arguments: [location, condition]
  until:
    risk: execute
    description: resumes the program up to a location
    arguments:
      locspec: {not_regex: '[\r\n]', on_deny: The location must be one line.}
    limits:
      - counter: memory_write
        when: [{path: args.locspec, op: exists, value: true}, {path: args.locspec, op: regex, value: *assigning}]
    log_arguments: [locspec]
  jump:
    risk: write
    description: moves the program counter and resumes
    arguments:
      locspec: {not_regex: '[\r\n]', on_deny: The location must be one line.}
    limits:
      - counter: memory_write
        when: [{path: args.locspec, op: exists, value: true}, {path: args.locspec, op: regex, value: *assigning}]
    log_arguments: [locspec]
  get_context:
    risk: read
    description: shows registers, stack and code
    arguments:
      context_type: {regex: '^[a-z_ ]*$', on_deny: "Name sections in plain words, such as regs or stack."}
    log_arguments: [context_type]
  get_memory:
    risk: read
    description: reads memory, at an address that GDB evaluates
    arguments:
      address: {gdb_expression: pure}
    log_arguments: [address, size]

  attach:
    risk: execute
    description: takes control of a running process
    effect: attach
    arguments:
      pid: {pid: control, exists: true}
    limits: [attach]
    log_arguments: [pid]
    # Unlike the other tools, it answers with a list.
    failed_if: {result.0.success: false, 0.success: false}
  # The only way to patch or detach. What is typed is charged to the same caps as the tools.
  execute:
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
  gdb_interrupt:
    risk: write
    description: pauses the program
    limits: [pause]

  # Stepping and polling are never capped.
  step_control:
    risk: execute
    description: steps or continues the program
    log_arguments: [command]
  finish: {risk: execute, description: resumes the program until the function returns}
  return_from_function: {risk: write, description: drops the current frame}
  gdb_poll: {risk: read, description: collects what GDB has printed}

  # Processes
  run_command:
    risk: execute
    description: runs any program
    log_arguments: [command, cwd]
  spawn_process:
    risk: execute
    description: runs any program in the background
    log_arguments: [command, cwd]
  list_processes: {risk: read, description: lists the programs that the server started}
  get_process:
    risk: read
    description: describes any process, and returns a spawned one's output
    arguments:
      pid: {pid: inspect, exists: true}
    log_arguments: [pid]
  kill_process:
    risk: destructive
    description: signals any process
    arguments:
      pid: {pid: signal, exists: true}
    log_arguments: [pid, signal]

  # Python and pwncli
  execute_python_code:
    risk: execute
    description: runs any Python
    log_arguments: [code, cwd]
  execute_python_script:
    risk: execute
    description: runs a Python script from the workspace
    log_arguments: [script_path, args, cwd]
  install_python_packages:
    risk: execute
    description: downloads packages and runs their build code
    connects: ["pypi.org:443", "files.pythonhosted.org:443"]
    log_arguments: [packages]
  list_python_packages: {risk: read, description: lists the installed packages}
  pwncli:
    risk: execute
    description: runs a driver written in Python
    log_arguments: [file, argument, binary_path]
  sendinput: {risk: write, description: writes to a driver's input}
  checkoutput: {risk: read, description: collects a driver's output}
  checkevents: {risk: read, description: collects a driver's events}
  pwncli_stop: {risk: destructive, description: ends a driver}
  list_pwncli_sessions: {risk: read, description: lists the drivers}

  # These use the network. The decompiler does only if the server was given BINARY_URL.
  fetch_repo:
    risk: write
    description: clones a repository into the workspace
    log_arguments: [repo_url, version, target_dir]
  get_retdec_status: {risk: read, description: asks the decompiler service for its state}
  get_decompiled_code: {risk: read, description: asks the decompiler service for source}
