// Runs the kernels' own source with a real thread for each of a GPU's, for ThreadSanitizer to
// watch. That checks the protocols, and says nothing of warps or of a GPU's memory order.

#include "cpu.h"

#include <pthread.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#include "../cuda/kernels.cu"

namespace {

constexpr u32 kRanks = 3, kChannels = 2, kThreads = 4, kRepeats = 2;
constexpr u64 kSlot = 32, kPatience = 600'000'000'000;

// The barrier is pthread's: those of C++ share atomics, which would order unrelated blocks.
struct Block {
  pthread_barrier_t barrier;
  bool votes[kThreads];
};

thread_local Block *block;

template <class Job>
void side_by_side(u32 count, Job job) {
  std::vector<std::jthread> threads;
  for (u32 i = 0; i < count; i++) threads.emplace_back(job, i);
}

template <class Argument>
void launch(void (*kernel)(const Argument &), u32 blocks, const Argument &argument) {
  std::vector<Block> grid(blocks);
  for (Block &b : grid) pthread_barrier_init(&b.barrier, nullptr, kThreads);
  side_by_side(blocks * kThreads, [&](u32 i) {
    gridDim.x = blocks, blockDim.x = kThreads;
    blockIdx.x = i / kThreads, threadIdx.x = i % kThreads;
    block = &grid[blockIdx.x];
    kernel(argument);
  });
  for (Block &b : grid) pthread_barrier_destroy(&b.barrier);
}

void expect(bool holds, const char *what) {
  if (holds) return;
  fprintf(stderr, "wrong: %s\n", what);
  _Exit(1);
}

using Words = std::vector<u32>;

u64 address(const void *p) { return reinterpret_cast<u64>(p); }

Span part(Words &words, u32 index, u32 length) {
  return {address(words.data() + index * length), length * sizeof(u32)};
}

// ramp returns words that count up from first by step.
Words ramp(u32 length, u32 first, u32 step = 1) {
  Words words(length);
  for (u32 i = 0; i < length; i++) words[i] = first + i * step;
  return words;
}

// sum_of_ramps is what comes of each rank's ramp from first plus its number.
Words sum_of_ramps(u32 length, u32 first) {
  return ramp(length, kRanks * first + kRanks * (kRanks - 1) / 2, kRanks);
}

alignas(64) u8 staging[kRanks][kBoardSize + 2 * kChannels * kRanks * kSlot];

alignas(16) u32 windows[kRanks][256];

struct Rank {
  u32 rank;
  u32 stop = 0;
  u64 seq = 0;

  void run(Collective c, Pattern pattern, u32 length) {
    c.fingerprint.seq = ++seq;
    c.timeout = kPatience, c.stop = address(&stop);
    c.slot_size = c.piece = kSlot, c.longest = length * sizeof(u32);
    c.rank = rank, c.ranks = c.sources = kRanks;
    c.pattern = pattern, c.dtype = kUint32, c.op = kSum;
    for (u32 r = 0; r < kRanks; r++) c.staging[r] = address(staging[r]);
    launch(lccl_collective, c.longest > kSlot ? kChannels : 1, c);
    expect(stop == 0, "a collective stopped");
  }

  void all_reduce(Pattern pattern, u32 length) {
    const u32 parts = pattern == kCombine ? 1 : kRanks, first = seq;
    Words words = ramp(parts * length, first + rank);
    Collective c{.combined = part(words, rank % parts, length)};
    for (u32 r = 0; r < kRanks; r++) c.sends[r] = c.receives[r] = part(words, r % parts, length);
    run(c, pattern, length);
    expect(words == sum_of_ramps(parts * length, first), "all_reduce");
  }

