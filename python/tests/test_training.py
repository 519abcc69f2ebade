"""torch's own training tools on lccl, each against the same training done by one process.

Most tests have three ranks, which divide none of the model's sizes.
"""

import contextlib
import functools

import pytest
import torch
import torch._dynamo  # Optimizers import it on first use: better once than in every rank.
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as checkpoint
import torch.distributed.nn.functional as differentiable
import torch.nn.functional as F
from torch import nn
from torch.distributed import pipelining
from torch.distributed.algorithms.ddp_comm_hooks import ddp_zero_hook, default_hooks, powerSGD_hook
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.data import DataLoader, DistributedSampler

import training_checks
from models import (
    FEATURES,
    ROWS,
    SGD,
    assert_same_gradients,
    assert_same_weights,
    fit,
    gathered,
    loss_on,
    network,
    replicated,
    rows_of,
    sharded,
)
from ranks import PATIENCE, on_ranks


def tensor_parallel(model, mesh):
    return parallelize_module(model, mesh, {"*.0": ColwiseParallel(), "*.2": RowwiseParallel()})


@pytest.mark.parametrize("option", ["broadcast_buffers", "gradient_as_bucket_view", "static_graph"])
@on_ranks(3)
def test_ddp_starts_from_rank_0_and_trains(job, option):
    model = replicated(network(seed=job.rank), **{option: True})
    assert_same_weights(fit(model, [job.rank]), fit(network(), range(3)))


@on_ranks(3)
def test_ddp_with_buckets_larger_than_the_staging_memory(job):
    model, reference = DistributedDataParallel(network(1, 250_007)), network(1, 250_007)
    loss_on(model, rows_of(job.rank, 0)).backward()
    loss_on(reference, torch.cat([rows_of(rank, 0) for rank in range(3)])).backward()
    assert_same_gradients(model, reference)


@on_ranks(3)
def test_ddp_with_layers_that_some_or_all_ranks_skip(job):
    class Prefix(nn.Sequential):
        def forward(self, rows, depth):
            return nn.Sequential(*list(self)[:depth])(rows)

    model = replicated(Prefix(*network(4)), find_unused_parameters=True)
    reference = Prefix(*network(4))
    loss_on(functools.partial(model, depth=1 + job.rank), rows_of(job.rank, 0)).backward()
    for rank in range(3):
        (loss_on(functools.partial(reference, depth=1 + rank), rows_of(rank, 0)) / 3).backward()
    assert_same_gradients(model, reference)


@on_ranks(3)
def test_ddp_accumulating_gradients(job):
    model, reference = replicated(network()), network()
    for step, context in enumerate([model.no_sync, contextlib.nullcontext] * 2):
        with context():
            loss_on(model, rows_of(job.rank, step)).backward()
        loss_on(reference, torch.cat([rows_of(rank, step) for rank in range(3)])).backward()
    assert_same_gradients(model, reference)


@on_ranks(3)
def test_ddp_joins_ranks_that_run_out_of_data(job):
    model, reference, batches = replicated(network()), network(), [3, 5, 1]
    with model.join(divide_by_initial_world_size=False):
        fit(model, [job.rank], range(batches[job.rank]))
    optimizer = torch.optim.SGD(reference.parameters(), **SGD)
    for step in range(5):
        fit(reference, [rank for rank in range(3) if step < batches[rank]], [step], optimizer)
    assert_same_weights(model, reference)


@pytest.mark.parametrize(("name", "dtype"), [("fp16", torch.half), ("bf16", torch.bfloat16)])
@on_ranks(3, over=["shm", "tcp"])
def test_ddp_compressing_gradients_to_16_bits(job, name, dtype):
    model, reference = replicated(network()), network()

    def hook(state, bucket):  # DDP refuses a hook named after bfloat16 where there is no GPU.
        return getattr(default_hooks, f"{name}_compress_hook")(state, bucket)

    model.register_comm_hook(None, hook)
    for step in range(3):  # DDP settles on its buckets after the first.
        model.zero_grad()
        loss_on(model, rows_of(job.rank, step)).backward()

    weights = list(reference.parameters())
    parts = [torch.autograd.grad(loss_on(reference, rows_of(r, 2)), weights) for r in range(3)]
    for weight, *terms in zip(model.parameters(), *parts, strict=True):
        a, b, c = ((term.to(dtype) / 3).float() for term in terms)
        assert torch.equal(weight.grad, (a + b + c).to(dtype).float())


