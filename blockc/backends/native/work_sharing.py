"""The generated code that runs a list of kernels on several threads.

The calling thread leads. For each kernel it deals every thread a range of the jobs, and waits until all jobs
are done, not until all threads are. A thread that finishes its range takes jobs from the others. So one that
is asleep, or has no core, or is missing after a `fork`, delays nobody unless it is in the middle of a job.

The threads share a board of int64 words, in lines that no two counters share.
"""

from collections.abc import Callable
from functools import partial

from blockc.backends.native.codegen.instructions import atomic, cycles, load_acquire, pause, store_release
from blockc.backends.native.codegen.language import (
    I32,
    I64,
    Pointer,
    Value,
    Variable,
    as_long_as,
    call,
    call_at,
    either,
    loop,
    minimum,
    return_with,
    scalar,
    when,
    where,
)
from blockc.backends.native.kernels.base import COUNT_JOBS, FAULT

LINE = 16
DONE, ASLEEP, STOP, HAS_LEADER, FIRST_RANGE = 0, LINE, LINE + 1, 2 * LINE, 3 * LINE
# In each thread's line. A range holds its next job in the lower half, and its end in the upper.
_RANGE, _STEP, _FRAME = 0, 1, 2

_SLICE_CYCLES = 2**28
"""About a tenth of a second. The leader then returns, so that Python can handle a signal."""
_CYCLES_BEFORE_YIELDING = 2**15
_FUTEX, _WAIT, _WAKE = 202, 128, 129


def lead(
    board: Value, threads: Value, steps: Value, first: Value, stop: Value, frame: Value, scratch: Value
) -> None:
    """Runs steps from `first` on, and returns the next. A step is the addresses of a kernel and its slots.

    One call at a time has the workers. Any other goes on alone, and asks again before each kernel.
    """
    words = Pointer.at(board, I64)
    deadline = cycles() + _SLICE_CYCLES
    number, end, team = Variable(first), Variable(stop), Variable(1)
    with as_long_as(lambda: number.value < end.value):
        step = Pointer.at(steps, I64) + 2 * number.value
        jobs = call_at(step[0], frame, step[1], COUNT_JOBS, scratch)
        with when((jobs > 1) & (team.value < threads)):
            team.value = where(atomic("xchg", words + HAS_LEADER, 1).equals(0), threads, 1)
        for is_shared in either((jobs > 1) & (team.value > 1)):
            if is_shared:
                _deal(words, minimum(threads, jobs), jobs, step, frame)
                _work(words, minimum(threads, jobs), scalar(0), scratch)
                _wait(partial(_is_unfinished, words, jobs))
            else:
                for job in loop(0, jobs):
                    call_at(step[0], frame, step[1], job, scratch)
        number.value = where(Pointer.at(frame, I64)[FAULT] > 0, stop, number.value + 1)
        with when(jobs > 0):
            end.value = where(cycles() > deadline, 0, end.value)
    with when(team.value > 1):
        store_release(words + HAS_LEADER, 0)
    return_with(number.value)


def follow(board: Value, threads: Value, thread: Value, scratch: Value, spin_cycles: Value) -> None:
    """A worker's whole life. It sleeps when it has had no job for `spin_cycles`."""
    words = Pointer.at(board, I64)
    own = words + FIRST_RANGE + thread * LINE
    with as_long_as(lambda: load_acquire(words + STOP).equals(0)):
        _wait(partial(_stays_awake, own, cycles() + spin_cycles))
        for has_jobs in either(_offers_jobs(own)):
            if has_jobs:
                _work(words, threads, thread, scratch)
                continue
            atomic("xchg", words + ASLEEP, 1)
            with when(~_offers_jobs(own) & load_acquire(words + STOP).equals(0)):
                _futex(words + ASLEEP, _WAIT, 1)
    _wake(words)  # this thread may have set the flag again, just as another went to sleep on it


def dismiss(board: Value) -> None:
    words = Pointer.at(board, I64)
    atomic("xchg", words + STOP, 1)
    _wake(words)


def _deal(words: Pointer, threads: Value, jobs: Value, step: Pointer, frame: Value) -> None:
    store_release(words + DONE, 0)
    for thread in loop(0, threads):
        line = words + FIRST_RANGE + thread * LINE
        line[_STEP] = step.address
        line[_FRAME] = frame
        store_release(line + _RANGE, jobs * thread // threads | jobs * (thread + 1) // threads << 32)
    with when(load_acquire(words + ASLEEP) > 0):
        _wake(words)


def _has_jobs(jobs: Value) -> Value:
    return jobs & 0xFFFFFFFF < jobs >> 32


def _offers_jobs(line: Pointer) -> Value:
    return _has_jobs(load_acquire(line + _RANGE))


def _stays_awake(line: Pointer, bedtime: Value) -> Value:
    return ~_offers_jobs(line) & (cycles() < bedtime)


def _is_unfinished(words: Pointer, jobs: Value) -> Value:
    return load_acquire(words + DONE) < jobs


def _work(words: Pointer, threads: Value, thread: Value, scratch: Value) -> None:
    """The thread's own range, and then the others'."""
    for turn in loop(0, threads):
        line = words + FIRST_RANGE + (thread + turn) % threads * LINE
        finished = Variable(0)
        with as_long_as(partial(_offers_jobs, line)):
            claimed = atomic("add", line + _RANGE, 1)
            # Only a job that is claimed keeps the leader from going on, so the step is read afterwards.
            with when(_has_jobs(claimed)):
                step = Pointer.at(line[_STEP], I64)
                call_at(step[0], line[_FRAME], step[1], claimed & 0xFFFFFFFF, scratch)
                finished.value += 1
        with when(finished.value > 0):
            atomic("add", words + DONE, finished.value)


def _wait(condition: Callable[[], Value]) -> None:
    """Spins at first, and then offers the core to any thread that has work."""
    began = cycles()
    with as_long_as(condition):
        pause()
        with when(cycles() - began > _CYCLES_BEFORE_YIELDING):
            call("sched_yield", I32.llvm)


def _wake(words: Pointer) -> None:
    atomic("xchg", words + ASLEEP, 0)
    _futex(words + ASLEEP, _WAKE, 2**31 - 1)


def _futex(word: Pointer, operation: int, argument: int) -> None:
    call("syscall", I64.llvm, scalar(_FUTEX), word.address, *map(scalar, (operation, argument, 0)))
