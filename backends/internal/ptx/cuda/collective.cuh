// The collectives among ranks that have mapped each other's staging memory.
//
// Block b of each rank is that rank's end of channel b. Channels share no data and never wait for
// each other. A channel numbers its rounds from 1, across kernels, and in round r each rank
//
//   1. writes to the slots of parity r%2 that it has in the ranks' staging memory;
//   2. posts r, with its fingerprint, in its header of parity r%2 on every rank's board;
//   3. waits until every rank has posted r on its own board, and compares the fingerprints;
//   4. reads the slots and headers of parity r%2 in its own staging memory.
//
// So what crosses a link is a store, which nobody waits for but the release in step 2.
//
// Data are complete when read: a barrier of the block lies between 1 and the release in 2, and
// another between the acquire in 3 and 4. Each slot and header has one writer.
//
// Data are not overwritten while read: the next writes of that parity are in round r+2. Their
// writer has passed step 3 of r+1, so it has acquired every rank's post of r+1, which follows
// that rank's step 4 of r and a barrier. Hence no closing barrier is needed, and every rank
// takes part in every round, even if it has nothing to send.
//
// Ranks that agree on the fingerprint have the same grid, pieces and rounds. If they disagree,
// channel 0, which every grid has, finds out in step 3 of its first round. No channel writes an
// output before its own step 3, and one that waits for a block that does not exist ends with
// channel 0.
//
// A rank whose tensor is in a window skips step 1 of its first round, and posts the place. If all
// posts name that place, every rank's input is ready, and step 4 reduces this rank's share of the
// tensors where they are. A second round tells each rank that the others have done with its own.
// If the places differ, all ranks see that, and begin again with none.
//
// The rounds are counted on the board, and not in the argument, so a graph can replay a kernel.
//
// A channel that fails sees to it that its rank's stop flag is set before the kernel ends. Later
// kernels then write nothing at all, as they could no longer keep the promise made above.

struct alignas(64) Header {
  Fingerprint fingerprint;
  Place place;
  double factor;
  u64 round;
};

// A Board starts a rank's staging memory, as zeros. The slots follow, from kBoardSize.
struct Board {
  Header headers[kMaxChannels][2][kMaxRanks];
  // The rest is the rank's own.
  u64 rounds[kMaxChannels];
  u32 failed;
};
static_assert(sizeof(Board) <= kBoardSize);

DEVICE Board *board_of(const Collective &c, u32 rank) { return memory<Board>(c.staging[rank]); }

DEVICE u32 parity(u64 round) { return round % 2; }

DEVICE Header *header_of(const Collective &c, u32 rank, u64 round, u32 writer) {
  return &board_of(c, rank)->headers[blockIdx.x][parity(round)][writer];
}

// slot_offset is where a writer's slot is in any rank's staging memory.
DEVICE u64 slot_offset(const Collective &c, u64 round, u32 writer) {
  return kBoardSize + ((blockIdx.x * 2 + parity(round)) * c.ranks + writer) * c.slot_size;
}

// fail tells the host of this rank's first failure, in the form that ptx.ReadStop takes apart.
// The board says which is the first, since an exchange in host memory need not be atomic.
DEVICE void fail(const Collective &c, Outcome outcome, u32 peer) {
  if (exchange(&board_of(c, c.rank)->failed, 1) == 0) {
    store_release(memory<u32>(c.stop),
                  outcome | u32(c.captured) << 3 | peer << 4 | u32(c.fingerprint.seq) << 8);
    hold(c.release);
  }
}

enum class Met { kFailed, kApart, kTogether };

// hear is step 3 for one peer.
DEVICE Met hear(const Collective &c, u64 round, Place place, u32 peer) {
  const Header *header = header_of(c, c.rank, round, peer);
  const u64 stop = c.stop;
  const Waited waited =
      wait_until(&header->round, round, c.timeout, [stop] { return is_set(stop); });
  if (waited == Waited::kExpired) fail(c, kTimedOut, peer);
  if (waited != Waited::kArrived) return Met::kFailed;
  const Fingerprint theirs = header->fingerprint, &ours = c.fingerprint;
  const Place there = header->place;
  if ((theirs.seq ^ ours.seq) | (theirs.call ^ ours.call) | (theirs.count ^ ours.count) |
      (theirs.shape ^ ours.shape)) {
    fail(c, kMismatched, peer);
    return Met::kFailed;
  }
  return there.window == place.window && there.offset == place.offset ? Met::kTogether
                                                                      : Met::kApart;
}

