"""Runs an unmodified script with its process groups routed through rankgroups.

torchrun --nproc-per-node 8 -m rankgroups.run train.py --its --arguments
"""

import argparse
import os
import re
import runpy
import sys

import _rankgroups_hook
from rankgroups._layout import environment
from rankgroups.errors import LayoutError

# Some launchers put this before the arguments of whatever they run.
_LOCAL_RANK = re.compile(r"--local[-_]rank=-?\d+")
_SETTINGS = ("startup_timeout", "connect", "lazy", "share", "ranks_per_store")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m rankgroups.run",
        description="Run a script, and the processes that it starts, with init_process_group, "
        "new_group and split_group routed through rankgroups.",
    )
    parser.add_argument("--report", action="store_true", help="print what was routed, at the end")
    parser.add_argument(
        "--startup-timeout", metavar="SECONDS", help="how long a call waits for its members"
    )
    parser.add_argument("--connect", choices=environment.CONNECT_MODES, help="when gloo connects")
    parser.add_argument(
        "--lazy",
        metavar="GROUPS",
        help="NCCL groups to initialise at first use: 1 for all, or labels such as world,mesh_dp",
    )
    parser.add_argument(
        "--share",
        metavar="GROUPS",
        help="NCCL groups that may share a communicator: 1 for all, 1,-mesh_pp for all but one",
    )
    parser.add_argument(
        "--ranks-per-store", metavar="RANKS", help="one further store per so many; 0 for none"
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="the script is a module")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments")
    return parser


def main() -> None:
    parser = _parser()
    options, launchers = parser.parse_known_args()
    if unknown := [argument for argument in launchers if not _LOCAL_RANK.fullmatch(argument)]:
        parser.error(
            f"unrecognized arguments: {' '.join(unknown)}; put the script's after its name"
        )
    if not options.script:
        parser.error("name the script to run")
    target, *arguments = options.script
    if not options.is_module and not os.path.exists(target):
        parser.error(f"there is no file {target!r}; check the path, or pass -m for a module")

    try:
        for name in _SETTINGS:
            if getattr(options, name) is not None:
                os.environ[f"RANKGROUPS_{name.upper()}"] = getattr(options, name)
            getattr(environment, name)()
    except LayoutError as error:
        parser.error(str(error))
    if options.report:
        os.environ["RANKGROUPS_REPORT"] = "1"
    os.environ["RANKGROUPS_INSTALL"] = "1"
    _rankgroups_hook.route_once_torch_is_imported()

    sys.argv = [target, *launchers, *arguments]
    if options.is_module:
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = os.path.dirname(os.path.realpath(target))
        runpy.run_path(target, run_name="__main__")


if __name__ == "__main__":
    main()
