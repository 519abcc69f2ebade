/* Keeps SIGCHLD and SIGPROF blocked in Go's threads.
 *
 * A program that takes a signal by sigwait or signalfd needs every thread to block it. Go's threads
 * start with all signals blocked, but then unblock these two, and Go has no hook that runs
 * afterwards. So a SIGPROF is left pending for each new thread. The kernel delivers it in the very
 * call that unblocks it, and its handler changes the mask that the thread goes on with. The handler
 * is installed only for that moment. SIGPROF suits, as debuggers do not stop for it, and a profiler
 * can spare a sample. */
#define _GNU_SOURCE
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <ucontext.h>

#include "bridge.h"

static pthread_t awaited;
static sem_t blocked;

static void block_again(int signal, siginfo_t *info, void *context) {
  (void)signal, (void)info;
  if (!pthread_equal(pthread_self(), awaited)) return;
  sigset_t *mask = &((ucontext_t *)context)->uc_sigmask;
  sigaddset(mask, SIGCHLD);
  sigaddset(mask, SIGPROF);
  sem_post(&blocked);
}

void bridge_wake_with_signals_blocked(pthread_t thread, sem_t *wake) {
  struct sigaction ours = {.sa_sigaction = block_again,
                           .sa_flags = SA_SIGINFO | SA_ONSTACK | SA_RESTART};
  struct sigaction theirs, replaced;
  sigfillset(&ours.sa_mask);
  awaited = thread;
  sem_init(&blocked, 0, 0);
  sigaction(SIGPROF, &ours, &theirs);
  pthread_kill(thread, SIGPROF);
  sem_post(wake);
  /* If the program installs a handler just now, the signal goes to that, and no one posts. */
  struct timespec deadline;
  do {
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec++;
    sigaction(SIGPROF, NULL, &replaced);
  } while (replaced.sa_sigaction == block_again && sem_timedwait(&blocked, &deadline) != 0);
  sigaction(SIGPROF, &theirs, &replaced);
  if (replaced.sa_sigaction != block_again) sigaction(SIGPROF, &replaced, NULL);
}