@pytest.mark.parametrize("bucket_cap_mb", [25, 1 / 1024], ids=["one bucket", "several"])
@on_ranks(3, over=["shm", "tcp"])
def test_ddp_with_powersgd(job, bucket_cap_mb):
    # Three rows in all give gradients of matrix rank 3 at most, which PowerSGD then keeps whole.
    one_row = functools.partial(rows_of, count=1)
    model = replicated(network(hidden=50), bucket_cap_mb=bucket_cap_mb)
    state = powerSGD_hook.PowerSGDState(None, 3, start_powerSGD_iter=2, min_compression_rate=1)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    fit(model, [job.rank], range(7), data=one_row)
    assert (len(state.p_memory_dict) > 1) == (bucket_cap_mb < 1)
    reference = fit(network(hidden=50), range(3), range(7), data=one_row)
    assert_same_weights(model, reference, rtol=0, atol=1e-4)


@on_ranks(3)
def test_ddp_with_sparse_gradients(job):
    def table(sparse):
        torch.manual_seed(0)
        return nn.Embedding(20, FEATURES, sparse=sparse)

    words = [torch.tensor(words) for words in ([7, 7, 19], [0], [3, 7, 0, 3, 11])]
    model, reference = replicated(table(sparse=True)), table(sparse=False)
    for _ in range(2):
        model.zero_grad()
        model(words[job.rank]).sin().sum().backward()
    (reference(torch.cat(words)).sin().sum() / 3).backward()
    gradient = model.module.weight.grad
    assert gradient.coalesce().indices().tolist() == [[0, 3, 7, 11, 19]]
    assert_close(gradient.to_dense(), reference.weight.grad)


@on_ranks(2)
def test_ddp_with_loader_workers_forked_during_a_collective(job):
    data = rows_of(0, 0, count=24)
    sampler = DistributedSampler(data, shuffle=False)
    forked = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": PATIENCE}
    loader = DataLoader(data, 4, sampler=sampler, **forked)
    model, reference = replicated(network()), network()
    for _ in range(2):
        count = torch.ones(1 << 20)
        counting = dist.all_reduce(count, async_op=True)
        fit(model, [job.rank], loader, data=lambda _, batch: batch)
        counting.wait()
        assert count.eq(2).all()
        fit(reference, [0], data.split(8), data=lambda _, batch: batch)
    assert_same_weights(model, reference)


@on_ranks(3)
def test_zero_shards_the_optimizer_and_gathers_its_state(job):
    model, reference = replicated(network()), network()
    zero = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, **SGD)
    whole = torch.optim.SGD(reference.parameters(), **SGD)
    fit(model, [job.rank], optimizer=zero)
    assert_same_weights(model, fit(reference, range(3), optimizer=whole))
    zero.consolidate_state_dict(to=2)
    if job.rank == 2:
        assert_close(zero.state_dict()["state"], whole.state_dict()["state"])


@on_ranks(3)
def test_zero_steps_during_the_backward_pass(job):
    model = replicated(network())
    zero = ZeroRedundancyOptimizer(
        model.parameters(), torch.optim.SGD, overlap_with_ddp=True, **SGD
    )
    hook = ddp_zero_hook.hook_with_zero_step(default_hooks.allreduce_hook, model, zero)
    model.register_comm_hook(None, hook)
    for step in range(5):
        model.zero_grad()
        loss_on(model, rows_of(job.rank, step)).backward()
    # ZeRO updates nothing until DDP has rebuilt its buckets and ZeRO has seen them.
    assert_same_weights(model, fit(network(), range(3), range(2, 5)))


