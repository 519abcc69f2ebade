// The kernels that let a graph find by itself whether another rank has spoiled an operation.

// mix is the finalizer of SplitMix64: each bit of its input changes half of its output.
DEVICE u64 mix(u64 x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

KERNEL(lccl_stamp, Stamp, 1) {
  if (whole_grid().member != 0) return;
  const u64 token = mix(increment(memory<u64>(argument.count))) | 1;
  Check check = argument.weights;
  check.sum *= load_acquire(memory<u64>(argument.failed)) == 0 ? token : 0;
  check.expected_sum *= token;
  *memory<Check>(argument.at) = check;
}

// term is what the eight bytes at an offset add to a checksum.
DEVICE u64 term(u64 word, u64 offset) { return mix(word + (offset + 1) * 0x9e3779b97f4a7c15); }

KERNEL(lccl_checksum, Checksum, 2) {
  const Team team = whole_grid();
  const u64 data = argument.data, size = argument.size;
  const u64 body = data % 16 == 0 ? size - size % 16 : 0;
  u64 sum = 0;
  ROLLED for (u64 at = team.member * 16; at < body; at += team.size * 16) {
    const Vector<u64> pack = *memory<Vector<u64>>(data + at);
    sum += term(pack.get(0), at) + term(pack.get(1), at + 8);
  }
  ROLLED for (u64 at = body + team.member * 8; at < size; at += team.size * 8) {
    u64 word = 0;
    ROLLED for (u64 i = 0; i < least<u64>(8, size - at); i++) {
      word |= u64(*memory<u8>(data + at + i)) << 8 * i;
    }
    sum += term(word, at);
  }
  if (sum != 0) add_relaxed(memory<u64>(argument.sum), sum);
}

// checks_hold shows the host the first check that does not.
DEVICE bool checks_hold(const Latch &g) {
  ROLLED for (u64 i = 0; i < g.check_count; i++) {
    const Check check = memory<Check>(g.checks)[i];
    if (check.label == check.expected_label && check.sum == check.expected_sum) continue;
    Check *const report = memory<Check>(g.report);
    if (load_acquire(&report->source) == 0) {
      report->label = check.label, report->expected_label = check.expected_label;
      store_release(&report->source, check.source);
    }
    return false;
  }
  return true;
}
