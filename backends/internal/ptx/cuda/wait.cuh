// Waiting for other ranks, and for the host.

// A look at host memory crosses the bus, and takes as long as several polls.
constexpr u32 kPollsPerLook = 64;

enum class Waited { kArrived, kGaveUp, kExpired };

// is_set reads a stop flag, of which there may be none.
DEVICE bool is_set(u64 flag) { return flag != 0 && load_relaxed(memory<u32>(flag)) != 0; }

// wait_until spins until *word is at least value, give_up() holds, or timeout nanoseconds pass.
template <class GiveUp>
DEVICE Waited wait_until(const u64 *word, u64 value, u64 timeout, GiveUp give_up) {
  u64 start = 0;
  bool expired = false;
  ROLLED for (u32 polls = 1; load_acquire(word) < value; polls++) {
    // A poll follows the look at the clock: the thread may have been preempted for long.
    if (expired) return Waited::kExpired;
    if (polls % kPollsPerLook == 0) {
      if (give_up()) return Waited::kGaveUp;
      const u64 now = nanoseconds();
      if (start == 0 || now < start) start = now;  // the driver can set the clock back
      expired = now - start >= timeout;
    }
    relax();
  }
  return Waited::kArrived;
}

// hold keeps a kernel that has failed on its stream, until the host has heard of the failure.
DEVICE void hold(u64 release) {
  if (release == 0) return;
  ROLLED while (load_acquire(memory<u64>(release)) == 0) relax();
}
