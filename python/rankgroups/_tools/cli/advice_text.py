"""The part of ``rankgroups report`` that is about NCCL's communicators."""

import shlex

from rankgroups._groups.saved_usage import listing, mebibytes
from rankgroups._tools.advice import Advice, Count, Setting
from rankgroups._tools.tables import table

_SHOWN_ROWS = 40
_SHOWN_DUPLICATES = 2


def sections(advice: Advice) -> list[str]:
    found = []
    if advice.has_nccl:
        found = [_heading(advice), _table(advice), *_settings(advice)]
    elif advice.labels:
        found = ["The job has no NCCL group, so there is no GPU memory to save.", _table(advice)]
    if advice.arguments and (advice.lazy or advice.share):
        names = " and ".join(f"{name}=" for name in advice.arguments)
        found.append(
            f"The program passes {names}, which comes before the variable. Give it these labels."
        )
    if advice.absent_labels:
        found.append(f"The settings name labels that no group had: {listing(advice.absent_labels)}")
    return found


def _count(count: Count) -> str:
    return (
        f"{count.total:,} communicator{'s' * (count.total != 1)}, at most {count.most:,} on a rank"
    )


def _heading(advice: Advice) -> str:
    lines = [f"The ranks initialised {_count(advice.communicators)}."]
    if advice.memory:
        lines.append(f"One rank's inits took up to {mebibytes(advice.memory)} of device memory.")
    if advice.ranks < advice.world_size:
        lines.append(
            f"Only {advice.ranks:,} of {advice.world_size:,} ranks saved their use, which a rank "
            "does as it exits. The others may have used more."
        )
    return "\n".join(lines)


def _table(advice: Advice) -> str:
    def duplicates(labels: list[str]) -> str:
        more = len(labels) - _SHOWN_DUPLICATES
        return ", ".join(labels[:_SHOWN_DUPLICATES]) + f" and {more} more" * (more > 0)

    rows = [
        (
            row.label,
            row.groups,
            ",".join(map(str, row.sizes)),
            "all" if row.unused == row.groups else row.unused,
            row.operations,
            duplicates(row.duplicates),
        )
        for row in advice.labels[:_SHOWN_ROWS]
    ]
    text = table(("label", "groups", "size", "unused", "operations", "duplicates"), rows)
    more = len(advice.labels) - len(rows)
    return text + f"\nand {more:,} more labels; --json lists all" * (more > 0)


def _lines(setting: Setting, now: Count) -> list[str]:
    saved = now.total - setting.communicators.total
    return [
        *(f"  export {name}={shlex.quote(value)}" for name, value in setting.variables.items()),
        f"That saves {saved:,} of the {now.total:,}, and leaves {_count(setting.communicators)}.",
    ]


def _settings(advice: Advice) -> list[str]:
    lazy = ["Making further groups lazy would save nothing. Keep any settings that this run had."]
    if advice.lazy:
        lazy = [
            "Make the unused groups lazy. One that is used after all connects then, if its members",
            "start to use it together.",
            *_lines(advice.lazy, advice.communicators),
        ]
    share = []
    if advice.share:
        share = [
            "Duplicates can share a communicator, but only if all their members always use them in",
            "one order. This run did. A run that does not may hang or give wrong results.",
            *["If you accept that, use these lines in place of the above."] * bool(advice.lazy),
            *_lines(advice.share, advice.communicators),
        ]
    share += [
        f"Not to be shared, since {reason}: {listing(labels)}"
        for reason, labels in advice.not_shared.items()
    ]
    return ["\n".join(lines) for lines in (lazy, share) if lines]
