// The kernel that follows an operation, and keeps the program from using what a failure has left.

DEVICE void fill(const Fill &f, Team team) {
  const u32 word = f.byte * 0x01010101u;
  const Vector<u32> pack = {{word, word, word, word}};
  const u64 head = least<u64>(-f.to % sizeof pack, f.size), tail = (f.size - head) % sizeof pack;
  const u64 end = f.size - tail;
  ROLLED for (u64 at = head + team.member * sizeof pack; at < end; at += team.size * sizeof pack) {
    *memory<Vector<u32>>(f.to + at) = pack;
  }
  ROLLED for (u64 i = team.member; i < head + tail; i += team.size) {
    *memory<u8>(f.to + (i < head ? i : end + i - head)) = f.byte;
  }
}

// has_failed waits for the host's word on the operation.
DEVICE bool has_failed(const Latch &g) {
  if (g.reached != 0) store_release(memory<u64>(g.reached), u64(1));
  if (g.word == 0) return true;
  const u64 awaited = is_set(g.stop) || !checks_hold(g) ? kFailed : g.value;
  u64 word;
  ROLLED while ((word = load_acquire(memory<u64>(g.word))) < awaited) relax();
  return word >= kFailed;
}

// Its grid is one block.
KERNEL(lccl_latch, LatchArgument, 1) {
  const Latch &g = argument.latch;
  if (__syncthreads_or(threadIdx.x == 0 && has_failed(g))) {
    ROLLED for (u64 i = 0; i < argument.used; i++) fill(argument.fills[i], whole_grid());
    __syncthreads();
  }
  if (threadIdx.x == 0 && g.count != 0) add_release(memory<u64>(g.count), 1);
}
