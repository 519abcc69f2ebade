/* Leaving groups: on request, and at the process's exit. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

#include "enter.h"

lccl_status lccl_group_shutdown(lccl_group group, int (*interrupted)(void *), void *context) {
  ENTER_GO(lcclgo_group_shutdown(group, interrupted, &context));
}

lccl_status lccl_leave_groups(void) { ENTER_GO(lcclgo_leave_groups()); }

static atomic_bool still_leaving;

void bridge_still_leaving(void) { still_leaving = 1; }

static void *leave_groups(void *unused) {
  lccl_leave_groups();
  return unused;
}

/* Leaving in good order is what tells peers that this process has not died.
 * exit() may be called from a signal handler on top of Go code that holds a lock. So
 * Go is entered on a thread of its own, and waited for only while it shows signs of life. */
static void at_exit(void) {
  pthread_t thread;
  struct timespec deadline;
  if (bridge_forked()) return;
  if (pthread_create(&thread, NULL, leave_groups, NULL) != 0) {
    lccl_leave_groups(); /* At the limit on threads, the small risk is better than counting as dead.
                          */
    return;
  }
  do {
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += 3;
  } while (pthread_timedjoin_np(thread, NULL, &deadline) != 0 &&
           atomic_exchange(&still_leaving, 0));
}

void bridge_leave_groups_at_exit(void) { atexit(at_exit); }
