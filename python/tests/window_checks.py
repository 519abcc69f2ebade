"""What windows must do on any device. Each check runs on every rank of a group."""

import torch
import torch.distributed as dist

import lccl


def drawn(seed, *shape, dtype=torch.float32):
    """Return numbers that any rank can work out, on the CPU."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(1, 100, shape, generator=generator).to(dtype)


def assert_holds(got, want):
    assert got.dtype == want.dtype
    assert torch.equal(got.cpu(), want)


def make(shape, dtype, device, group, registered, signals=1):
    if registered:
        tensor = torch.zeros(shape, dtype=dtype, device=device)
        return lccl.Window.register(tensor, group=group, signals=signals)
    return lccl.Window(shape, dtype=dtype, device=device, group=group, signals=signals)


def check_puts_and_gets(device, group, registered, dtype, width):
    rank, size = dist.get_rank(group), dist.get_world_size(group)

    def table_of(owner):
        rows = [drawn(size * sender + owner, width, dtype=dtype) for sender in range(size)]
        return torch.stack([torch.zeros(width, dtype=dtype), *rows])

    with make((1 + size, width), dtype, device, group, registered) as window:
        for peer in range(size):
            row = table_of(peer)[1 + rank].to(device)
            window.put(row, peer, (1 + rank) * width)
            row.zero_()
        window.barrier()
        assert_holds(window.tensor, table_of(rank))
        for peer in range(size):
            tail = torch.empty(size * width + 1, dtype=dtype, device=device)
            assert_holds(window.get(tail, peer, width - 1), table_of(peer).flatten()[width - 1 :])
            view = window.view(peer)
            if view is not None or peer == rank:
                assert_holds(view, table_of(peer))
    assert_holds(window.tensor, table_of(rank))


def check_strides(device, group):
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    with lccl.Window((5, 3), device=device, group=group) as window:
        window.put(drawn(rank, 3, 5).to(device).T, (rank + 1) % size)
        window.barrier()
        assert_holds(window.tensor, drawn((rank - 1) % size, 3, 5).T)
        spaced = torch.zeros(15, 2, device=device)
        window.get(spaced[:, 1], (rank + 1) % size)
        assert_holds(spaced, torch.stack([torch.zeros(15), drawn(rank, 3, 5).T.flatten()], 1))


def check_signals(device, group, registered, adds, rounds=6):
    """Data go round a ring, with nothing but signals to say when a slot is full or empty."""
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    after, before, full, empty, total = (rank + 1) % size, (rank - 1) % size, 0, 1, 2
    with make(3001, torch.int32, device, group, registered, signals=3) as window:
        for step in range(1, rounds + 1):
            data = drawn(step * size + rank, 3001, dtype=torch.int32).to(device)
            window.wait_signal(empty, value=step - 1, peer=after)
            if step % 2:
                window.put(data, after, signal=full, value=step << 40, op="set")
            else:
                window.put(data, after)
                window.fence()
                window.signal(after, full, value=step << 40, op="set")
            window.wait_signal(full, value=step << 40, peer=before)
            assert_holds(window.tensor, drawn(step * size + before, 3001, dtype=torch.int32))
            window.signal(before, empty, value=step, op="set")
        if not adds:
            return

        window.barrier()
        window.put(torch.full((1,), -rank, dtype=torch.int32, device=device), 0, rank)
        window.quiet()
        window.signal(0, total, value=1 << rank)
        if rank == 0:
            window.wait_signal(total, value=(1 << size) - 1)
            assert_holds(window.tensor[:size], -torch.arange(size, dtype=torch.int32))


def check_collectives(device, group):
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    with lccl.Window(70_001, device=device, group=group) as window:
        window.tensor.copy_(drawn(rank, 70_001))
        dist.all_reduce(window.tensor[1:], group=group)
        assert_holds(window.tensor[1:], sum(drawn(each, 70_001) for each in range(size))[1:])
        assert_holds(window.tensor[:1], drawn(rank, 70_001)[:1])


def check_permute(device, group):
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    # Each lists the source of every rank: a shift, a fan-out, itself, and nothing at all.
    shift, fan = [(each - 1) % size for each in range(size)], [None] + [0] * (size - 1)
    for number, sources in enumerate([shift, fan, list(range(size)), [None] * size]):
        output, mine = torch.zeros(2, 1500, device=device), drawn(rank, 2, 1500).to(device)
        targets = [each for each in range(size) if sources[each] == rank]
        ends = {"source": sources[rank], "targets": targets, "group": group}
        if number % 2:
            lccl.permute(output, mine, **ends, async_op=True).wait()
        else:
            assert lccl.permute(output, mine, **ends) is None
        alone = sources[rank] is None
        assert_holds(output, torch.zeros(2, 1500) if alone else drawn(sources[rank], 2, 1500))
    lccl.permute(mine, mine, source=shift[rank], targets=[(rank + 1) % size], group=group)
    assert_holds(mine, drawn(shift[rank], 2, 1500))


def check_windows(device, group=None, *, adds=True):
    """Run every check. GPUs cannot add to a signal over PCIe."""
    for registers in (False, True):
        for dtype, width in [(torch.uint8, 3), (torch.bfloat16, 1027), (torch.float64, 40_001)]:
            check_puts_and_gets(device, group, registers, dtype, width)
        check_signals(device, group, registers, adds)
    check_strides(device, group)
    check_collectives(device, group)
    check_permute(device, group)
