"""The ``rankgroups`` command. It exits with 0, with 1 on a failure, or with 2 on bad input."""

import argparse
import importlib.metadata
import io
import json
import os
import sys
from collections.abc import Sequence

from rankgroups._tools.cli import (
    bench,
    build,
    demo,
    doctor,
    plan,
    report,
    selftest,
    simulate,
    status,
)
from rankgroups._tools.cli.common import Output
from rankgroups.errors import Error, LayoutError

# Each module has `add_arguments` and `run`, and imports torch only inside `run`.
_COMMANDS = {
    "demo": demo,
    "plan": plan,
    "simulate": simulate,
    "bench": bench,
    "status": status,
    "report": report,
    "doctor": doctor,
    "selftest": selftest,
    "build": build,
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rankgroups", description=__doc__)
    parser.add_argument("--version", action="store_true", help="print the version and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print JSON instead of text")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.version:
        print(f"rankgroups {importlib.metadata.version('rankgroups')}")
        return 0
    if options.command is None:
        parser.error("name a command")
    try:
        output: Output = _COMMANDS[options.command].run(options)
        if output.data:
            print(json.dumps(output.data, indent=2) if options.json else output.text, flush=True)
    except Error as error:
        print(f"rankgroups {options.command}: {error}", file=sys.stderr)
        return 2 if isinstance(error, LayoutError) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # Otherwise the interpreter complains again as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0 if output.ok else 1
