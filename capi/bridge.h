/* What the Go and C halves of the library share. None of it is exported. */
#ifndef LCCL_BRIDGE_H
#define LCCL_BRIDGE_H

#include "lccl.h"

/* Names for the const types in the exported functions' prototypes, as cgo has no const. */
typedef const char const_char;
typedef const int const_int;
typedef const void const_void;
typedef const char *const const_key;
typedef const lccl_store_callbacks const_store_callbacks;
typedef const lccl_group_options const_group_options;
typedef const lccl_request const_request;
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

/* destroy_entry.c */
void bridge_leave_groups_at_exit(void);
void bridge_still_leaving(void);

/* error.c */
lccl_status bridge_fail(lccl_status status, const char *message, size_t length, int rank);

/* callbacks.c: Go cannot call a function pointer itself. */
void bridge_work_done(lccl_work_callback callback, uintptr_t context, lccl_status status,
                      const char *message);
int bridge_interrupted(int (*interrupted)(void *), void *const *context);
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
