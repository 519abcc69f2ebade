"""lccl.all_reduce and the DDP hook, against sums that one process takes in float64."""

import copy
import math
import pickle

import pytest
import torch
import torch._dynamo  # DDP imports it on first use: better once than in every rank.
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import lccl
from models import assert_same_weights, fit, network, replicated
from ranks import assert_usable, blaming, on_ranks, run_ranks


def with_hook(model, state=None):
    model.register_comm_hook(state or lccl.Int8State(), lccl.int8_hook)
    return model


@on_ranks(2)
def test_it_is_exact_on_one_host_and_returns_what_torch_does(job):
    for compress in (None, "int8"):
        tensor = torch.tensor([1000.0, 0.25]) * (job.rank + 1)
        assert lccl.all_reduce(tensor, compress=compress) is None
        assert tensor.tolist() == [3000, 0.75]
        work = lccl.all_reduce(tensor, op=dist.ReduceOp.AVG, async_op=True, compress=compress)
        assert work.get_future().wait()[0].tolist() == [3000, 0.75]
        pair = torch.tensor([1 + 2j])
        lccl.all_reduce(pair, group=dist.group.WORLD, compress=compress)
        assert pair.tolist() == [2 + 4j]
    alone = dist.new_group([0])
    if job.rank == 1:
        with pytest.warns(UserWarning, match="does not belong"):
            assert lccl.all_reduce(tensor, group=alone, compress="int8") is None


def values_of(rank, dtype):
    values = torch.randn(40, 70, generator=torch.Generator().manual_seed(rank)).to(dtype)
    values[rank, :3] = torch.tensor([math.nan, math.inf, -math.inf])
    return values


@pytest.mark.parametrize("hosts", [2, 3])
def test_every_dtype_and_layout_gets_the_same_bits_within_the_bound(hosts):
    def body(job):
        for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
            parts = [values_of(rank, dtype).double() for rank in range(hosts)]
            want = sum(parts)
            scales = [part.nan_to_num(0, 0, 0).abs().max() for part in [*parts, want]]
            bound = float(sum(scales if hosts > 2 else scales[:-1])) / 250

            flat = values_of(job.rank, dtype)
            backing = torch.zeros(70, 80, dtype=dtype)
            strided = backing.t()[::2].copy_(flat)
            lccl.all_reduce(flat, compress="int8")
            lccl.all_reduce(strided, async_op=True, compress="int8").wait()
            rounding = torch.finfo(dtype).eps
            assert_close(flat.double(), want, atol=bound, rtol=rounding, equal_nan=True)
            assert (flat - want).nan_to_num(0).abs().mean() > 0.004, "it was not compressed"
            first = flat.clone()
            dist.broadcast(first, 0)
            for got in (flat, strided.contiguous()):
                assert torch.equal(got.view(torch.uint8), first.view(torch.uint8))
            assert not backing.t()[1::2].any()

        with pytest.raises(dist.DistBackendError, match=r"mismatch.*int8"):
            lccl.all_reduce(flat, compress="int8" if job.rank == 0 else None)

    run_ranks(body, hosts, transport="tcp")


class Constant(nn.Module):
    """Its gradients are always the same. Each parameter's last is too small for one step."""

    SMALL = (1 / 16, 2 / 16, 3 / 16)

    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(2) for _ in self.SMALL)

    def forward(self, _):
        # The gradients come in another order than the parameters', so DDP rebuilds its buckets.
        return sum(self.weights[i] @ torch.tensor([126, self.SMALL[i]]) for i in (1, 2, 0))


@pytest.mark.parametrize("bucket_bytes", [8, 1000])
@on_ranks(2, over=["tcp"])
def test_the_hook_loses_nothing_to_new_buckets_or_a_checkpoint(job, bucket_bytes):
    arrived, state = torch.zeros(3), lccl.Int8State()
    for steps in (2, 1, 13):
        model = with_hook(replicated(Constant(), bucket_cap_mb=bucket_bytes / 2**20), state)
        for _ in range(steps):
            model.zero_grad()
            model(None).backward()
            arrived += torch.stack([weight.grad[1] for weight in model.parameters()])
        state = pickle.loads(pickle.dumps(state))
    assert_close(arrived, torch.tensor([1.0, 2, 3]))
    # A whole number has been sent, so nothing is left over unless some was misplaced on the way.
    for residual in state.__getstate__()["residuals"].values():
        assert_close(residual, torch.zeros(2))


@on_ranks(1)
def test_bad_calls_are_refused(job):
    floats = torch.ones(2)
    for tensor, options, error, cause in [
        (floats, {"compress": "int4"}, ValueError, "compress must be 'int8' or None"),
        ([1.0], {}, TypeError, "must be a Tensor"),
        (floats.long(), {}, ValueError, "cannot compress int64"),
        (floats.to_sparse(), {}, ValueError, "only a dense tensor"),
        (floats, {"op": dist.ReduceOp.MAX}, ValueError, "cannot compress with MAX"),
        (floats, {"group": dist.new_group(backend="gloo")}, ValueError, "gloo, not lccl"),
    ]:
        with pytest.raises(error, match=cause):
            lccl.all_reduce(tensor, **{"compress": "int8", **options})
    with pytest.raises(TypeError, match=r"needs an lccl\.Int8State, not NoneType"):
        lccl.int8_hook(None, None)
    assert_usable()


@pytest.mark.parametrize("option", ["gradient_as_bucket_view", "static_graph"])
@on_ranks(3, exits=True)
def test_the_hook_trains_as_ddp_does_on_one_host(job, option):
    model = with_hook(replicated(network(), **{option: True}))
    assert_same_weights(fit(model, [job.rank]), fit(network(), range(3)))


@on_ranks(2)
def test_the_hook_takes_sparse_gradients_and_a_wrapper(job):
    def doubling(state, bucket):
        return lccl.int8_hook(state, bucket).then(lambda done: done.value() * 2)

    model = DistributedDataParallel(
        nn.Sequential(nn.Embedding(2, 1, sparse=True), nn.Linear(1, 1)), init_sync=False
    )
    nn.init.ones_(model.module[1].weight)
    model.register_comm_hook(lccl.Int8State(), doubling)
    model(torch.tensor([job.rank])).sum().backward()
    assert model.module[0].weight.grad.to_dense().tolist() == [[1], [1]]
    assert model.module[1].bias.grad.tolist() == [2]


@on_ranks(2, lost=[1])
def test_the_hook_reports_a_lost_rank(job):
    model = fit(with_hook(replicated(network())), [job.rank])
    job.kill(1)
    with blaming(1, RuntimeError):
        fit(model, [job.rank])


@on_ranks(1)
def test_a_saved_state_does_not_take_the_default_group_for_another(job):
    group = dist.new_group([0])
    state = pickle.loads(pickle.dumps(lccl.Int8State(group)))
    with pytest.raises(ValueError, match="set its process_group"):
        lccl.int8_hook(copy.deepcopy(state), None)
    state.process_group = group
    fit(with_hook(replicated(network(), process_group=group), state), [0])
    assert copy.deepcopy(lccl.Int8State(dist.group.WORLD)).process_group is None