  // Where the ranks differ in the offset, which counts vectors, they must stage.
  void all_reduce_in_window(u32 offset, u32 length) {
    const u32 first = seq, count = kRanks * length;
    const u64 start = 16 * offset, size = length * sizeof(u32);
    u32 *const words = windows[rank] + start / sizeof(u32);
    std::ranges::copy(ramp(count, first + rank), words);
    Collective c{.combined = {0, size}, .place = {1, start}, .share = {start + rank * size, size}};
    for (u32 r = 0; r < kRanks; r++) {
      c.sends[r] = c.receives[r] = {address(words) + r * size, size};
      c.windows[r] = address(windows[r]);
    }
    run(c, kCombineAndShare, length);
    expect(Words(words, words + count) == sum_of_ramps(count, first), "all_reduce in a window");
  }

  // The root needs no data of the others, so it is the likeliest to run ahead.
  void broadcast(u32 root, u32 length) {
    const u32 first = seq;
    Words words = ramp(length, first + rank);
    Collective c{};
    if (rank == root) std::fill_n(c.sends, kRanks, part(words, 0, length));
    c.receives[root] = part(words, 0, length);
    run(c, kMove, length);
    expect(words == ramp(length, first + root), "broadcast");
  }
};

void collectives() {
  side_by_side(kRanks, [](u32 r) {
    Rank rank{r};
    for (u32 repeat = 0; repeat < kRepeats; repeat++) {
      for (u32 length : {0, 3, 16, 53}) {
        rank.all_reduce(kCombine, length);
        rank.broadcast(repeat % kRanks, length);
        rank.all_reduce(kCombineAndShare, length);
        rank.all_reduce_in_window(r * repeat / 2, length);
      }
    }
  });
}

void put_and_signal() {
  Words sent = ramp(53, 7), window(53);
  u64 signal = 0;
  u32 stop = 0;
  std::jthread sender([&] {
    const Span from = part(sent, 0, sent.size());
    launch(lccl_copy, kChannels, {address(window.data()), from.pointer, from.size, 0});
    launch(lccl_signal, 1, {address(&signal), 1, 0, kAdd});
  });
  launch(lccl_wait, 1, {address(&signal), 1, kPatience, address(&stop), 1});
  expect(window == ramp(53, 7), "put");
}

// The host lets each replay go once it has seen it begin, and has prepared for it.
void tallies() {
  constexpr u64 kReplays = 4;
  u64 count = 0, allowed = 0, prepared = 0;
  u32 stop = 0;
  std::jthread device([&] {
    for (u64 replay = 1; replay <= kReplays; replay++) {
      launch(lccl_tally, 1, {address(&count), address(&allowed), address(&stop)});
      expect(prepared == replay, "tally");
    }
  });
  for (u64 replay = 1; replay <= kReplays; replay++) {
    while (load_acquire(&count) < replay) relax();
    prepared = replay;
    store_release(&allowed, replay);
  }
}

void commands() {
  constexpr u32 kCommands = 8;
  Words from(53), to(53);
  struct {
    u64 count;
    Move move;
  } form;
  u64 ordered = 0, done[kChannels] = {};
  u32 stop = 0;
  std::jthread device([&] {
    launch(lccl_commands, kChannels,
           {1, kCommands, address(&ordered), address(done), address(&form), sizeof form, 1,
            kPatience, address(&stop)});
  });
  for (u32 ticket = 1; ticket <= kCommands; ticket++) {
    std::ranges::copy(ramp(53, ticket), from.begin());
    form = {1, {address(to.data()), address(from.data()), from.size() * sizeof(u32)}};
    store_release(&ordered, ticket);
    for (const u64 &channel : done) {
      while (load_acquire(&channel) < ticket) relax();
    }
    expect(to == from, "command");
  }
}

}  // namespace

void relax() { std::this_thread::sleep_for(std::chrono::microseconds(50)); }

void trap() { expect(false, "a kernel trapped"); }

bool __syncthreads_or(bool vote) {
  block->votes[threadIdx.x] = vote;
  pthread_barrier_wait(&block->barrier);
  const bool any = std::ranges::count(block->votes, true) > 0;
  pthread_barrier_wait(&block->barrier);
  return any;
}

int main() {
  collectives();
  put_and_signal();
  tallies();
  commands();
}
