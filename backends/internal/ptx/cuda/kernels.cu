// lccl's kernels. They include nothing from outside this folder, since NVRTC has no headers of
// its own, and are right for any grid. After a change, run `go generate` in the folder above.

#ifdef __CUDACC_RTC__
#include "arguments.cuh"
#include "device.cuh"
#endif

// clang-format off: each needs those before it.
#include "arithmetic.cuh"
#include "memory.cuh"
#include "wait.cuh"
#include "local.cuh"
#include "check.cuh"
#include "latch.cuh"
#include "collective.cuh"
// clang-format on
