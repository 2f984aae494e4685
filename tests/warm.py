"""Children that are forked from one import of torch, which is most of the cost of starting one.

They run the usual program. Tests that are about processes have the `cold` mark, and get fresh
interpreters, as do all the scripts and commands that tests run.
"""

import multiprocessing
import multiprocessing.forkserver
import os
import socket
import sys
from unittest import mock

from asyncrl.cluster import child
from asyncrl.cluster.spawn import KEEP_ALL_MEMORY, using_threads

CONTEXT = multiprocessing.get_context("forkserver")


def start_server():
    CONTEXT.set_forkserver_preload([__name__, "asyncrl.learning.trainee"])
    variables = {**using_threads(1), **KEEP_ALL_MEMORY, "PYTHONPATH": os.pathsep.join(sys.path)}
    with mock.patch.dict(os.environ, variables):
        multiprocessing.forkserver.ensure_running()


class Forked(CONTEXT.Process):
    """As much of `Popen` as `LocalChild` uses."""

    def poll(self):
        return self.exitcode


def spawn(descriptor, folder, job):
    with socket.socket(fileno=os.dup(descriptor)) as pipe:
        variables = {**job.variables, **os.environ}
        process = Forked(target=become_child, args=(pipe, folder, job.env_call_limit, variables))
        process.start()
    while process.poll() is None and os.getpgid(process.pid) != process.pid:
        os.sched_yield()  # it is killed by its group
    return process


def become_child(pipe, folder, limit, variables):
    os.setpgrp()
    os.environ.update(variables)
    sys.argv[1:] = map(str, (pipe.detach(), os.getppid(), folder, limit))
    child.main()
