"""Lines to append to slime's or miles's utils/reloadable_process_group.py."""

import rankgroups


def monkey_patch_torch_dist() -> None:
    rankgroups.install()


def register_default_process_group(timeout: object) -> None:
    """The default group is suspended with the others."""


def destroy_process_groups() -> None:
    # gloo takes no GPU memory, and the actors use it while they sleep.
    on_gpus = [own for own in rankgroups.usage() if own.backend != "gloo"]
    rankgroups.suspend(own.group for own in on_gpus if not own.between_jobs)


def reload_process_groups() -> None:
    rankgroups.resume()
