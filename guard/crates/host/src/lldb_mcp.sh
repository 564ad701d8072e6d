#!/bin/sh
# Starts the LLDB at $1, and runs the rest of the line, an lldb-mcp, where it can find no other.
lldb=$1
shift
HOME=$(mktemp -d) || exit
export HOME
trap 'kill $! 2>/dev/null; rm -rf "$HOME"' EXIT
trap exit HUP INT TERM
mkfifo "$HOME/idle" || exit

# Nobody could answer a question, and a fix-it can turn a name into a call. The last command waits
# for ever: at the end of its input LLDB would quit, and while it reads that `script` hangs.
"$lldb" --no-lldbinit >&2 <<END &
settings set auto-confirm true
settings set target.auto-apply-fixits false
protocol-server start MCP "accept://$HOME/mcp"
command source "$HOME/idle"
END

tries=3000
until [ -s "$HOME/.lldb/lldb-mcp-$!.json" ]; do
    tries=$((tries - 1))
    if [ $tries = 0 ] || ! kill -0 $! 2>/dev/null; then
        echo "guard: $lldb started no MCP server; set LLDB_EXE_PATH to LLDB 22's lldb," \
            "and in a sandbox give --read for its folder" >&2
        exit 1
    fi
    sleep 0.02
done
"$@"
