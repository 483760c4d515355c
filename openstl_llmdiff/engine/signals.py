"""Ctrl-C and SIGTERM, put off until the run has saved."""

import copy
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, Self

from torch.utils.data import DataLoader

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_SIGNAL_STATUS = 128  # shells report death by a signal as this plus its number


class StopRequest:
    """Inside `with`, a signal only sets `signal`. A second Ctrl-C stops at once.

    A second SIGTERM does not, since a rank can get one from Slurm and one from torchrun.
    """

    signal = 0

    def __enter__(self) -> Self:
        may_handle = threading.current_thread() is threading.main_thread()
        self._handlers = {number: signal.signal(number, self._note) for number in _SIGNALS if may_handle}
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if failure is None:
            self.obey()

    def obey(self) -> None:
        """End the program as the signal asked, if one came."""
        if self.signal == signal.SIGINT:
            raise KeyboardInterrupt
        if self.signal:
            raise SystemExit(_SIGNAL_STATUS + self.signal)

    def _note(self, number: int, _frame: object) -> None:
        if self.signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = number


def shield_workers(loader: DataLoader) -> DataLoader:
    """Make a loader's workers outlive Ctrl-C and SIGTERM, and return it.

    Terminals, torchrun and Slurm signal the workers too, and their death would fail the last update.
    """
    loader.worker_init_fn = partial(_ignore_ctrl_c, loader.worker_init_fn)
    context = multiprocessing.get_context()
    # A fork server would hand our blocked signals on to every process that it ever starts.
    can_block = loader.multiprocessing_context is None and context.get_start_method() != "forkserver"
    if loader.num_workers and can_block and hasattr(signal, "SIGRTMIN"):
        loader.multiprocessing_context = copy.copy(context)
        loader.multiprocessing_context.Process = _Worker
    return loader


def _ignore_ctrl_c(init_worker: Callable[[int], None] | None, worker: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if init_worker is not None:
        init_worker(worker)


class _Worker(multiprocessing.Process):
    """Never takes SIGTERM. Its parent, which ends it on exit and waits, does so with another signal."""

    _popen: Any

    def start(self) -> None:
        # Blocked from birth, as any thread that does not block them would take them, and PyTorch starts
        # some before it calls worker_init_fn.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [*_SIGNALS, signal.SIGRTMIN])
        try:
            super().start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        # multiprocessing's exit handler calls this private method directly, past `Process.terminate`.
        self._popen.terminate = self._tell_to_exit

    def _tell_to_exit(self) -> None:
        if self.pid and self.is_alive():
            os.kill(self.pid, signal.SIGRTMIN)

    def run(self) -> None:
        threading.Thread(target=_exit_when_told, daemon=True).start()
        super().run()


def _exit_when_told() -> None:
    signal.sigwait([signal.SIGRTMIN])
    os._exit(0)
