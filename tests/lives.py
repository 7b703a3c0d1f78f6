"""A rank whose process is replaced: each of its lives is a child."""

import ctypes
import os
import pickle
import signal
import traceback
from multiprocessing import Pipe

import torch


def of(function, frozen_for=None):
    """Returns a rank's main function. `function` gets the rank and the number of the life. A life
    that is killed is followed by another, and so is one that stops, `frozen_for` seconds later.
    """

    def main(rank):
        for life in range(100):
            ours, theirs = Pipe(duplex=False)
            if not (child := os.fork()):
                # PR_SET_PDEATHSIG
                ctypes.CDLL(None).prctl(1, signal.SIGKILL)
                # A forked child would otherwise rebuild its thread pool on two threads at once.
                torch.set_num_threads(1)
                try:
                    theirs.send_bytes(pickle.dumps((True, function(rank, life))))
                except BaseException:
                    theirs.send_bytes(pickle.dumps((False, traceback.format_exc()[-6000:])))
                os._exit(0)
            status = os.waitpid(child, os.WUNTRACED)[1]
            if os.WIFSTOPPED(status):
                ours.poll(frozen_for)
                os.kill(child, signal.SIGKILL)
                status = os.waitpid(child, 0)[1]
            if os.waitstatus_to_exitcode(status) != -signal.SIGKILL:
                assert status == 0, f"life {life} ended with status {status}"
                succeeded, result = pickle.loads(ours.recv_bytes())
                assert succeeded, result
                return result
        raise AssertionError("it never stops dying")

    return main


def die(how=signal.SIGKILL):
    os.kill(os.getpid(), how)
