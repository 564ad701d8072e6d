# frida-mcp for looking only: at the lists of processes and devices.
#
# Frida cannot read a process without injecting code into it, so nothing here attaches.
version: "1"
description: frida-mcp for listing processes and devices
extends: frida-mcp

tools:
  attach_to_process: &injects
    action: deny
    reason: This server is read-only, and Frida attaches by injecting code.
  create_simple_hook: *injects
  create_interactive_session: *injects
  execute_in_session: {action: deny, reason: This server is read-only.}
  spawn_process: {action: deny, reason: This server is read-only.}
  resume_process: {action: deny, reason: This server is read-only.}
  kill_process: {action: deny, reason: This server is read-only.}
