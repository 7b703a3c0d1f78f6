"""Finds a compiled module, and compiles it, once for all racing ranks, if there is none."""

import fcntl
import logging
import os
import shutil
import tempfile
import threading
from pathlib import Path

from rankgroups import _core
from rankgroups._build.recipe import FLAGS, BuildError, Recipe, Torch, find_compiler
from rankgroups._layout import environment

#: Where the installer put ``csrc`` and ``prebuilt``.
INSTALLED = Path(_core.__file__).parent
#: Where ``rankgroups build`` puts modules for all users of this installation. It lies beside the
#: package, where what an uninstall leaves of it cannot be imported.
SHARED = INSTALLED.with_name("rankgroups-modules")

_PROGRESS_SECONDS = 15

_log = logging.getLogger("rankgroups")


def folders() -> list[Path]:
    """The user's cache folders, best first."""
    if chosen := os.environ.get("RANKGROUPS_CACHE_DIR"):
        return [Path(chosen)]
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return [Path(home, "rankgroups"), _scratch()]


def _scratch() -> Path:
    return Path(tempfile.gettempdir(), f"rankgroups-{os.getuid()}")


def _is_trusted(folder: Path) -> bool:
    """What a folder holds gets executed, so no other user may be able to write to a default one."""
    if folder in (INSTALLED / "prebuilt", SHARED) or os.environ.get("RANKGROUPS_CACHE_DIR"):
        return True
    # Anyone can put a link where the scratch folder would be.
    status = folder.lstat() if folder == _scratch() else folder.stat()
    return status.st_uid in (0, os.getuid()) and not status.st_mode & 0o022


def file_name(module: str) -> str:
    """The installer has left the sources' checksum, so that no rank has to read them."""
    try:
        checksum = (INSTALLED / "csrc/checksum").read_text()
    except OSError as error:
        raise BuildError(f"cannot read its installation ({error}); install it again") from None
    return Torch.installed().file_name(module, checksum)


def find(module: str) -> Path | None:
    name = file_name(module)
    for folder in (INSTALLED / "prebuilt", SHARED, *folders()):
        if os.access(folder / name, os.R_OK) and _is_trusted(folder):
            return folder / name
    return None


def require_permission() -> None:
    if environment.forbids_compiling():
        raise BuildError(
            "nothing is compiled for this torch and RANKGROUPS_NO_COMPILE is set; "
            "run `rankgroups build` first"
        )


def explained(error: Exception) -> str:
    """Returns why there is no module. Extra flags hide all that were compiled without them."""
    if isinstance(error, BuildError) and (flags := os.environ.get(FLAGS)):
        return f"{error}. Or unset {FLAGS}={flags!r}, which asks for a module with those flags"
    return str(error)


def obtain(recipe: Recipe) -> Path:
    if found := find(recipe.name):
        return found
    try:
        require_permission()
        return build(recipe, folders())
    except BuildError as error:
        closed = [each for each in (SHARED, folders()[0]) if _is_closed(each, recipe)]
        if not closed:
            raise
        raise BuildError(
            f"this user may not read what is in {closed[0]}; run `chmod -R a+rX` on it. Nor can "
            f"it be compiled now: {error}"
        ) from None


def _is_closed(folder: Path, recipe: Recipe) -> bool:
    paths = (folder, folder / file_name(recipe.name))
    return any(os.path.exists(path) and not os.access(path, os.R_OK) for path in paths)


def is_installed(module: str) -> bool:
    found = find(module)
    return found is not None and found.parent in (INSTALLED / "prebuilt", SHARED)


def install(recipe: Recipe) -> Path:
    """Ahead of time, and for every user of this installation if this one may write to it."""
    found = find(recipe.name)
    if os.environ.get("RANKGROUPS_CACHE_DIR") or not os.access(SHARED.parent, os.W_OK):
        return found or build(recipe, folders())
    return build(recipe, [SHARED, *folders()], found)


def build(recipe: Recipe, choices: list[Path], original: Path | None = None) -> Path:
    """Into the first folder that can be written. An ``original`` is copied instead."""
    if original is None:
        find_compiler()
    problems = []
    for folder in choices:
        try:
            folder.mkdir(0o700 if folder == _scratch() else 0o755, parents=True, exist_ok=True)
            if not _is_trusted(folder):
                raise PermissionError(f"{folder} is not this user's alone")
            return _build_under_lock(recipe, folder / file_name(recipe.name), original)
        except OSError as error:
            problems.append(str(error))
    raise BuildError(
        f"no cache folder is writable ({'; '.join(problems)}); point RANKGROUPS_CACHE_DIR at one"
    )


def _build_under_lock(recipe: Recipe, target: Path, original: Path | None) -> Path:
    # The lock file also logs failures, so that ranks queued behind one do not each repeat it.
    # The kernel releases the lock if its holder is killed.
    with target.with_suffix(".lock").open("a+") as log:
        start = log.tell()
        fcntl.flock(log, fcntl.LOCK_EX)
        if target.exists():
            return target
        if original is not None:
            return Path(shutil.copy(original, target.with_suffix(".copy"))).replace(target)
        log.seek(start)
        if failure := log.read():
            raise BuildError(failure)
        for abandoned in target.parent.glob(f"{target.name}.*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        _log.warning(
            "rankgroups is compiling its %s module for torch %s, once, into %s",
            *(recipe.name, recipe.torch.version, target.parent),
        )
        has_ended = threading.Event()
        progress = threading.Thread(target=_show_progress, args=(recipe.name, has_ended))
        progress.start()
        try:
            recipe.compile(target)
        except BuildError as error:
            log.write(str(error))
            raise
        finally:
            has_ended.set()
            progress.join()
    return target


def _show_progress(module: str, has_ended: threading.Event) -> None:
    seconds = 0
    while not has_ended.wait(_PROGRESS_SECONDS):
        seconds += _PROGRESS_SECONDS
        _log.warning("the %s module has taken %d s, of usually 30 to 90", module, seconds)
