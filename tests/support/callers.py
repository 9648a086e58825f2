"""Threads that call a service for the length of a block."""

import threading
import time


class Callers:
    """Each of `calls` is repeated on a thread of its own. At the end, `clients` are closed."""

    def __init__(self, clients, calls):
        self.clients, self.errors = clients, []
        self._stop = threading.Event()
        self._threads = [
            threading.Thread(target=self._repeat, args=(call,), daemon=True) for call in calls
        ]

    def _repeat(self, call):
        while not self._stop.is_set():
            try:
                call()
            except Exception as error:
                self.errors.append(error)
            time.sleep(0.004)

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *exception):
        self._stop.set()
        for thread in self._threads:
            thread.join()
        for client in self.clients:
            client.close()
