// All that only a GPU has. testdata/cpu.h gives the same names a meaning on CPU threads.

#define DEVICE __device__ __forceinline__
#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

// The compiler leaves room in a multiprocessor for `resident` blocks of kMaxThreads.
#define KERNEL(name, Argument, resident)                              \
  extern "C" __global__ void __launch_bounds__(kMaxThreads, resident) \
      name(const __grid_constant__ Argument argument)

template <class T>
DEVICE T *memory(u64 address) {
  return static_cast<T *>(__cvta_global_to_generic(address));
}

DEVICE u32 load_relaxed(const u32 *p) {
  u32 value;
  asm volatile("ld.relaxed.sys.u32 %0, [%1];" : "=r"(value) : "l"(p) : "memory");
  return value;
}

DEVICE u64 load_acquire(const u64 *p) {
  u64 value;
  asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(value) : "l"(p) : "memory");
  return value;
}

DEVICE void store_release(u32 *p, u32 value) {
  asm volatile("st.release.sys.u32 [%0], %1;" : : "l"(p), "r"(value) : "memory");
}

DEVICE void store_release(u64 *p, u64 value) {
  asm volatile("st.release.sys.u64 [%0], %1;" : : "l"(p), "l"(value) : "memory");
}

DEVICE void add_release(u64 *p, u64 value) {
  asm volatile("red.release.sys.add.u64 [%0], %1;" : : "l"(p), "l"(value) : "memory");
}

// The compiler joins the adds of a warp's threads into one.
DEVICE void add_relaxed(u64 *p, u64 value) { atomicAdd(p, value); }

// increment returns the new value. No later access comes before it.
DEVICE u64 increment(u64 *p) {
  u64 old;
  asm volatile("atom.acq_rel.sys.add.u64 %0, [%1], 1; fence.sc.sys;"
               : "=l"(old)
               : "l"(p)
               : "memory");
  return old + 1;
}

DEVICE u32 exchange(u32 *p, u32 value) {
  u32 old;
  asm volatile("atom.relaxed.sys.exch.b32 %0, [%1], %2;"
               : "=r"(old)
               : "l"(p), "r"(value)
               : "memory");
  return old;
}

DEVICE u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// relax comes between two polls. A poll takes so long that a GPU needs no pause.
DEVICE void relax() {}

// trap fails the kernel, and with it the context.
DEVICE void trap() { asm volatile("trap;"); }

DEVICE u32 bits_of(float value) { return __float_as_uint(value); }
DEVICE u64 bits_of(double value) { return __double_as_longlong(value); }
DEVICE float float_of(u32 bits) { return __uint_as_float(bits); }
DEVICE double float_of(u64 bits) { return __longlong_as_double(bits); }

DEVICE float widen_half(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

DEVICE u16 round_to_half(float value) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
