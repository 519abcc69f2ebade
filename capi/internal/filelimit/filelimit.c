#include "filelimit.h"

#include <stdatomic.h>
#include <sys/resource.h>

static struct rlimit before;
static atomic_int saved;

void filelimit_save(void) { saved = getrlimit(RLIMIT_NOFILE, &before) == 0; }

/* Go sets the soft limit to one below the hard one. */
void filelimit_restore(void) {
  struct rlimit now;
  if (saved && getrlimit(RLIMIT_NOFILE, &now) == 0 && now.rlim_max == before.rlim_max &&
      now.rlim_cur == now.rlim_max - 1) {
    setrlimit(RLIMIT_NOFILE, &before);
  }
  saved = 0;
}