@pytest.mark.parametrize("norm", [2, torch.inf])
@on_ranks(3)
def test_fsdp2_with_clipped_gradients(job, norm):
    def clipping(model):
        def clip(*_):
            assert gathered(nn.utils.clip_grad_norm_(model.parameters(), 0.01, norm)) > 0.01

        optimizer = torch.optim.SGD(model.parameters(), **SGD)
        optimizer.register_step_pre_hook(clip)
        return optimizer

    model, reference = sharded(network()), network()
    fit(model, [job.rank], optimizer=clipping(model))
    fit(reference, range(3), optimizer=clipping(reference))
    assert_same_weights(model, reference)
    assert_same_gradients(model, reference)


@on_ranks(3)
def test_fsdp2_in_bfloat16(job):
    model = sharded(network(), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    model(rows_of(job.rank, 0)).sum().backward()

    reference = network().bfloat16()
    weights = list(reference.parameters())
    outputs = [reference(rows_of(rank, 0).bfloat16()).sum() for rank in range(3)]
    parts = [torch.autograd.grad(output, weights) for output in outputs]
    for weight, *terms in zip(model.parameters(), *parts, strict=True):
        mean = torch.stack(terms).float().mean(0)
        assert_close(weight.grad.full_tensor(), mean, rtol=2**-7, atol=1e-6)


@on_ranks(3)
def test_fsdp2_with_a_divisor_of_its_own(job):
    model, reference = sharded(network()), network()
    for layer in model:
        layer.set_gradient_divide_factor(7)
    loss_on(model, rows_of(job.rank, 0)).backward()
    (sum(loss_on(reference, rows_of(rank, 0)) for rank in range(3)) / 7).backward()
    assert_same_gradients(model, reference)


@on_ranks(3)
def test_fsdp2_resumes_from_a_checkpoint(job):
    def start(seed):
        model = sharded(network(seed=seed))
        return model, torch.optim.SGD(model.parameters(), **SGD)

    def state_of(model, optimizer):
        return dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))

    model, optimizer = start(seed=0)
    fit(model, [job.rank], [0, 1], optimizer)
    checkpoint.save(state_of(model, optimizer), checkpoint_id=job.folder / "checkpoint")

    model, optimizer = start(seed=1)
    state = state_of(model, optimizer)
    checkpoint.load(state, checkpoint_id=job.folder / "checkpoint")
    set_state_dict(model, optimizer, **{f"{key}_state_dict": state[key] for key in state})
    assert_same_weights(fit(model, [job.rank], [2, 3], optimizer), fit(network(), range(3)))


@on_ranks(3)
def test_tensor_parallel(job):
    model = tensor_parallel(network(hidden=12), init_device_mesh("cpu", (3,)))
    assert model[0][0].weight.to_local().shape == (4, FEATURES)
    assert_same_weights(fit(model, [0]), fit(network(hidden=12), [0]))


@pytest.mark.parametrize("inner", ["tensor parallel", "sharded"])
@on_ranks(4)
def test_a_two_dimensional_mesh(job, inner):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    if inner == "sharded":
        model, ranks, mine = sharded(network(hidden=12), mesh), range(4), job.rank
    else:
        model = sharded(tensor_parallel(network(hidden=12), mesh["inner"]), mesh["outer"])
        ranks, mine = range(2), mesh["outer"].get_local_rank()
    assert_same_weights(fit(model, [mine]), fit(network(hidden=12), ranks))


@on_ranks(3)
def test_dtensor_moves_between_placements(job):
    mesh = init_device_mesh("cpu", (3,))
    terms = torch.stack([rows_of(rank, 0, count=7) for rank in range(3)])
    sources = [
        (distribute_tensor(terms[job.rank].clone(), mesh, [Shard(0)]), terms[0]),
        (distribute_tensor(terms[job.rank].clone(), mesh, [Shard(1)]), terms[0]),
        (DTensor.from_local(terms[job.rank], mesh, [Partial("sum")]), terms.sum(0)),
        (DTensor.from_local(terms[job.rank], mesh, [Partial("avg")]), terms.mean(0)),
        (DTensor.from_local(terms[job.rank], mesh, [Partial("min")]), terms.amin(0)),
    ]
    for source, whole in sources:
        assert_close(source.redistribute(mesh, [Replicate()]).to_local(), whole)
        for dim in (0, 1):
            part = source.redistribute(mesh, [Shard(dim)]).to_local()
            assert_close(part, whole.chunk(3, dim)[job.rank])


