// What cuda/device.cuh gives the kernels, for a CPU. Whoever includes this schedules
// the threads, and so defines relax, trap and __syncthreads_or.

#pragma once

#ifdef __aarch64__
#pragma GCC optimize("fp-contract=off")
using Half = __fp16;
#else
using Half = _Float16;
#endif

#include <bit>
#include <chrono>

#include "../cuda/arguments.cuh"

#define DEVICE inline
#define UNROLLED
#define ROLLED
#define KERNEL(name, Argument, resident) static void name(const Argument &argument)

struct Dimension {
  u32 x;
};
static thread_local Dimension threadIdx, blockIdx, blockDim, gridDim;

static void relax();
static void trap();
static bool __syncthreads_or(bool vote);
inline void __syncthreads() { __syncthreads_or(false); }

// A GPU faults on an access that is not aligned to its size.
template <class T>
T *memory(u64 address) {
  if (address % alignof(T) != 0) __builtin_trap();
  return reinterpret_cast<T *>(address);
}

inline u32 load_relaxed(const u32 *p) { return __atomic_load_n(p, __ATOMIC_RELAXED); }
inline u64 load_acquire(const u64 *p) { return __atomic_load_n(p, __ATOMIC_ACQUIRE); }
inline void store_release(u32 *p, u32 value) { __atomic_store_n(p, value, __ATOMIC_RELEASE); }
inline void store_release(u64 *p, u64 value) { __atomic_store_n(p, value, __ATOMIC_RELEASE); }
inline void add_release(u64 *p, u64 value) { __atomic_fetch_add(p, value, __ATOMIC_RELEASE); }
inline void add_relaxed(u64 *p, u64 value) { __atomic_fetch_add(p, value, __ATOMIC_RELAXED); }
inline u64 increment(u64 *p) { return __atomic_add_fetch(p, 1, __ATOMIC_SEQ_CST); }
inline u32 exchange(u32 *p, u32 value) { return __atomic_exchange_n(p, value, __ATOMIC_RELAXED); }

inline u64 nanoseconds() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

inline u32 bits_of(float value) { return std::bit_cast<u32>(value); }
inline u64 bits_of(double value) { return std::bit_cast<u64>(value); }
inline float float_of(u32 bits) { return std::bit_cast<float>(bits); }
inline double float_of(u64 bits) { return std::bit_cast<double>(bits); }
inline float widen_half(u16 bits) { return std::bit_cast<Half>(bits); }
inline u16 round_to_half(float value) { return std::bit_cast<u16>(Half(value)); }
