"""Serve calls in a worker process. It imports TensorFlow only if the loader does, and never the script."""

import contextlib
import io
import os
import pickle
import threading
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from tfspeed.runtime.loaders import random_streams

# What a pickled loader refers to by position, since the worker has its own or needs none.
STAND_INS = (*random_streams.GLOBAL, None, object)


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, position: int) -> Any:
        return STAND_INS[position]


def serve(descriptor: int, parent: int) -> None:
    """Answer each (loader or None, seed or None, arguments or None) with (result, error or None)."""
    threading.Thread(target=_leave_with, args=(parent,), daemon=True).start()
    connection, function, known = Connection(descriptor), None, []
    with contextlib.suppress(EOFError, OSError):
        while True:
            request = connection.recv_bytes()
            try:
                loader, seed, arguments = pickle.loads(request)
                if loader is not None:
                    function, known = _Unpickler(io.BytesIO(loader)).load()
                    # Every worker got the same copy of each stream.
                    random_streams.seed_all(known, None)
                answer = cloudpickle.dumps((_call(function, known, seed, arguments), None))
            except Exception as error:  # noqa: BLE001  It is raised again in the training process.
                error.add_note(f"In a worker process:\n{traceback.format_exc()}")
                answer = cloudpickle.dumps((None, error))
            connection.send_bytes(answer)


def _call(function: Any, known: list[random_streams.Stream], seed: int | None, arguments: Any) -> Any:
    if arguments is None:
        return None
    if seed is None:
        return function(*arguments)
    with random_streams.restored(known):
        random_streams.seed_all(known, seed)
        return function(*arguments)


def _leave_with(parent: int) -> None:
    """End this process when its parent has gone."""
    # A closed connection goes unnoticed in the middle of a long call.
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)
