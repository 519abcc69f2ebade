"""Outputs that share memory, lazy views, and what else ranks must agree on."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from ranks import TRANSPORTS, assert_usable, on_ranks


@pytest.mark.parametrize("count", [5, 5000, 1 << 20])
@on_ranks(2, over=TRANSPORTS[:2])
def test_shared_elements_are_reduced_once(job, count):
    want = torch.arange(count) * 3
    for reduce in (
        lambda t: dist.group.WORLD.allreduce_coalesced([t, torch.ones(9), t, t[1:]]).wait(),
        lambda t: dist.all_reduce(t.unfold(0, 2, 1)),
    ):
        tensor = torch.arange(count) * (job.rank + 1)
        reduce(tensor)
        assert torch.equal(tensor, want)


@on_ranks(2)
def test_outputs_that_cannot_all_be_right_are_refused(job):
    mine, pairs = torch.full((4,), job.rank + 1.0), torch.ones(4, dtype=torch.complex64)
    for call in (
        lambda: dist.all_gather([torch.zeros(4)] * 2, mine),
        lambda: dist.group.WORLD.allreduce_coalesced([pairs, torch.view_as_real(pairs)]),
        lambda: dist.group.WORLD.broadcast([mine[1:], mine[:3]]),
    ):
        with pytest.raises(ValueError, match="share"):
            call()
    assert_usable()


def negated(value):
    view = torch.full((4,), -1j * value).conj().imag
    assert view.is_neg()
    return view


@on_ranks(2)
def test_a_lazy_view_is_read_right_and_refused_as_an_output(job):
    world, peer, plain = dist.group.WORLD, 1 - job.rank, torch.ones(4)
    conjugated = torch.ones(4, dtype=torch.complex64).conj()
    for call in (
        lambda: dist.all_reduce(negated(1)),
        lambda: world.allreduce([conjugated]),
        lambda: world.allreduce_coalesced([plain, negated(1)]),
        lambda: dist.broadcast(negated(1), peer),
        lambda: dist.reduce(negated(1), job.rank),
        lambda: dist.recv(negated(1), peer),
        lambda: dist.recv(negated(1)),
        lambda: dist.all_gather([plain, negated(1)], plain),
        lambda: dist.all_gather_into_tensor(negated(1), plain[:2]),
        lambda: dist.reduce_scatter(negated(1), [plain, plain]),
        lambda: dist.reduce_scatter_tensor(negated(1), torch.ones(8)),
        lambda: dist.scatter(negated(1), src=peer),
        lambda: dist.all_to_all([negated(1), plain.clone()], [plain, plain]),
        lambda: dist.all_to_all_single(negated(1), plain),
    ):
        with pytest.raises(ValueError, match="resolve_neg"):
            call()

    for group in (None, dist.new_group(backend="gloo")):
        gathered = torch.zeros(8)
        dist.all_gather_into_tensor(gathered, negated(job.rank + 1), group=group)
        assert gathered.tolist() == [1.0] * 4 + [2.0] * 4
    tensor = negated(7) if job.rank == 0 else torch.zeros(4)
    dist.broadcast(tensor, 0)
    assert tensor.tolist() == [7.0] * 4


@pytest.mark.parametrize("shapes", [[(2, 6), (6, 2)], [(12,), (12, 1)]])
@on_ranks(2)
def test_sparse_tensors_of_different_shapes_are_a_mismatch(job, shapes):
    with pytest.raises(dist.DistBackendError, match="mismatch"):
        dist.all_reduce(torch.ones(shapes[job.rank]).to_sparse())


@on_ranks(4)
def test_ranks_that_name_different_members_are_not_connected(job):
    if job.rank in (0, 3):  # They are ranks 0 and 1 of groups that torch gives one name.
        with pytest.raises(dist.DistBackendError, match="name different members"):
            dist.new_group([0, 1] if job.rank == 0 else [2, 3], timeout=timedelta(seconds=30))
