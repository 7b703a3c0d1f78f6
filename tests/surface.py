"""Describes the public surface as plain data. Run it to record a release under released/."""

import argparse
import dataclasses
import importlib
import inspect
import json
from unittest import mock

import rankgroups


def parameters(function):
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def describe(value):
    if not inspect.isclass(value):
        return {"parameters": parameters(value)}
    own = {name: m for base in value.__mro__[::-1] for name, m in vars(base).items()}
    members = {
        name: parameters(getattr(value, name)) if inspect.isfunction(member) else None
        for name, member in own.items()
        if not name.startswith("_") or (name.endswith("__") and inspect.isfunction(member))
    }
    if dataclasses.is_dataclass(value):
        members |= dict.fromkeys(field.name for field in dataclasses.fields(value))
    for name, member in own.items():
        if isinstance(member, classmethod) and not name.startswith("_"):
            members[name] = parameters(getattr(value, name))
    # What Python adds by itself varies with its version.
    added = ("__replace__", "__delattr__", "__setattr__", "add_note")
    return {
        "bases": [base.__name__ for base in value.__mro__[1:]],
        "members": {name: member for name, member in members.items() if name not in added},
    }


def paths():
    return [f"rankgroups.{n}" for n in rankgroups.__all__ if callable(getattr(rankgroups, n))]


def resolve(path):
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)


def parser_of(main):
    class Found(Exception):
        pass

    def stop(parser, *_):
        raise Found(parser)

    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", stop):
        try:
            resolve(main)()
        except Found as found:
            return found.args[0]


def flags(parser, command):
    found = {}
    for action in parser._actions:
        if isinstance(action.choices, dict):
            for name, inner in action.choices.items():
                found |= flags(inner, f"{command} {name}")
            continue
        for flag in action.option_strings or [action.dest]:
            found[f"{command} {flag}"] = {
                "values": action.nargs,
                "default": action.default,
                "choices": list(action.choices or ()),
                "required": action.required and bool(action.option_strings),
            }
    return found


def all_flags():
    command, runner = parser_of("rankgroups._tools.cli.main"), parser_of("rankgroups.run.main")
    return flags(command, "rankgroups") | flags(runner, "rankgroups.run")


if __name__ == "__main__":
    names = {path: describe(resolve(path)) for path in paths()}
    lines = [
        ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in part.items())
        for part in (names, all_flags())
    ]
    print('{{"names": {{\n{}\n}}, "flags": {{\n{}\n}}}}'.format(*lines))
