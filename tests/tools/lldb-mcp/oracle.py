"""Runs inside LLDB: answers the questions in `questions.json`, and writes `answers.json`."""

import json
import os
import re

import lldb


def run(line):
    result = lldb.SBCommandReturnObject()
    lldb.debugger.GetCommandInterpreter().HandleCommand(line, result)
    return result.GetOutput() + result.GetError()


def helps(_):
    """The help of every command and alias, by its name."""
    run("settings set term-width 1000")
    found = {}

    def walk(prefix, listing):
        for word in re.findall(r"^ +(\S+) +-- ", listing, re.MULTILINE):
            text = run(f"help {prefix}{word}")
            if "The following subcommands are supported" in text:
                walk(f"{prefix}{word} ", text)
            else:
                found[prefix + word] = text

    walk("", run("help --show-hidden-commands"))
    return found


def expansions(lines):
    """Each line with its command's full name, or None where LLDB finds no command."""

    def expand(line):
        result = lldb.SBCommandReturnObject()
        lldb.debugger.GetCommandInterpreter().ResolveCommand(line, result)
        return result.GetOutput().strip() if result.Succeeded() else None

    return [expand(line) for line in lines]


def changes(lines):
    """Whether each line changes the data or registers of `subject`, or makes the file `mark`."""
    run("settings set target.auto-apply-fixits false")
    for line in ["file subject", "b main", "run", "expression x"]:
        run(line)
    process = lldb.debugger.GetSelectedTarget().process
    module = process.target.modules[0]
    start = module.FindSection(".data").GetLoadAddress(process.target)
    end = module.FindSymbol("calls").addr.GetLoadAddress(process.target) + 4

    def state():
        with open(f"/proc/{process.id}/mem", "rb", buffering=0) as memory:
            memory.seek(start)
            data = memory.read(end - start)
        registers = [each.value for each in process.threads[0].frames[0].registers[0]]
        return data, registers, process.state, os.path.exists("mark")

    def change(line):
        before = state()
        run(line)
        return state() != before

    return [change(line) for line in lines]


def answer():
    with open("questions.json") as questions, open("answers.json", "w") as answers:
        kind, lines = json.load(questions)
        json.dump(globals()[kind](lines), answers)
