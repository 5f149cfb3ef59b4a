"""Ways to drive a request function for one round."""

import asyncio
import math
import random
import threading
from time import perf_counter, process_time


def loop_name():
    """Return "asyncio" or "uvloop", whichever this run uses."""
    return type(asyncio.get_running_loop()).__module__.partition(".")[0]


class _Tally:
    """What one round has seen, over all its passes."""

    def __init__(self):
        self.operations = 0
        self.errors = 0
        self.first_error = None
        self.latencies = []

    def fail(self, error):
        self.errors += 1
        self.first_error = self.first_error or repr(error)

    async def time(self, request, since):
        try:
            await request()
        except Exception as error:
            self.fail(error)
        else:
            self.latencies.append(perf_counter() - since)
            self.operations += 1

    def figures(self):
        figures = {key: getattr(self, key) for key in ("operations", "errors", "first_error")}
        if ordered := sorted(self.latencies):
            figures["p50"] = ordered[len(ordered) // 2]
            figures["p99"] = ordered[len(ordered) * 99 // 100]
        return figures


async def _time_requests(requests, seconds, tally):
    """Measure latencies, once the line has formed and a pool that sat idle has woken."""
    settling = len(requests)
    deadline = math.inf

    async def repeat(request):
        nonlocal settling, deadline
        while (now := perf_counter()) < deadline or not (tally.latencies or tally.errors):
            await tally.time(request, now)
            settling -= 1
            if settling == 0:
                tally.latencies.clear()
                deadline = perf_counter() + seconds

    await asyncio.gather(*map(repeat, requests))


async def _count_requests(requests, seconds, tally):
    """Measure the rate. A request pays for one call, one flag test and one addition."""
    done = 0
    running = True
    end = None

    def stop():
        nonlocal running
        running = False

    async def repeat(request):
        nonlocal done, end
        while running:
            try:
                await request()
            except Exception as error:
                tally.fail(error)
            else:
                done += 1
        end = end or (done, perf_counter(), process_time())

    tasks = [asyncio.create_task(repeat(request)) for request in requests]
    # Starting the tasks is not the pool's work, nor is ending them.
    while len(tasks) > 1 and done < min(len(tasks), 50) and not tally.errors:
        await asyncio.sleep(0.001)
    start = (done, perf_counter(), process_time())
    # A thread keeps the time, because a lone task's requests may never yield to the loop.
    timer = threading.Timer(seconds, stop)
    timer.start()
    try:
        await asyncio.gather(*tasks)
    finally:
        timer.cancel()
    tally.operations += done
    count, elapsed, cpu = (after - before for before, after in zip(start, end, strict=True))
    return {"rate": count / elapsed} | ({"client_cpu": cpu / count} if count else {})


def closed_loop(tasks, latency_share=0.2):
    """Each of `tasks` tasks repeats the request, which must yield if there is more than one.

    A list of requests (dedicated connections) gets one task for each, so nobody queues there.
    Latency has a pass of its own, `latency_share` as long, to keep clock readings out of the rate.
    """

    async def load(subject, seconds):
        requests = subject[:tasks] if isinstance(subject, list) else [subject] * tasks
        tally = _Tally()
        await _time_requests(requests, seconds * latency_share, tally)
        return await _count_requests(requests, seconds, tally) | tally.figures()

    return load


def steady_arrivals(per_second):
    """Requests arrive at random, at the same moments for everyone, however many are waiting.

    Latency counts from the moment of arrival, so it includes the lateness of the loop's timers.
    """

    async def load(request, seconds):
        tally = _Tally()
        gaps = random.Random(0)
        await _time_requests([request] * 10, 0, tally)  # wakes a pool that sat idle
        tally.latencies.clear()
        count = max(1, round(per_second * seconds * 2))  # a tail needs more samples than a rate
        due, cpu = perf_counter(), process_time()
        async with asyncio.TaskGroup() as group:
            for _ in range(count):
                due += gaps.expovariate(per_second)
                while (early := due - perf_counter()) > 0:
                    await asyncio.sleep(max(early, 0.001))  # uvloop would spin on less
                group.create_task(tally.time(request, due))
        return {"client_cpu": (process_time() - cpu) / count} | tally.figures()

    return load
