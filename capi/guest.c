/* Being a guest in someone else's process: its loading of us, and its forks. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

#include "_cgo_export.h"
#include "float_mode.h"

/* The kernel's default for fs.nr_open. Pages of the set are touched only when used. */
enum { MAX_DESCRIPTORS = 1 << 20 };
static _Atomic uint64_t owned[MAX_DESCRIPTORS / 64];
static int forked;
static uint64_t loaders_float_mode;

void bridge_own_descriptor(int fd, int own) {
  if (fd < 0 || fd >= MAX_DESCRIPTORS) return;
  uint64_t bit = (uint64_t)1 << fd % 64;
  if (own) {
    atomic_fetch_or(&owned[fd / 64], bit);
  } else {
    atomic_fetch_and(&owned[fd / 64], ~bit);
  }
}

int bridge_forked(void) { return forked; }

/* The child has none of Go's threads. Its copies of our descriptors would keep
 * sockets and shared memory alive after their rank has died. */
static void in_child(void) {
  if (forked) return;
  forked = 1;
  for (int word = 0; word < MAX_DESCRIPTORS / 64; word++) {
    for (uint64_t bits = owned[word]; bits != 0; bits &= bits - 1) {
      close(word * 64 + __builtin_ctzll(bits));
    }
  }
}

/* Go's own constructor starts its first thread. It has no priority, and comes
 * first in the link, so it runs between these two. */
__attribute__((constructor(101))) static void before_go(void) {
  loaders_float_mode = reset_float_mode();
  pthread_atfork(NULL, NULL, in_child);
}

__attribute__((constructor)) static void after_go(void) { restore_float_mode(loaders_float_mode); }
