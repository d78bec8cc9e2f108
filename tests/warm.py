"""Real processes that spend no time on imports: forks of one that has imported, and done no more.

What a library reads from the environment while it is imported, a fork does not read again. Tests of that, and
of starting up itself, use `helpers.run_process`.
"""

import atexit
import gc
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import threading
import traceback
from contextlib import suppress

import torch

IMPORTS = [
    "tests.warm",
    "dpo.cli",
    "dpo.commands.train",
    "accelerate.commands.launch",
    "bitsandbytes",
    "torch.distributed.run",
    "transformers.models.llama.modeling_llama",
    "wandb",
]
LAUNCHERS = {"accelerate.commands.accelerate_cli", "torch.distributed.run"}
# A fork cannot use a GPU that an import has touched.
CAN_FORK = sys.platform == "linux" and not os.path.exists("/dev/nvidiactl")


def start(words, stdout, stderr, env=None, cwd=None):
    """`python WORDS`, leading a process group, and writing to two paths. It has the methods of a Popen."""
    words, variables = [str(word) for word in words], dict(os.environ if env is None else env)
    if not CAN_FORK:
        with open(stdout, "a") as out, open(stderr, "a") as err:
            streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err}
            return subprocess.Popen(
                [sys.executable, *words], env=variables, cwd=cwd, start_new_session=True, **streams
            )
    for path in (stdout, stderr):
        path.touch()
    multiprocessing.set_forkserver_preload(IMPORTS)
    process = Forked(target=_begin, args=(words, variables, cwd or os.getcwd(), stdout, stderr))
    process.start()
    return process


class Forked(multiprocessing.get_context("forkserver" if CAN_FORK else "spawn").Process):
    def poll(self):
        return self.exitcode

    def wait(self, timeout=None):
        self.join(timeout)
        if self.exitcode is None:
            raise subprocess.TimeoutExpired(self.name, timeout)
        return self.exitcode


def _begin(words, variables, cwd, stdout, stderr):
    gc.freeze()  # or the collector would copy all that was inherited
    os.setsid()
    os.chdir(cwd)
    for number, path in enumerate((os.devnull, stdout, stderr)):
        os.dup2(os.open(path, os.O_RDWR | os.O_APPEND), number)
    multiprocessing.set_start_method(None, force=True)
    if LAUNCHERS & set(words[:2]):
        subprocess.Popen.__init__ = _fork_rank
    _be_python(words, variables)


_popen = subprocess.Popen.__init__


def _fork_rank(self, args, **options):
    """Popen has set up the fork's streams and session when it calls `preexec_fn`, which never returns."""

    def be_rank():
        subprocess.Popen.__init__ = _popen
        # As exec would close them. The launcher waits for one, and the numbers must stay taken.
        nothing = os.open(os.devnull, os.O_RDWR)
        for number in map(int, os.listdir("/proc/self/fd")):
            if number > 2 and number != nothing:
                os.dup2(nothing, number, inheritable=False)
        for number in signal.valid_signals():
            if callable(signal.getsignal(number)):
                signal.signal(
                    number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
                )
        gc.enable()
        _be_python([word for word in args[1:] if word != "-u"], dict(options["env"]))

    if args[0] == sys.executable:  # which ignores SIGPIPE, as this process does
        options |= {"preexec_fn": be_rank, "restore_signals": False}
    _popen(self, args, **options)


def _be_python(words, variables):
    os.environ.clear()
    os.environ.update(variables)
    if "OMP_NUM_THREADS" in variables:
        torch.set_num_threads(int(variables["OMP_NUM_THREADS"]))
    status = 0
    try:
        if words[0] == "-m":
            sys.argv = words[1:]
            runpy.run_module(words[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv = words
            sys.path.insert(0, os.path.dirname(words[0]))
            runpy.run_path(words[0], run_name="__main__")
    except SystemExit as ended:
        if not isinstance(status := ended.code or 0, int):
            print(status, file=sys.stderr)
            status = 1
    except BaseException:
        traceback.print_exc()
        status = 1
    threading._shutdown()
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    os._exit(status)