// meet is steps 2 and 3. All threads of the block get the same answer.
DEVICE Met meet(const Collective &c, u64 round, bool in_window) {
  const Place place = in_window ? c.place : Place{};
  __syncthreads();
  ROLLED for (u32 peer = threadIdx.x; peer < c.ranks; peer += blockDim.x) {
    Header *header = header_of(c, peer, round, c.rank);
    header->fingerprint = c.fingerprint;
    header->place = place;
    header->factor = c.factor;
    store_release(&header->round, round);
  }
  Met met = Met::kTogether;
  ROLLED for (u32 peer = threadIdx.x; met != Met::kFailed && peer < c.ranks; peer += blockDim.x) {
    met = least(met, hear(c, round, place, peer));
  }
  if (!__syncthreads_or(met != Met::kTogether)) return Met::kTogether;
  return __syncthreads_or(met == Met::kFailed) ? Met::kFailed : Met::kApart;
}

// piece_of returns how much of a span belongs to the piece that starts at an offset.
DEVICE u64 piece_of(const Collective &c, Span span, u64 at) {
  return at < span.size ? least(span.size - at, c.piece) : 0;
}

// for_each_peer gives each rank a team of its own, so that their waits for memory overlap.
template <class Job>
DEVICE void for_each_peer(const Collective &c, Job job) {
  constexpr u32 kWarp = 32;
  const u32 teams = least(c.ranks, blockDim.x), share = blockDim.x / teams;
  const u32 size = share < kWarp ? share : share - share % kWarp, team = threadIdx.x / size;
  if (team >= teams) return;
  ROLLED for (u32 peer = team; peer < c.ranks; peer += teams) {
    job(peer, Team{threadIdx.x % size, size});
  }
}

// A Result goes to this rank's output, or else to the same slot, or place in a window, of every
// rank.
struct Result {
  const Collective &c;
  bool in_window;
  u64 address;

  DEVICE u64 base(u32 source) const { return in_window ? c.windows[source] : 0; }

  template <class Pack>
  DEVICE void store(u64 at, const Pack &pack) const {
    const bool shared = in_window || c.pattern == kCombineAndShare;
    ROLLED for (u32 peer = 0; peer < (shared ? c.ranks : 1); peer++) {
      const u64 start = in_window ? c.windows[peer] : shared ? c.staging[peer] : 0;
      *memory<Pack>(start + address + at) = pack;
    }
  }
};

// combine is step 4 of a round and, if the result is shared, step 1 of the next.
DEVICE void combine(const Collective &c, u64 round, u64 at, bool in_window) {
  const Sources sources{
      in_window ? c.share.pointer : c.staging[c.rank] + slot_offset(c, round, c.first_source),
      in_window ? 0 : c.slot_size,
      u64(&header_of(c, c.rank, round, c.first_source)->factor),
      sizeof(Header),
      c.sources,
      c.dtype,
      c.op,
  };
  const u64 staged =
      c.pattern == kCombineAndShare ? slot_offset(c, round + 1, c.rank) : c.combined.pointer + at;
  const Result result{c, in_window, in_window ? c.share.pointer : staged};
  const u64 size = in_window ? c.share.size : piece_of(c, c.combined, at);
  const Team team = in_window ? whole_grid() : Team{threadIdx.x, blockDim.x};
  combine_bytes(sources, result, size, team);
  combine_words(sources, result, size, team);
}

DEVICE void send(const Collective &c, u64 round, u64 at) {
  for_each_peer(c, [&](u32 peer, Team team) {
    copy_bytes(c.staging[peer] + slot_offset(c, round, c.rank), c.sends[peer].pointer + at,
               piece_of(c, c.sends[peer], at), team);
  });
}

DEVICE void receive(const Collective &c, u64 round, u64 at) {
  for_each_peer(c, [&](u32 peer, Team team) {
    copy_bytes(c.receives[peer].pointer + at, c.staging[c.rank] + slot_offset(c, round, peer),
               piece_of(c, c.receives[peer], at), team);
  });
}

KERNEL(lccl_collective, Collective, 1) {
  const Collective &c = argument;
  // After a failure the tensors may have been freed, or hold what no peer must take for data.
  // A graph may even be replayed when the staging memory is gone.
  if (block_stops(c.stop)) return;
  u64 *const rounds = &board_of(c, c.rank)->rounds[blockIdx.x];
  u64 round = *rounds;

  bool in_window = c.place.window != 0;
  ROLLED for (u64 at = blockIdx.x * c.piece;;) {
    round++;
    if (!in_window) send(c, round, at);
    const Met met = meet(c, round, in_window);
    if (met == Met::kFailed) return;
    if (met == Met::kApart) {
      in_window = false;
      continue;
    }
    if (c.pattern != kMove) combine(c, round, at, in_window);
    const bool shared = in_window || c.pattern == kCombineAndShare;
    if (shared && meet(c, ++round, false) == Met::kFailed) return;
    if (in_window) break;
    if (c.pattern != kCombine) receive(c, round, at);
    at += gridDim.x * c.piece;
    if (at >= c.longest) break;
  }
  if (threadIdx.x == 0) *rounds = round;
}
