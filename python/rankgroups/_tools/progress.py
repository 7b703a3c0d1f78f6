"""A progress bar for long commands, on a terminal only."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from rankgroups._layout.values import printable

#: Names the step that begins, which ends the one before.
Step = Callable[[str], None]

_FORMAT = "{desc} {bar:20} {n}/{total} {elapsed}{postfix}"


@contextlib.contextmanager
def progress(title: str, steps: int, shown: bool = True) -> Iterator[Step]:
    """Draws on stderr, and clears the line afterwards."""
    if not (shown and sys.stderr.isatty()):
        yield lambda _: None
        return
    from tqdm import tqdm
    from tqdm.contrib.logging import logging_redirect_tqdm

    # Without its monitoring thread, so that the process may fork.
    tqdm.monitor_interval = 0
    with (
        tqdm(desc=title, total=steps, leave=False, bar_format=_FORMAT) as bar,
        logging_redirect_tqdm(),
    ):

        def begin(step: str) -> None:
            bar.n += bool(bar.postfix)
            bar.set_postfix_str(printable(step))

        yield begin
