"""Runs an unmodified script with ``rankgroups.install()`` in effect.

torchrun --nproc-per-node 8 -m rankgroups.run train.py --its --arguments
"""

import argparse
import os
import runpy
import sys

import rankgroups


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m rankgroups.run",
        description="Run a script with torch's new_group routed through rankgroups.",
    )
    parser.add_argument("--report", action="store_true", help="print what was routed, at the end")
    parser.add_argument("-m", dest="is_module", action="store_true", help="the script is a module")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments")
    options = parser.parse_args()
    if not options.script:
        parser.error("name the script to run")
    target = options.script[0]
    if not options.is_module and not os.path.exists(target):
        parser.error(f"there is no file {target!r}; check the path, or pass -m for a module")

    rankgroups.install()
    sys.argv = options.script
    try:
        if options.is_module:
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            sys.path[0] = os.path.dirname(os.path.realpath(target))
            runpy.run_path(target, run_name="__main__")
    finally:
        if options.report:
            sys.stderr.write(f"rank {os.environ.get('RANK', 0)}: {rankgroups.routing_report()}\n")


if __name__ == "__main__":
    main()
