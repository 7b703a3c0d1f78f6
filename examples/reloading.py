"""Lines to append to slime's or miles's utils/reloadable_process_group.py."""

import rankgroups


def monkey_patch_torch_dist() -> None:
    rankgroups.install()


def register_default_process_group(timeout: object) -> None:
    """The default group is suspended with the others."""


def destroy_process_groups() -> None:
    # gloo takes no GPU memory, and the actors use it while they sleep.
    rankgroups.suspend(own.group for own in rankgroups.usage() if "nccl" in own.backend)


def reload_process_groups() -> None:
    rankgroups.resume()
