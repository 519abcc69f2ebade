/* Threads that are started ahead of time for Go's runtime.
 *
 * The runtime starts a thread whenever it has work and no idle one, and ends the process if the
 * system refuses. So the library starts threads at the times when it can return an error, and
 * they sleep until the runtime asks for one. The linker's --wrap sends its pthread_create here. */
#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "bridge.h"

int __real_pthread_create(pthread_t *thread, const pthread_attr_t *attributes,
                          void *(*routine)(void *), void *argument);

struct standby {
  struct standby *next;
  pthread_t thread;
  sem_t woken;
  void *(*routine)(void *); /* null tells the thread to end */
  void *argument;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct standby *idle;
/* The threads that are idle here, and those that the runtime has. It never ends one. */
static int total;

static __thread struct {
  int is_runtimes;
  int callbacks; /* how many of the program's are on its stack */
} this_thread;

void bridge_count_callback(int change) { this_thread.callbacks += change; }

int bridge_on_runtime_thread(void) { return this_thread.is_runtimes && this_thread.callbacks == 0; }

static void *stand_by(void *argument) {
  struct standby *self = argument;
  while (sem_wait(&self->woken) != 0) continue;
  if (self->routine == NULL) return NULL;
  struct standby task = *self;
  free(self);
  this_thread.is_runtimes = 1;
  return task.routine(task.argument);
}

/* Starts one thread, and returns an error number. The thread blocks every signal, as will all that
 * the runtime derives from it, so that signals go to the program's own threads. */
static int add_standby(void) {
  struct standby *added = calloc(1, sizeof *added);
  if (added == NULL) return ENOMEM;
  sem_init(&added->woken, 0, 0);
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  int error = __real_pthread_create(&added->thread, NULL, stand_by, added);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  if (error != 0) {
    free(added);
    return error;
  }
  added->next = idle;
  idle = added;
  total++;
  return 0;
}

static void end_standby(void) {
  struct standby *ended = idle;
  idle = ended->next;
  total--;
  sem_post(&ended->woken);
  pthread_join(ended->thread, NULL);
  free(ended);
}

/* pthread_create gives the same error whether it lacks a stack or the right to a thread. */
static lccl_status refuse_threads(int wanted, int error) {
  pthread_attr_t defaults;
  size_t stack;
  pthread_attr_init(&defaults);
  pthread_attr_getstacksize(&defaults, &stack);
  pthread_attr_destroy(&defaults);
  if (!bridge_address_space_fits(stack)) {
    return bridge_refuse_memory("the stacks of its threads", wanted * stack >> 20);
  }
  return bridge_failf(LCCL_ERROR_SYSTEM,
                      "lccl: cannot start %d threads (%s): the limit on threads is ulimit -u "
                      "(RLIMIT_NPROC), which is %s, or the cgroup's pids.max",
                      wanted, strerror(error), bridge_limit(RLIMIT_NPROC, 1).text);
}

lccl_status bridge_reserve_threads(int count) {
  pthread_mutex_lock(&lock);
  int before = total, error = 0;
  while (total < count && error == 0) error = add_standby();
  lccl_status status = error == 0 ? LCCL_OK : refuse_threads(count - before, error);
  while (error != 0 && total > before) end_standby();
  pthread_mutex_unlock(&lock);
  return status;
}

int bridge_start_thread(pthread_t *thread, void *(*routine)(void *), void *argument) {
  pthread_mutex_lock(&lock);
  int error = idle == NULL ? add_standby() : 0;
  if (error == 0) {
    struct standby *taken = idle;
    idle = taken->next;
    *thread = taken->thread;
    pthread_detach(taken->thread);
    taken->routine = routine;
    taken->argument = argument;
    bridge_wake_with_signals_blocked(taken->thread, &taken->woken);
  }
  pthread_mutex_unlock(&lock);
  return error;
}

/* The runtime's threads are detached, and otherwise have the default attributes. */
int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *attributes,
                          void *(*routine)(void *), void *argument) {
  int state = PTHREAD_CREATE_JOINABLE;
  if (attributes != NULL) pthread_attr_getdetachstate(attributes, &state);
  if (state != PTHREAD_CREATE_DETACHED) {
    return __real_pthread_create(thread, attributes, routine, argument);
  }
  if (bridge_postpone_runtime(routine, argument)) return 0;
  return bridge_start_thread(thread, routine, argument);
}
