/* Being a guest in someone else's process: its forks. */
#define _GNU_SOURCE
#include <stdatomic.h>
#include <unistd.h>

#include "bridge.h"

/* The kernel's default for fs.nr_open. Pages of the set are touched only when used. */
enum { MAX_DESCRIPTORS = 1 << 20 };
static _Atomic uint64_t owned[MAX_DESCRIPTORS / 64];
static int forked;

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
void bridge_disown_runtime(void) {
  if (forked) return;
  forked = 1;
  for (int word = 0; word < MAX_DESCRIPTORS / 64; word++) {
    for (uint64_t bits = owned[word]; bits != 0; bits &= bits - 1) {
      close(word * 64 + __builtin_ctzll(bits));
    }
  }
}
