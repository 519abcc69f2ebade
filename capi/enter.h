/* How the functions of lccl.h call Go. */
#ifndef LCCL_ENTER_H
#define LCCL_ENTER_H

#include "_cgo_export.h"
#include "float_mode.h"

/* Whether this thread may enter Go. In this model, reading it is one load. */
extern __thread char bridge_thread_attached __attribute__((tls_model("initial-exec")));

/* A thread's first call starts the runtime if need be, and a forked child's is turned away. */
#define ENTER_GO(call)                              \
  do {                                              \
    if (!bridge_thread_attached) {                  \
      lccl_status refusal = bridge_attach_thread(); \
      if (refusal != LCCL_OK) return refusal;       \
    }                                               \
    uint64_t mode = reset_float_mode();             \
    lccl_status status = (call);                    \
    restore_float_mode(mode);                       \
    return status;                                  \
  } while (0)

/* An empty array's address may be anything, and Go ends the process if it finds a bad pointer. */
#define OR_NULL(array, length) ((length) > 0 ? (array) : NULL)

#endif /* LCCL_ENTER_H */
