# lldb-mcp for looking only: open a program or a core file, or attach to a process, read, and let go.
#
# A process is paused while it is attached. No assignment or call may be typed, but reading can
# still run a C++ program's operators and methods.
version: "1"
description: LLDB's lldb-mcp for reading files and processes
extends: lldb-mcp

tools:
  # Each client has an LLDB of its own, and cannot start a program in it. So an attach or a detach
  # ends nothing.
  command:
    arguments:
      command: {lldb_commands: [inspect, load, attach, detach]}
