"""Runs functions in new threads. `ThreadPoolExecutor` refuses all work once the main thread has ended."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

Result = TypeVar("Result")


def in_new_threads(*functions: Callable[[], Result]) -> list[Result]:
    """Their results, or the first one's error. Where no thread can be started, they run in this one."""
    futures = [_started(function) for function in functions]
    return [future.result() for future in futures]


def _started(function: Callable[[], Result]) -> Future[Result]:
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    try:
        threading.Thread(target=run).start()
    except RuntimeError:  # Python 3.12 and later start none while they shut down
        run()
    return future
