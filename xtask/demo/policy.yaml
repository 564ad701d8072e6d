# The demo's policy. It marks no argument as a PID, so that the kernel gets to refuse the attach.
version: "1"
default: deny
tools:
  start_binary: {}
  gdb_command: {}
  list_sessions:
    limits: [{counter: listings, window: minute, max: 10}]
