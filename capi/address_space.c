/* Address space that is set aside for Go's runtime, which ends the process if it is refused memory.
 *
 * Under `ulimit -v` or `ulimit -d`, the program's own allocations and glibc's arenas (64 MiB for
 * each thread) can use up the limit at any time. So the library keeps a mapping that it never
 * touches, and gives up a part of it whenever the system refuses one of its own requests. The
 * linker's --wrap sends those requests here. Other libraries' requests are not affected. */
#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "bridge.h"

void *__real_mmap(void *address, size_t length, int protection, int flags, int fd, off_t offset);
void *__real_malloc(size_t length);

enum {
  MIB = 1 << 20,
  /* Go's heap grows by 64 MiB. This is for two such steps, and for the runtime's records. */
  SPARE_MIB = 144,
  /* The runtime starts by reserving 1,230 MiB, nearly all of it for tables that index its heap. */
  START_MIB = 1248,
  /* The part of that which is writable, and so counts against `ulimit -d`. */
  START_DATA_MIB = 48,
};

struct reserve {
  char *base;
  size_t mib;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct reserve spare, for_start;

static int is_limited(int resource) {
  struct rlimit limit;
  return getrlimit(resource, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY;
}

static int grow(struct reserve *reserve, size_t mib, int protection) {
  void *base = reserve->mib == 0
                   ? __real_mmap(NULL, mib * MIB, protection,
                                 MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)
                   : mremap(reserve->base, reserve->mib * MIB, mib * MIB, MREMAP_MAYMOVE);
  if (base == MAP_FAILED) return 0;
  *reserve = (struct reserve){base, mib};
  return 1;
}

/* Gives up `mib`, or what is left if that is less, and returns how much that was. */
static size_t shrink(struct reserve *reserve, size_t mib) {
  if (mib > reserve->mib) mib = reserve->mib;
  reserve->mib -= mib;
  if (mib > 0) munmap(reserve->base + reserve->mib * MIB, mib * MIB);
  return mib;
}

lccl_status bridge_refuse_memory(const char *purpose, size_t mib) {
  return bridge_failf(LCCL_ERROR_SYSTEM,
                      "lccl: cannot reserve %zu MiB of address space for %s: ulimit -v (RLIMIT_AS) "
                      "is %s, and ulimit -d (RLIMIT_DATA) is %s",
                      mib, purpose, bridge_limit(RLIMIT_AS, 1024).text,
                      bridge_limit(RLIMIT_DATA, 1024).text);
}

int bridge_address_space_fits(size_t bytes) {
  struct reserve probe = {0};
  return grow(&probe, bytes / MIB + 1, PROT_READ | PROT_WRITE) && shrink(&probe, probe.mib);
}

lccl_status bridge_reserve_address_space(int starting) {
  /* Only a writable mapping counts against `ulimit -d`. Otherwise it is better not to be one,
   * which mlockall would fill and strict overcommit would charge for. */
  int protection = is_limited(RLIMIT_DATA) ? PROT_READ | PROT_WRITE : PROT_NONE;
  size_t spare_mib = SPARE_MIB + (starting ? START_DATA_MIB : 0);
  size_t start_mib = starting ? START_MIB - START_DATA_MIB : 0;
  pthread_mutex_lock(&lock);
  shrink(&for_start, for_start.mib);
  if (spare.mib > spare_mib) shrink(&spare, spare.mib - spare_mib);
  int reserved =
      grow(&spare, spare_mib, protection) && (!starting || grow(&for_start, start_mib, PROT_NONE));
  pthread_mutex_unlock(&lock);
  return reserved ? LCCL_OK : bridge_refuse_memory("Go's runtime", spare_mib + start_mib);
}

void bridge_release_address_space(void) {
  pthread_mutex_lock(&lock);
  shrink(&for_start, for_start.mib);
  shrink(&spare, spare.mib);
  pthread_mutex_unlock(&lock);
}

/* Makes room for a request that was refused. It returns 0 once there is nothing left to give. */
static int make_room(size_t bytes) {
  if (bridge_forked()) return 0; /* The lock's holder may not be in this process. */
  size_t mib = bytes / MIB + 1;
  pthread_mutex_lock(&lock);
  size_t given = shrink(&for_start, mib);
  given += shrink(&spare, mib - given);
  pthread_mutex_unlock(&lock);
  return given > 0;
}

void *__wrap_mmap(void *address, size_t length, int protection, int flags, int fd, off_t offset) {
  void *mapped;
  do {
    mapped = __real_mmap(address, length, protection, flags, fd, offset);
  } while (mapped == MAP_FAILED && errno == ENOMEM && make_room(length));
  return mapped;
}

/* The runtime also dies if malloc fails it, and asks malloc only for a few bytes. A caller that
 * asks for more can report a failure, and must not use up the reserve. */
void *__wrap_malloc(size_t length) {
  void *block;
  do {
    block = __real_malloc(length);
  } while (block == NULL && length < MIB && make_room(length));
  return block;
}
