"""Random programs of operations and callbacks, which each rank runs with delays of its own."""

import random
import time
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist

from ranks import TRANSPORTS, eventually, on_ranks


@dataclass
class Sum:
    """All have one shape, so only their values show that ranks have paired the wrong ones."""

    number: int
    style: str  # How it is waited for.
    twice: bool  # Its tensor is listed twice.


@dataclass
class Callback:
    follows: list[int]  # Earlier instructions of the same body.
    style: str
    body: list


def random_body(rng, numbers, length, depth):
    body = []
    for index in range(length):
        if index and depth and rng.random() < 0.4:
            style = rng.choice(["then", "then", "add_done_callback", "collect_all"])
            earlier = [i for i in range(index) if body[i].style != "add_done_callback"]
            follows = rng.choices(earlier, k=2 if style == "collect_all" else 1)
            inner = random_body(rng, numbers, rng.randint(1, 3), depth - 1)
            body.append(Callback(follows, style, inner))
        else:
            style = rng.choice(["never", "never", "early future", "early future", "wait"])
            body.append(Sum(next(numbers), style, rng.random() < 0.25))
    return body


def execute(body, rank, delays, elements, tensors):
    futures = []
    for step in body:
        time.sleep(delays.choice([0, 0, 0, delays.random() / 500]))
        if isinstance(step, Sum):
            tensor = tensors[step.number] = torch.full((elements,), step.number << (16 * rank))
            listed = [tensor, tensor if step.twice else torch.zeros_like(tensor)]
            work = dist.group.WORLD.allreduce_coalesced(listed)
            if step.style == "wait":
                work.wait()
            future = work.get_future() if step.style == "early future" else None
            futures.append(work.get_future if future is None else lambda future=future: future)
            continue
        after = [futures[index]() for index in step.follows]
        future = torch.futures.collect_all(after) if step.style == "collect_all" else after[0]
        add = future.add_done_callback if step.style == "add_done_callback" else future.then
        derived = add(lambda _, step=step: execute(step.body, rank, delays, elements, tensors))
        futures.append(lambda derived=derived: derived)


@on_ranks(3, over=TRANSPORTS)
def test_random_programs_match_the_oracle(job):
    for seed in range(40):
        rng, numbers, tensors = random.Random(seed), iter(range(1, 1 << 15)), {}
        program, elements = random_body(rng, numbers, 14, 2), rng.choice([1, 1, 300, 5000])
        execute(program, job.rank, random.Random(f"{seed}/{job.rank}"), elements, tensors)
        dist.barrier()  # It comes after all that the callbacks issue.
        got = {number: tensor.unique().tolist() for number, tensor in tensors.items()}
        want = {number: [number * 0x1_0001_0001] for number in range(1, next(numbers))}
        assert got == want, f"seed {seed}"


@pytest.mark.parametrize("source", ["other group", "own future"])
@on_ranks(2)
def test_a_callback_that_has_no_place_never_swaps_silently(job, source):
    other, own, called, works = dist.new_group(), torch.ones(1), torch.full((1,), 100.0), []
    future = torch.futures.Future()
    if job.rank == 1:
        job.expect("added")
    if source == "other group":
        future = dist.barrier(other, async_op=True).get_future()
    if job.rank == 1:  # Here the callback runs at once, and on rank 0 after the other collective.
        future.set_result(None) if source == "own future" else future.wait()
    done = future.then(lambda _: works.append(dist.all_reduce(called, async_op=True)))
    with pytest.raises(dist.DistBackendError, match=r"mismatch.*from a callback"):  # noqa: PT012
        work = dist.all_reduce(own, async_op=True)
        job.announce("added")
        work.wait()
    if job.rank == 0 and source == "own future":
        future.set_result(None)
    eventually(done.done)
    assert (own.item(), called.item()) == (1, 100)


@on_ranks(2)
def test_callbacks_keep_their_order_whichever_call_gave_the_future(job):
    if job.rank == 1:
        job.expect("added")
    work, tensors = dist.barrier(async_op=True), [torch.full((1,), 10.0**i) for i in range(3)]
    first, second = work.get_future(), work.get_future()
    for future, tensor in zip((first, second, first), tensors, strict=True):
        future.then(lambda _, tensor=tensor: dist.all_reduce(tensor))
    job.announce("added")
    dist.barrier()
    assert torch.cat(tensors).tolist() == [2, 20, 200]
