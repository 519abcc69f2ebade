/* Starts Go's runtime, and undoes what it does to the process.
 *
 * Left alone, the runtime starts while the library loads, where nothing can report an error, and
 * ends the process if it meets a limit. So its first thread is held back until the first call. */
#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <unistd.h>

#include "enter.h"
#include "internal/filelimit/filelimit.h"

__thread char bridge_thread_attached __attribute__((tls_model("initial-exec")));

/* The runtime has at most this many threads before the first group is made. */
enum { FIRST_THREADS = 12 };

static struct {
  int active;
  struct sigaction urgent, broken_pipe;
} loading;

static pthread_mutex_t starting = PTHREAD_MUTEX_INITIALIZER;
/* What the runtime's first thread is to run. It is null once that has started. */
static void *(*postponed)(void *);
static void *postponed_argument;

static void in_child(void) {
  bridge_thread_attached = 0;
  filelimit_restore();
  /* A child of a process whose runtime has not started can start its own. */
  int untouched = pthread_mutex_trylock(&starting) == 0;
  if (untouched) pthread_mutex_unlock(&starting);
  if (!untouched || postponed == NULL) bridge_disown_runtime();
}

/* Go's own constructor has no priority, and comes first in the link, so it runs between these two.
 * It installs the runtime's signal handlers, and asks for its first thread. */
__attribute__((constructor(101))) static void before_go(void) {
  loading.active = 1;
  sigaction(SIGURG, NULL, &loading.urgent);
  sigaction(SIGPIPE, NULL, &loading.broken_pipe);
  pthread_atfork(NULL, NULL, in_child);
}

/* The handlers for faults and SIGPIPE stay, as Go code needs them, and they pass on every signal
 * that Go code did not cause. SIGURG is not needed: build/lib.sh turns off preemption by signal. */
__attribute__((constructor)) static void after_go(void) {
  loading.active = 0;
  if (postponed == NULL) return; /* This is a Go program, such as a test of this package. */
  sigaction(SIGURG, &loading.urgent, NULL);
  if (loading.broken_pipe.sa_handler == SIG_IGN) sigaction(SIGPIPE, &loading.broken_pipe, NULL);
}

int bridge_postpone_runtime(void *(*routine)(void *), void *argument) {
  if (!loading.active) return 0;
  postponed = routine;
  postponed_argument = argument;
  return 1;
}

/* The runtime opens two descriptors for its poller, and ends the process if it cannot. */
static lccl_status check_descriptors(void) {
  int first = eventfd(0, EFD_CLOEXEC), second = eventfd(0, EFD_CLOEXEC), error = errno;
  if (first >= 0) close(first);
  if (second >= 0) close(second);
  if (first >= 0 && second >= 0) return LCCL_OK;
  return bridge_failf(LCCL_ERROR_SYSTEM,
                      "lccl: cannot open Go's poller (%s): ulimit -n (RLIMIT_NOFILE) is %s",
                      strerror(error), bridge_limit(RLIMIT_NOFILE, 1).text);
}

/* After a failure it holds nothing, and may be called again. */
static lccl_status start_runtime(void) {
  lccl_status status = check_descriptors();
  if (status == LCCL_OK) status = bridge_reserve_address_space(1);
  if (status == LCCL_OK) status = bridge_reserve_threads(FIRST_THREADS);
  if (status != LCCL_OK) {
    bridge_release_address_space();
    return status;
  }
  filelimit_save();
  pthread_t first;
  bridge_start_thread(&first, postponed, postponed_argument); /* It takes a reserved one. */
  postponed = NULL;
  lcclgo_attach();                 /* It waits until every Go package is initialised. */
  bridge_reserve_address_space(0); /* If it is short now, making a group will say so. */
  return LCCL_OK;
}

/* A thread's first entry into Go unblocks SIGCHLD, SIGPROF and the signals of faults for as long as
 * the thread lives. Later entries leave the mask alone, so it is put back once. */
lccl_status bridge_attach_thread(void) {
  if (bridge_forked()) {
    return bridge_failf(LCCL_ERROR_FORKED,
                        "lccl: this process was forked after its parent had started lccl, and "
                        "cannot use it; start it with spawn or exec, or fork before the first "
                        "group is made");
  }
  sigset_t mask;
  pthread_sigmask(SIG_SETMASK, NULL, &mask);
  uint64_t mode = reset_float_mode(); /* New threads inherit it. */
  pthread_mutex_lock(&starting);
  lccl_status status = postponed != NULL ? start_runtime() : LCCL_OK;
  pthread_mutex_unlock(&starting);
  if (status == LCCL_OK) lcclgo_attach();
  restore_float_mode(mode);
  pthread_sigmask(SIG_SETMASK, &mask, NULL);
  bridge_thread_attached = status == LCCL_OK;
  return status;
}

lccl_status lccl_initialize(void) { return bridge_attach_thread(); }
