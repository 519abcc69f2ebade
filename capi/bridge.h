/* What the Go and C halves of the library share. None of it is exported. */
#ifndef LCCL_BRIDGE_H
#define LCCL_BRIDGE_H

#include <pthread.h>
#include <semaphore.h>

#include "lccl.h"

/* Names for the const types in the exported functions' prototypes, as cgo has no const. */
typedef const char const_char;
typedef const int const_int;
typedef const void const_void;
typedef const char *const const_key;
typedef const lccl_store_callbacks const_store_callbacks;
typedef const lccl_group_options const_group_options;
typedef const lccl_request const_request;
typedef const lccl_group const_group;
typedef const lccl_work const_work;
typedef const lccl_launch const_launch;
typedef const lccl_window_options const_window_options;
typedef int (*interrupted_callback)(void *);

struct lccl_reply {
  void *data;
  size_t length;
  int failed; /* there was no memory for data */
};

/* guest.c */
void bridge_own_descriptor(int fd, int owned);
int bridge_forked(void);
void bridge_disown_runtime(void);

/* destroy_entry.c */
void bridge_leave_groups_at_exit(void);
void bridge_still_leaving(void);

/* runtime.c */
lccl_status bridge_attach_thread(void);
/* While the library loads, it keeps the routine of Go's first thread for later, and returns 1. */
int bridge_postpone_runtime(void *(*routine)(void *), void *argument);

/* threads.c */
/* Brings the threads that Go has or can be given to `count`, or fails and starts none. */
lccl_status bridge_reserve_threads(int count);
/* Starts a thread of Go's, on a reserved one if any is left, and returns an error number. */
int bridge_start_thread(pthread_t *thread, void *(*routine)(void *), void *argument);
/* Whether this is one of Go's threads, and is not inside one of the program's callbacks. */
int bridge_on_runtime_thread(void);
void bridge_count_callback(int change);

/* signal_mask.c */
/* Posts `wake`, on which `thread` waits to become one of Go's, and returns when that has set its
 * signal mask. One thread at a time calls it. */
void bridge_wake_with_signals_blocked(pthread_t thread, sem_t *wake);

/* address_space.c */
/* Sets the reserve to what a runtime needs that is `starting`, or that has started. */
lccl_status bridge_reserve_address_space(int starting);
void bridge_release_address_space(void);
int bridge_address_space_fits(size_t bytes);
lccl_status bridge_refuse_memory(const char *purpose, size_t mib);

/* error.c */
lccl_status bridge_fail(lccl_status status, const char *message, size_t length, int rank);
lccl_status bridge_failf(lccl_status status, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
/* A soft limit as ulimit prints it, which is in multiples of `unit`. */
struct bridge_limit {
  char text[24];
} bridge_limit(int resource, int unit);

/* callbacks.c: Go cannot call a function pointer itself. */
void bridge_work_done(lccl_work_callback callback, uintptr_t context, lccl_status status,
                      const char *message);
int bridge_interrupted(int (*interrupted)(void *), void *const *context);
uintptr_t bridge_allocate(const lccl_launch *launch, size_t size);
void bridge_failing(void (*failing)(void *, const char *, int), uintptr_t context,
                    const char *message, int replayed);
int bridge_store_set(const lccl_store_callbacks *s, const char *key, const void *value,
                     size_t length, lccl_reply *reply);
int bridge_store_get(const lccl_store_callbacks *s, const char *key, lccl_reply *reply);
int bridge_store_check(const lccl_store_callbacks *s, const char *key, int *exists,
                       lccl_reply *reply);
int bridge_store_add(const lccl_store_callbacks *s, const char *key, int64_t delta, int64_t *sum,
                     lccl_reply *reply);
int bridge_store_compare_set(const lccl_store_callbacks *s, const char *key, const void *expected,
                             size_t expected_length, const void *desired, size_t desired_length,
                             int *exists, lccl_reply *reply);
int bridge_store_remove(const lccl_store_callbacks *s, const char *key, int *existed,
                        lccl_reply *reply);
void bridge_store_release(const lccl_store_callbacks *s);

#endif /* LCCL_BRIDGE_H */
