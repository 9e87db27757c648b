"""Waiting for something that another thread or process will do."""

import time


def eventually(check, timeout=10, interval=0.02):
    """Poll until `check()` gives a true value, and return it. A failed assertion means not yet."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            result = check()
            assert result, f"still {result!r} after {timeout} s"
            return result
        except AssertionError:
            if time.monotonic() >= deadline:
                raise
        time.sleep(interval)
