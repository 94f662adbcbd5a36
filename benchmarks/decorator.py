"""What @mulligan.retry costs when nothing fails, beside tenacity, stamina and backoff.

Usage: decorator.py [ROUNDS]. It exits 1 if mulligan misses either target.
"""

import os
import statistics
import subprocess
import sys
import time
import timeit

# Each retries any exception up to five times, with exponential waits. The last two are the other ways to write ours.
PEERS = {
    "tenacity": "tenacity.retry(stop=tenacity.stop_after_attempt(6), wait=tenacity.wait_exponential())",
    "stamina": "stamina.retry(on=Exception, attempts=6)",
    "backoff": "backoff.on_exception(backoff.expo, Exception, max_tries=6)",
}
OURS = {
    "mulligan": "mulligan.retry(5, backoff={'initial': '1s'})",
    "mulligan, bare": "mulligan.retry",
}
CALLS = 5000
START = """
import time
began = time.process_time()
import {module}
@{decorator}
def function(x): return x
applied = time.process_time()
function(1)
print(applied - began, time.process_time() - began)
"""


def function(x):
    return x


async def coroutine(x):
    return x


def seconds_a_call(plain, asynchronous):
    import asyncio

    async def awaited():
        began = time.process_time()
        for _ in range(CALLS):
            await asynchronous(1)
        return time.process_time() - began

    return timeit.Timer(lambda: plain(1), timer=time.process_time).timeit(CALLS) / CALLS, asyncio.run(awaited()) / CALLS


def measure(decorator):
    """Seconds of CPU: added to a call, added to an await, to import and apply, and that with the first call."""
    module = decorator.partition(".")[0]
    decorate = eval(decorator, {module: __import__(module)})
    plain, asynchronous = decorate(function), decorate(coroutine)
    seconds_a_call(plain, asynchronous)
    pairs = zip(seconds_a_call(plain, asynchronous), seconds_a_call(function, coroutine), strict=True)
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    start = subprocess.check_output([sys.executable, "-c", START.format(module=module, decorator=decorator)], env=env)
    return *(wrapped - bare for wrapped, bare in pairs), *map(float, start.split())


def main(count):
    rounds = [{name: measure(decorator) for name, decorator in (PEERS | OURS).items()} for _ in range(count)]
    medians = {name: [*map(statistics.median, zip(*(one[name] for one in rounds), strict=True))] for name in rounds[0]}
    print(f"{'':15}{'call, us':>10}{'await, us':>11}{'import and apply, ms':>22}{'with a first call, ms':>23}")
    for name, (call, wait, start, first) in medians.items():
        print(f"{name:15}{call * 1e6:10.2f}{wait * 1e6:11.2f}{start * 1e3:22.1f}{first * 1e3:23.1f}")
    call, wait, *starts = (max(medians[n][i] for n in OURS) / min(medians[n][i] for n in PEERS) for i in range(4))
    start = max(starts)
    print(f"Of the best peer's cost: call {call:.2f} and await {wait:.2f} (target 0.2), import {start:.2f} (target 1)")
    return max(call, wait) >= 0.2 or start >= 1


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 15))
