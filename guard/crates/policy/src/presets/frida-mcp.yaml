# frida-mcp 0.1.1, for instrumenting programs on this host.
#
# Every attach injects Frida's agent, and scripts are allowed, so the agent can run any code inside
# the domain. The caps slow a runaway agent down. The kernel is what keeps it off other processes.
version: "1"
description: frida-mcp with capped attaches, checked PIDs and the local device only
default: deny
journal: true

counters:
  attach: {max: 10, window: minute, refund: never}
  debug_session: {max: 10, window: minute, refund: never}
  memory_write: {max: 10, window: minute, refund: never}

prompts:
  analyze_app_prompt: {}
  analyze_process_prompt: {}
  inject_script_prompt: {}
resources:
  "frida://devices": {}
  "frida://example/hook": {}
  "frida://processes": {}
  "frida://version": {}

# The log keeps each script whole, up to 64 KiB.
# The server reports most failures inside a successful result, in one of two ways.
all_tools:
  log_bytes: 65536
  failed_if: {success: false, status: error}

tools:
  list_processes: {risk: read, description: lists this host's processes}
  enumerate_processes: {risk: read, description: lists this host's processes}
  get_process_by_name: {risk: read, description: looks a PID up}
  enumerate_devices: {risk: read, description: lists the devices that Frida can see}
  get_device: {risk: read, description: describes one device}
  get_usb_device: {risk: read, description: describes the device on USB}

  # These three always use the local device.
  attach_to_process:
    risk: execute
    description: injects Frida's agent into a running process
    effect: attach
    arguments:
      pid: &controlled {pid: control, exists: true}
    limits: [attach]
    log_arguments: [pid]
  create_simple_hook:
    risk: execute
    description: injects Frida's agent, and a fixed script that patches a function
    effect: attach
    arguments:
      pid: *controlled
    limits: [attach, memory_write]
    log_arguments: [pid, hook_type]
  create_interactive_session:
    risk: execute
    description: injects Frida's agent, and keeps it there for scripts
    effect: attach
    opens_session: session_id
    arguments:
      process_id: *controlled
    limits: [attach, debug_session]
    log_arguments: [process_id]
  execute_in_session:
    risk: execute
    description: runs any JavaScript inside an attached process
    log_arguments: [session_id, javascript_code]

  # On another device a PID is not this host's, and this host's kernel sees nothing of the call.
  spawn_process:
    risk: execute
    description: starts any program, paused
    arguments:
      device_id: &local {in: [local, ""], on_deny: Only this host is guarded. Leave device_id out.}
    log_arguments: [program, args, device_id]
  resume_process:
    risk: execute
    description: lets a spawned program run
    arguments:
      pid: *controlled
      device_id: *local
    log_arguments: [pid, device_id]
  kill_process:
    risk: destructive
    description: kills any process
    arguments:
      pid: {pid: signal, exists: true}
      device_id: *local
    log_arguments: [pid, device_id]
