"""The time of an import statement: `python -m benchmarks.samples.importing STATEMENT`."""

import sys
import time

if __name__ == "__main__":
    cpu, wall = time.process_time(), time.perf_counter()
    # Inside the timing, as it loads modules that each contestant would have had to.
    from benchmarks.samples.loopback import loopback_only

    with loopback_only():
        exec(sys.argv[1])
    cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
    print(f'\n{{"ms": {wall * 1e3}, "cpu_ms": {cpu * 1e3}}}')
