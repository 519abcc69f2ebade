/* Each thread's last error. It lives under a pthread key, because a library with
 * Go in it gets only static TLS, of which a process has very little to spare. */
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "bridge.h"

struct error {
  int rank;
  char message[];
};

static pthread_key_t key;
static int have_key;

__attribute__((constructor)) static void create_key(void) {
  have_key = pthread_key_create(&key, free) == 0;
}

static struct error *last(void) { return have_key ? pthread_getspecific(key) : NULL; }

lccl_status bridge_fail(lccl_status status, const char *message, size_t length, int rank) {
  if (!have_key) return status;
  struct error *old = last(), *error = malloc(sizeof *error + length + 1);
  if (error != NULL) {
    error->rank = rank;
    memcpy(error->message, message, length);
    error->message[length] = '\0';
  }
  free(pthread_setspecific(key, error) == 0 ? old : error);
  return status;
}

lccl_status bridge_failf(lccl_status status, const char *format, ...) {
  char message[512];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  return bridge_fail(status, message, strlen(message), -1);
}

struct bridge_limit bridge_limit(int resource, int unit) {
  struct bridge_limit shown = {"unlimited"};
  struct rlimit limit;
  if (getrlimit(resource, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY) {
    snprintf(shown.text, sizeof shown.text, "%llu", (unsigned long long)limit.rlim_cur / unit);
  }
  return shown;
}

const char *lccl_last_error(void) { return last() != NULL ? last()->message : ""; }

int lccl_last_error_rank(void) { return last() != NULL ? last()->rank : -1; }

const char *lccl_status_name(lccl_status status) {
#define NAME(status) \
  case status:       \
    return #status
  switch (status) {
    NAME(LCCL_OK);
    NAME(LCCL_PENDING);
    NAME(LCCL_ERROR_INVALID);
    NAME(LCCL_ERROR_HANDLE);
    NAME(LCCL_ERROR_UNSUPPORTED);
    NAME(LCCL_ERROR_MISMATCH);
    NAME(LCCL_ERROR_TIMEOUT);
    NAME(LCCL_ERROR_PEER_LOST);
    NAME(LCCL_ERROR_ABORTED);
    NAME(LCCL_ERROR_CLOSED);
    NAME(LCCL_ERROR_STORE);
    NAME(LCCL_ERROR_SYSTEM);
    NAME(LCCL_ERROR_INTERRUPTED);
    NAME(LCCL_ERROR_FORKED);
    NAME(LCCL_ERROR_INTERNAL);
    NAME(LCCL_ERROR_UNREACHABLE);
  }
  return "an unknown lccl_status";
}
