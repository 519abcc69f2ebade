// The kernels that need no other rank's kernel.

DEVICE Team whole_grid() {
  return {u64(blockIdx.x) * blockDim.x + threadIdx.x, u64(gridDim.x) * blockDim.x};
}

// block_stops reads a stop flag once for the whole block.
DEVICE bool block_stops(u64 flag) {
  return flag != 0 && __syncthreads_or(threadIdx.x == 0 && is_set(flag));
}

struct OneTarget {
  u64 address;

  DEVICE u64 base(u32) const { return 0; }

  template <class Pack>
  DEVICE void store(u64 at, const Pack &pack) const {
    *memory<Pack>(address + at) = pack;
  }
};

DEVICE Sources sources_of(const Reduction &a) {
  return {a.from, a.stride, a.factors, a.factor_stride, a.sources, a.dtype, a.op};
}

// Sixteen lanes take more registers than a thread has when two blocks share a multiprocessor.
KERNEL(lccl_reduce_bytes, Reduction, 1) {
  if (block_stops(argument.stop)) return;
  combine_bytes(sources_of(argument), OneTarget{argument.to}, argument.size, whole_grid());
}

KERNEL(lccl_reduce_words, Reduction, 2) {
  if (block_stops(argument.stop)) return;
  combine_words(sources_of(argument), OneTarget{argument.to}, argument.size, whole_grid());
}

KERNEL(lccl_copy, Copy, 2) {
  if (!block_stops(argument.stop)) {
    copy_bytes(argument.to, argument.from, argument.size, whole_grid());
  } else if (threadIdx.x == 0) {
    hold(argument.release);
  }
}

struct Move {
  u64 to, from, size;
};

// is_ordered waits for the host to let a command go.
DEVICE bool is_ordered(const Commands &a, u64 ticket) {
  const u64 stop = a.stop;
  const Waited waited =
      wait_until(memory<u64>(a.ordered), ticket, a.timeout, [stop] { return is_set(stop); });
  if (waited == Waited::kExpired) {
    store_release(memory<u32>(stop), 1u);
    hold(a.release);
  }
  return !is_set(stop);
}

KERNEL(lccl_commands, Commands, 1) {
  const Commands &a = argument;
  u64 *const done = memory<u64>(a.done) + blockIdx.x;
  ROLLED for (u64 ticket = a.first; ticket < a.first + a.count; ticket++) {
    if (__syncthreads_or(threadIdx.x == 0 && !is_ordered(a, ticket))) break;
    const u64 form = a.forms + ticket % a.ring * a.form_size, moves = *memory<u64>(form);
    ROLLED for (u64 i = 0; i < moves; i++) {
      const Move move = memory<Move>(form + sizeof moves)[i];
      copy_bytes(move.to, move.from, move.size, whole_grid());
    }
    __syncthreads();
    if (threadIdx.x == 0) store_release(done, ticket);
  }
  if (threadIdx.x == 0) store_release(done, a.first + a.count - 1);
}

KERNEL(lccl_signal, Signal, 1) {
  if (whole_grid().member != 0 || is_set(argument.stop)) return;
  if (argument.update == kAdd) {
    add_release(memory<u64>(argument.at), argument.value);
  } else {
    store_release(memory<u64>(argument.at), argument.value);
  }
}

KERNEL(lccl_wait, Wait, 1) {
  if (whole_grid().member != 0) return;
  const u64 stop = argument.stop;
  const Waited waited = wait_until(memory<u64>(argument.at), argument.value, argument.timeout,
                                   [stop] { return is_set(stop); });
  if (waited == Waited::kExpired) store_release(memory<u32>(stop), argument.code);
  if (waited != Waited::kArrived) hold(argument.release);
}

KERNEL(lccl_tally, Tally, 1) {
  if (whole_grid().member != 0) return;
  u64 *const count = memory<u64>(argument.count);
  if (argument.allowed == 0) return add_release(count, 1);
  const u64 stop = argument.stop, never = ~u64(0);
  const Waited waited = wait_until(memory<u64>(argument.allowed), increment(count), never,
                                   [stop] { return is_set(stop); });
  if (waited != Waited::kArrived) trap();
}
