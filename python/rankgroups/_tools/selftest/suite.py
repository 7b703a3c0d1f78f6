"""The checks, in order. Every process of a launched job takes the same path through them."""

import functools
from collections.abc import Callable

import torch

from rankgroups._adapters import routing
from rankgroups._tools.bench.startup import import_everything
from rankgroups._tools.progress import Step, progress
from rankgroups._tools.selftest import entry_points, facts, hosts, reach, sharing, timing
from rankgroups._tools.selftest.jobs import Job
from rankgroups._tools.selftest.parity import Parity
from rankgroups._tools.selftest.results import Check, Results
from rankgroups._tools.selftest.trials import Trials

_BASICS = ("roll call", "versions", "installation", "reachability", "stock torch")
_SHARING, _STARTUP = "sharing", "start-up"


def run(job: Job, results: Results, doctor: hosts.Doctor) -> None:
    # Stock torch is the oracle, even where RANKGROUPS_INSTALL is set for every process.
    routing.uninstall()
    results.mesh = entry_points.axes_for(job.world_size)
    results.save()
    timed = results.settings.rounds * len(timing.contenders_for(job.own[0].kind))
    with progress(
        "selftest", len(_BASICS) + len(entry_points.ENTRY_POINTS) + 1 + timed, job.reports
    ) as begin:
        _run_until_stopped(job, results, doctor, begin)
    reason = f"{next((c.name for c in results.checks if c.status == 'failed'), None)} failed"
    for name in (*_BASICS, *entry_points.ENTRY_POINTS, _SHARING, _STARTUP)[len(results.checks) :]:
        results.add(Check(name, "skipped", reason))
    results.finished = True
    results.save()


def _run_until_stopped(job: Job, results: Results, doctor: hosts.Doctor, begin: Step) -> None:
    def check(name: str, function: Callable[..., str], *arguments: object) -> bool:
        begin(name)
        return results.check(name, functools.partial(function, *arguments))

    roll, versions, installation, reachability, stock = _BASICS
    timeout = results.settings.timeout
    if not (
        check(roll, hosts.call_the_roll, job, results)
        and check(versions, hosts.compare_versions, job, results)
        and check(installation, hosts.check_installation, job, results, doctor)
    ):
        return
    if job.connection is None:
        results.add(Check(reachability, "skipped", "local ranks use loopback"))
    elif not check(reachability, reach.check, job, job.connection, results.ranks, timeout):
        return
    trials = _prepare_trials(job, results)
    parity = Parity(trials, results)
    if not check(stock, parity.record_stock):
        return
    passed = True
    for name, entry_point in entry_points.ENTRY_POINTS.items():
        if refusal := entry_point.refusal(torch.device(job.own[0].device)):
            results.add(Check(name, "skipped", refusal))
        else:
            passed &= check(name, parity.compare, entry_point)
    if refusal := entry_points.unless_nccl(torch.device(job.own[0].device)):
        results.add(Check(_SHARING, "skipped", refusal))
    else:
        passed &= check(_SHARING, sharing.check, trials, results)
    if passed:
        results.check(_STARTUP, lambda: timing.measure(trials, results, begin))


def _prepare_trials(job: Job, results: Results) -> Trials:
    import_everything()
    ranks, timeout = results.ranks, results.settings.timeout
    if facts.share_a_device(ranks):
        results.note("ranks share a GPU, so the times are not those of a job with one each")
    interface = reach.interface_for_torch(job.connection) if job.connection else None
    chosen = job.gather("interfaces", lambda _: interface, timeout)
    for name, own in facts.by_value(zip(ranks, chosen, strict=True)).items():
        if name:
            results.note(
                f"torch's own calls were given GLOO_SOCKET_IFNAME={name} for {facts.who(own)}, "
                "since the host's name leads to loopback; your jobs need it too"
            )
    return Trials(job, ranks, timeout, interface)
