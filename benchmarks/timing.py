"""The stopwatch."""

import statistics
import time


def seconds_of(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def median_seconds(call, duration, calls=1):
    """Over at least `duration` seconds and at least `calls` calls."""
    times, end = [], time.perf_counter() + duration
    while time.perf_counter() < end or len(times) < calls:
        times.append(seconds_of(call))
    return statistics.median(times)