@pytest.mark.parametrize(("schedule", "each"), [("GPipe", 1), ("1F1B", 1), ("Interleaved1F1B", 2)])
@on_ranks(3)
def test_pipelines(job, schedule, each):
    model, mine = network(3 * each), range(job.rank, 3 * each, 3)
    stages = [pipelining.PipelineStage(model[i], i, len(model), torch.device("cpu")) for i in mine]
    pipeline = getattr(pipelining, f"Schedule{schedule}")(
        stages if each > 1 else stages[0], n_microbatches=ROWS, loss_fn=F.mse_loss
    )
    optimizer = torch.optim.SGD(model.parameters(), **SGD)
    for step in range(4):
        rows = rows_of(0, step)
        optimizer.zero_grad()
        pipeline.step(*[rows][job.rank :], target=rows.flip(1) if job.rank == 2 else None)
        optimizer.step()
    reference = fit(network(3 * each), [0])
    for i in mine:
        assert_same_weights(model[i], reference[i])


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@on_ranks(3)
def test_functional_collectives(job, compiled):
    world = dist.group.WORLD
    all_gather = getattr(functional, "all_gather_single", None) or functional.all_gather_tensor
    scatter = getattr(functional, "reduce_scatter_single", None) or functional.reduce_scatter_tensor

    def exchange(rows):
        copied = functional.broadcast(rows, 2, world)
        swapped = functional.all_to_all_single(rows, None, None, world)
        means = scatter(rows, "avg", 0, world)
        largest = functional.all_reduce(rows, "max", world)
        return all_gather(means, 0, world) + 1, largest + 1, swapped + 1, copied + 1

    if compiled:
        exchange = torch.compile(exchange, backend="aot_eager", fullgraph=True)
    for step in range(2):
        rows = torch.stack([rows_of(rank, step) for rank in range(3)])
        swapped = rows.chunk(3, 1)[job.rank].flatten(0, 1)
        expected = rows.mean(0) + 1, rows.amax(0) + 1, swapped + 1, rows[2] + 1
        assert_close(exchange(rows[job.rank].clone()), expected)


@pytest.mark.filterwarnings("ignore:.*all_to_all_single.*deprecated")
@on_ranks(3)
def test_experts_get_tokens_and_gradients_through_all_to_all(job):
    counts = [[2, 0, 5], [0, 0, 1], [4, 3, 2]]  # From each rank, to each rank's expert.
    outgoing, incoming = counts[job.rank], [row[job.rank] for row in counts]
    tokens = [rows_of(rank, 0, sum(counts[rank])).requires_grad_() for rank in range(3)]

    def route(rows, sent, received):
        space = torch.empty(sum(received), FEATURES)
        return differentiable.all_to_all_single(space, rows, received, sent)

    expert, mine = network()[job.rank], tokens[job.rank].detach().requires_grad_()
    answers = route(expert(route(mine, outgoing, incoming)), incoming, outgoing)
    answers.exp().sum().backward()

    experts = network()
    expected = [
        torch.cat([layer(part) for layer, part in zip(experts, rows.split(sizes), strict=True)])
        for rows, sizes in zip(tokens, counts, strict=True)
    ]
    torch.cat(expected).exp().sum().backward()
    assert_close(answers, expected[job.rank])
    assert_close(mine.grad, tokens[job.rank].grad)
    assert_same_gradients(expert, experts[job.rank])


@on_ranks(2, init=False)
def test_the_checks_for_gpus_pass_on_the_cpu_in_a_group_that_lists_cuda(job):
    job.init("cpu:lccl,cuda:lccl")
    for check in training_checks.DDP + training_checks.FSDP2:
        check(torch.device("cpu"))
    assert not torch.cuda.is_initialized()
