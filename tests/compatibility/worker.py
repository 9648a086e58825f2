"""Runs the functions that `Release.call` sends, until its input ends."""

import pickle
import sys
import traceback

if __name__ == "__main__":
    calls, results = sys.stdin.buffer, sys.stdout.buffer
    sys.stdout = sys.stderr  # A stray print must not land among the results.
    while calls.peek(1):
        function, arguments = pickle.load(calls)
        try:
            outcome = function(*arguments), None
        except Exception:
            outcome = None, traceback.format_exc()
        pickle.dump(outcome, results)
        results.flush()
