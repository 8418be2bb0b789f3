"""A joiner's preparation is vLLM's own start-up, which blocks its engine core's thread for minutes.

So that thread only reports how far it has come. Another follows the ledger meanwhile, and ends the process if the
attempt is over: a joiner that waits inside a library for groups that will never form cannot be reached otherwise.
"""

import multiprocessing
import os
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress

from eeexec.elastic import MemberDriver
from eeexec.errors import ExecError
from eeplan.elastic import Role
from eeplan.elastic.protocol import WHILE_SERVING, Task


class Joining:
    def __init__(self) -> None:
        self.tasks: dict[Task, Future[None]] = {task: Future() for task in WHILE_SERVING[Role.NEW]}
        self._stop = threading.Event()
        self._follower: threading.Thread | None = None
        self._driver: MemberDriver | None = None

    def follow(self, driver: MemberDriver) -> None:
        self._driver = driver
        self._follower = threading.Thread(target=self._follow, args=(driver,), name="eeplan-joiner", daemon=True)
        self._follower.start()

    def _follow(self, driver: MemberDriver) -> None:
        with suppress(ExecError):
            while driver.active and not self._stop.is_set():
                driver.progress(wait=0.02)
        if not driver.active:
            print(refusal(driver), file=sys.stderr, flush=True)
            driver.close()
            for child in multiprocessing.active_children():  # Until it has started, a worker outlives its engine.
                child.kill()
            os._exit(1)

    def hand_over(self) -> None:
        """From now on the driver belongs to the calling thread."""
        self._stop.set()
        if self._follower:
            self._follower.join()

    def done(self, *tasks: Task) -> None:
        for task in tasks:
            self.tasks[task].set_result(None)

    @contextmanager
    def reporting_failure(self) -> Iterator[None]:
        """Tell the others why this rank will not join."""
        try:
            yield
        except BaseException as error:
            if self._driver:
                self._fail(self._driver, error)
            raise

    def _fail(self, driver: MemberDriver, error: BaseException) -> None:
        self.hand_over()
        failure = ExecError(str(error) or type(error).__name__)  # The driver would clear the frames of the original.
        for future in self.tasks.values():
            if not future.done():
                future.set_exception(failure)
        with suppress(ExecError), driver:
            while driver.active:
                driver.progress(wait=0.02)


def refusal(driver: MemberDriver) -> str:
    return f"eeplan: this rank will not join, so it ends: {driver.state.reason}"
