// The kernels' own source, compiled as C++20 for the test double of the CUDA driver.
//
// The threads of a grid are fibers that take turns on the caller's thread, so a launch is cheap
// and a spin costs no more than a sleep. races.cpp runs the same source on real threads.

#include "cpu.h"

#include <sched.h>
#include <ucontext.h>

#include <algorithm>
#include <cstddef>
#include <memory>
#include <thread>
#include <vector>

#include "../cuda/kernels.cu"

struct Export {
  size_t argument_size;
  void (*run)(unsigned blocks, unsigned threads, const void *argument);
};

namespace {

struct Fiber {
  static constexpr size_t kStackSize = 64 << 10;
  enum State { kReady, kAtBarrier, kDone };

  ucontext_t context;
  State state;
  bool vote;
  std::unique_ptr<char[]> stack{new char[kStackSize]};
};

struct Grid {
  ucontext_t scheduler;
  std::vector<Fiber> fibers;  // kept for the thread's next launch
  Fiber *running;
  void (*kernel)(const void *);
  const void *argument;
};

thread_local Grid grid;

void suspend() { swapcontext(&grid.running->context, &grid.scheduler); }

void start_fiber() {
  grid.kernel(grid.argument);
  grid.running->state = Fiber::kDone;
}

[[gnu::noinline]] void prepare(Fiber &fiber) {
  getcontext(&fiber.context);
  fiber.context.uc_stack = {
      .ss_sp = fiber.stack.get(), .ss_flags = 0, .ss_size = Fiber::kStackSize};
  fiber.context.uc_link = &grid.scheduler;
  makecontext(&fiber.context, start_fiber, 0);
  fiber.state = Fiber::kReady;
}

// run_block gives each thread a turn, and reports whether that took the block past a barrier.
bool run_block(Fiber *fibers) {
  Fiber *const end = fibers + blockDim.x;
  for (threadIdx.x = 0; threadIdx.x < blockDim.x; threadIdx.x++) {
    grid.running = &fibers[threadIdx.x];
    if (grid.running->state == Fiber::kReady) swapcontext(&grid.scheduler, &grid.running->context);
  }
  if (!std::all_of(fibers, end, [](Fiber &f) { return f.state == Fiber::kAtBarrier; }))
    return false;
  const bool any = std::any_of(fibers, end, [](Fiber &f) { return f.vote; });
  std::for_each(fibers, end, [any](Fiber &f) { f.state = Fiber::kReady, f.vote = any; });
  return true;
}

void rest(unsigned idle_turns) {
  constexpr unsigned kYields = 4, kStep = 20, kLongest = 500;
  if (idle_turns <= kYields) {
    sched_yield();
  } else {
    std::this_thread::sleep_for(std::chrono::microseconds(std::min(idle_turns * kStep, kLongest)));
  }
}

void run_grid(unsigned blocks, unsigned threads, void (*kernel)(const void *),
              const void *argument) {
  gridDim.x = blocks, blockDim.x = threads;
  grid.kernel = kernel, grid.argument = argument;
  if (grid.fibers.size() < blocks * threads) grid.fibers.resize(blocks * threads);
  Fiber *const fibers = grid.fibers.data(), *const end = fibers + blocks * threads;
  std::for_each(fibers, end, prepare);
  for (unsigned idle_turns = 0;;) {
    bool moved = false;
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
      moved |= run_block(fibers + blockIdx.x * threads);
    }
    if (std::all_of(fibers, end, [](Fiber &f) { return f.state == Fiber::kDone; })) return;
    idle_turns = moved ? 0 : idle_turns + 1;
    if (!moved) rest(idle_turns);
  }
}

template <class Argument, void (*kernel)(const Argument &)>
constexpr Export exported{
    sizeof(Argument), [](unsigned blocks, unsigned threads, const void *argument) {
      run_grid(
          blocks, threads, [](const void *a) { kernel(*static_cast<const Argument *>(a)); },
          argument);
    }};

}  // namespace

void relax() { suspend(); }

extern "C" void sim_trap();
void trap() { sim_trap(); }

bool __syncthreads_or(bool vote) {
  grid.running->state = Fiber::kAtBarrier, grid.running->vote = vote;
  suspend();
  return grid.running->vote;
}

#pragma GCC visibility push(default)
extern "C" const Export sim_kernel_lccl_reduce_bytes = exported<Reduction, lccl_reduce_bytes>;
extern "C" const Export sim_kernel_lccl_reduce_words = exported<Reduction, lccl_reduce_words>;
extern "C" const Export sim_kernel_lccl_copy = exported<Copy, lccl_copy>;
extern "C" const Export sim_kernel_lccl_commands = exported<Commands, lccl_commands>;
extern "C" const Export sim_kernel_lccl_signal = exported<Signal, lccl_signal>;
extern "C" const Export sim_kernel_lccl_wait = exported<Wait, lccl_wait>;
extern "C" const Export sim_kernel_lccl_collective = exported<Collective, lccl_collective>;
extern "C" const Export sim_kernel_lccl_tally = exported<Tally, lccl_tally>;
extern "C" const Export sim_kernel_lccl_stamp = exported<Stamp, lccl_stamp>;
extern "C" const Export sim_kernel_lccl_checksum = exported<Checksum, lccl_checksum>;
extern "C" const Export sim_kernel_lccl_latch = exported<LatchArgument, lccl_latch>;
#pragma GCC visibility pop
