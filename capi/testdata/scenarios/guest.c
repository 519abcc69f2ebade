/* Living in someone else's process. */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "check.h"

enum { THREADS = 4 };
static lccl_store shared;

static void *run_rank(void *rank) {
  lccl_group group;
  OK(lccl_group_create(shared, (int)(intptr_t)rank, THREADS, NULL, &group));
  for (int i = 0; i < 100; i++) check_usable(group);
  OK(lccl_group_destroy(group));
  return NULL;
}

void ranks_as_threads(void) {
  pthread_t threads[THREADS];
  OK(lccl_store_create_in_memory(&shared));
  for (intptr_t r = 0; r < THREADS; r++)
    CHECK(!pthread_create(&threads[r], NULL, run_rank, (void *)r));
  for (int r = 0; r < THREADS; r++) CHECK(!pthread_join(threads[r], NULL));
}

/* Counts the descriptors, and the mappings, that would keep a rank's resources alive. */
static int count_resources(void) {
  int count = 0;
  char text[4096];
  DIR *folder = opendir("/proc/self/fd");
  for (struct dirent *entry; (entry = readdir(folder)) != NULL;) {
    ssize_t length = readlinkat(dirfd(folder), entry->d_name, text, sizeof text - 1);
    text[length < 0 ? 0 : length] = '\0';
    int ours = strstr(text, "memfd:") || strstr(text, "socket:") || strstr(text, "/store");
    count += ours && atoi(entry->d_name) > STDERR_FILENO;
  }
  closedir(folder);
  FILE *maps = fopen("/proc/self/maps", "r");
  while (fgets(text, sizeof text, maps) != NULL) count += strstr(text, "memfd:") != NULL;
  fclose(maps);
  return count;
}

void forked_child(void) {
  int inherited = count_resources(), hosts[2], status;
  lccl_store store;
  OK(lccl_store_open(getenv("STORE"), my_rank(), HANG_MS, &store));
  OK(lccl_group_destroy(join("freed"))); /* so that the pipe reuses numbers that were ours */
  CHECK(pipe(hosts) == 0);
  lccl_group group = join(NULL);
  CHECK(count_resources() > inherited);
  pid_t child = fork();
  if (child == 0) {
    FAILS(lccl_barrier(group, NULL), LCCL_ERROR_FORKED, "forked");
    FAILS(lccl_all_gather(group, NULL, NULL, 0, LCCL_INT8, NULL), LCCL_ERROR_FORKED, "forked");
    FAILS(lccl_store_create_in_memory(&store), LCCL_ERROR_FORKED, "forked");
    FAILS(lccl_group_destroy(group), LCCL_ERROR_FORKED, "forked");
    CHECK(count_resources() == inherited);
    CHECK(write(hosts[1], "", 1) == 1);
    exit(0);
  }
  CHECK(waitpid(child, &status, 0) == child && status == 0);
  check_usable(group);
}

void exit_without_destroy(void) {
  lccl_group group = join(NULL);
  int r = my_rank(), pid = getpid();
  OK(lccl_broadcast(group, &pid, 1, LCCL_INT32, 2, NULL));
  if (r == 2) return;
  char path[32];
  snprintf(path, sizeof path, "/proc/%d", pid);
  AWAIT(access(path, F_OK) != 0);
  /* A wait this long looks for dead ranks. */
  if (r == 0) sleep_ms(3 * BRIEF_MS);
  OK(r == 0 ? lccl_send(group, &r, 1, LCCL_INT32, 1, 0, NULL)
            : lccl_recv(group, &pid, 1, LCCL_INT32, 0, 0, NULL));
  OK(r == 1 ? lccl_send(group, &r, 1, LCCL_INT32, 0, 0, NULL)
            : lccl_recv(group, &pid, 1, LCCL_INT32, 1, 0, NULL));
  FAILS(lccl_barrier(group, NULL), LCCL_ERROR_PEER_LOST, "rank 2 exited");
}

static void spoil_float_mode(void *context, lccl_status status, const char *message) {
  (void)context, (void)status, (void)message;
  flush_to_zero();
}

/* The loader has set flush-to-zero, which would make each of these sums 0. */
void denormals(void) {
  lccl_group group = join(NULL);
  for (int round = 0; round < 30; round++) {
    uint32_t bits[100];
    for (size_t i = 0; i < LENGTH(bits); i++) bits[i] = i;
    lccl_work work, *background = round % 3 == 0 ? NULL : &work;
    OK(lccl_all_reduce(group, bits, bits, LENGTH(bits), LCCL_FLOAT32, LCCL_SUM, background));
    if (round % 3 == 1) {
      OK(lccl_work_on_done(work, spoil_float_mode, (void *)1));
      AWAIT(lccl_work_wait(work, 0) == LCCL_OK); /* on one of lccl's threads */
    }
    if (background != NULL) finish(work);
    for (size_t i = 0; i < LENGTH(bits); i++) CHECK(bits[i] == 3 * i);
    CHECK(flushes_to_zero());
  }
}

/* Each new thread enters Go with a small stack, which Go checks for bad pointers as it grows. */
static void *use_dangling_pointers(void *group_handle) {
  lccl_group group = *(lccl_group *)group_handle;
  void *dangling = (void *)8, *value;
  size_t length;
  OK(lccl_store_set(shared, "key", dangling, 0, HANG_MS));
  OK(lccl_all_reduce(group, dangling, dangling, 0, LCCL_INT64, LCCL_SUM, NULL));
  lccl_tensor empty = TENSOR(.data = dangling, .dtype = LCCL_INT8, .ndim = 1,
                             .shape = (int64_t[]){0}, .strides = (int64_t[]){1});
  OK(lccl_run(
      group,
      REQUEST(.kind = LCCL_ALL_TO_ALL, INPUTS(empty), OUTPUTS(empty), .input_counts = dangling),
      NULL));
  OK(lccl_run(group, REQUEST(.kind = LCCL_BARRIER, .inputs = dangling), NULL));
  OK(lccl_store_wait(shared, dangling, 0, HANG_MS));
  OK(lccl_store_compare_set(shared, "key", dangling, 0, dangling, 0, HANG_MS, &value, &length));
  free(value);
  return NULL;
}

/* An empty slice in Rust has a small address that is not null. */
void dangling_empty_arrays(void) {
  lccl_group group;
  pthread_t thread;
  OK(lccl_store_create_in_memory(&shared));
  OK(lccl_group_create(shared, 0, 1, OPTIONS(.global_ranks = (int *)4), &group));
  CHECK(!pthread_create(&thread, NULL, use_dangling_pointers, &group));
  CHECK(!pthread_join(thread, NULL));
}

static lccl_group alone(void) {
  lccl_group group;
  OK(lccl_store_create_in_memory(&shared));
  OK(lccl_group_create(shared, 0, 1, NULL, &group));
  return group;
}

void forking_before_the_first_call(void) {
  int status;
  pid_t child = fork();
  check_usable(alone());
  if (child == 0) exit(0);
  CHECK(waitpid(child, &status, 0) == child && status == 0);
}

/* The signals are blocked only after the library's threads have started. One that any of those
 * took would end the process, or be lost. */
void signals_by_sigwait(void) {
  lccl_group group = join(NULL);
  lccl_work work;
  OK(lccl_barrier(group, &work));
  finish(work);
  int signals[] = {SIGTERM, SIGINT,  SIGHUP,  SIGQUIT, SIGUSR1, SIGALRM,
                   SIGCHLD, SIGPROF, SIGPIPE, SIGURG,  SIGRTMAX};
  for (size_t i = 0; i < LENGTH(signals); i++) {
    sigset_t one;
    sigemptyset(&one);
    sigaddset(&one, signals[i]);
    CHECK(!pthread_sigmask(SIG_BLOCK, &one, NULL) && !kill(getpid(), signals[i]));
    sleep_ms(5); /* for another thread to take it */
    check_usable(group);
    CHECK(sigtimedwait(&one, NULL, &(struct timespec){0}) == signals[i]);
  }
}

static rlim_t set_limit(int resource, rlim_t soft) {
  struct rlimit limit;
  CHECK(!getrlimit(resource, &limit));
  CHECK(!setrlimit(resource, &(struct rlimit){soft, limit.rlim_max}));
  return limit.rlim_cur;
}

static void *keep_mask(void *unused) {
  sigset_t all, before, after;
  sigfillset(&all);
  CHECK(!pthread_sigmask(SIG_SETMASK, &all, NULL) && !pthread_sigmask(SIG_SETMASK, NULL, &before));
  check_usable(alone());
  CHECK(!pthread_sigmask(SIG_SETMASK, NULL, &after));
  for (int s = 1; s < NSIG; s++) CHECK(sigismember(&before, s) == sigismember(&after, s));
  return unused;
}

void masks_and_limits_stay(void) {
  set_limit(RLIMIT_NOFILE, 200);
  for (int i = 0; i < 2; i++) { /* The first starts the runtime, and the second finds it running. */
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, keep_mask, NULL) && !pthread_join(thread, NULL));
  }
  CHECK(set_limit(RLIMIT_NOFILE, 200) == 200);
}

static long status_field(const char *format) {
  char line[256];
  long value = -1;
  FILE *status = fopen("/proc/self/status", "r");
  while (fgets(line, sizeof line, status) != NULL) sscanf(line, format, &value);
  fclose(status);
  return value;
}

/* RLIMIT_NPROC does not bind root. */
static void become_a_plain_user(void) { CHECK(getuid() != 0 || !setuid(65534)); }

void limits_before_the_first_call(void) {
  const struct {
    int resource;
    rlim_t soft;
    const char *name;
  } limits[] = {
      {RLIMIT_AS, (status_field("VmSize: %ld") << 10) + (1 << 30), "ulimit -v (RLIMIT_AS) is"},
      {RLIMIT_DATA, (status_field("VmData: %ld") << 10) + (1 << 25), "ulimit -d (RLIMIT_DATA) is"},
      {RLIMIT_NPROC, 1, "ulimit -u (RLIMIT_NPROC), which is 1,"},
      {RLIMIT_NOFILE, 4, "ulimit -n (RLIMIT_NOFILE) is 4"},
  };
  become_a_plain_user();
  for (size_t i = 0; i < LENGTH(limits); i++) {
    rlim_t before = set_limit(limits[i].resource, limits[i].soft);
    FAILS(lccl_initialize(), LCCL_ERROR_SYSTEM, limits[i].name);
    FAILS(lccl_store_create_in_memory(&shared), LCCL_ERROR_SYSTEM, limits[i].name);
    set_limit(limits[i].resource, before);
    CHECK(status_field("Threads: %ld") == 1);
  }
  OK(lccl_initialize());
  check_usable(alone());
}

/* Whatever the limit, Go's runtime either starts or is not let start. */
void every_limit_on_address_space(void) {
  int started = 0, refused = 0;
  for (rlim_t mib = 1200; mib < 2400; mib += 13) {
    int status;
    pid_t child = fork();
    if (child == 0) {
      lccl_group group;
      set_limit(RLIMIT_AS, (status_field("VmSize: %ld") << 10) + (mib << 20));
      lccl_status made = lccl_store_create_in_memory(&shared);
      if (made == LCCL_OK) made = lccl_group_create(shared, 0, 1, NULL, &group);
      if (made == LCCL_OK) check_usable(group);
      if (made != LCCL_OK) FAILS(made, LCCL_ERROR_SYSTEM, "ulimit -v");
      _exit(made == LCCL_OK ? 0 : 100);
    }
    CHECK(waitpid(child, &status, 0) == child && WIFEXITED(status));
    CHECK(WEXITSTATUS(status) == 0 || WEXITSTATUS(status) == 100);
    ++*(WEXITSTATUS(status) == 0 ? &started : &refused);
  }
  CHECK(started > 0 && refused > 0);
}

/* Go's heap has to grow by more than one step of 64 MiB after the program has taken all else. */
void address_space_used_up_by_the_program(void) {
  static char value[1 << 20];
  char key[16];
  lccl_group group = alone(), another;
  set_limit(RLIMIT_AS, status_field("VmSize: %ld") << 10);
  for (int i = 0; i < 80; i++) {
    while (mmap(NULL, 1 << 16, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED)
      continue;
    snprintf(key, sizeof key, "%d", i);
    OK(lccl_store_set(shared, key, value, sizeof value, HANG_MS));
  }
  check_usable(group);
  FAILS(lccl_group_create(shared, 0, 1, OPTIONS(.name = "another"), &another), LCCL_ERROR_SYSTEM,
        "ulimit -v");
}

enum { CALLBACKS = 20 };
static pthread_barrier_t all_running;

static void meet_the_others(void *context, lccl_status status, const char *message) {
  (void)context, (void)message;
  CHECK(status == LCCL_OK);
  pthread_barrier_wait(&all_running);
}

/* There are more of them than the threads that callbacks start with. */
void callbacks_that_wait_for_each_other(void) {
  lccl_group group = join(NULL);
  int values[CALLBACKS] = {0}, receiving = my_rank() == 0;
  Dl_info own; /* The callbacks may still be returning when the loader closes this library. */
  CHECK(dladdr(&all_running, &own) && dlopen(own.dli_fname, RTLD_NOW | RTLD_NODELETE));
  CHECK(!pthread_barrier_init(&all_running, NULL, CALLBACKS + 1));
  for (int tag = 0; receiving && tag < CALLBACKS; tag++) {
    lccl_work work;
    OK(lccl_recv(group, &values[tag], 1, LCCL_INT32, 1, tag, &work));
    OK(lccl_work_on_done(work, meet_the_others, NULL));
    OK(lccl_work_release(work));
  }
  check_usable(group);
  for (int tag = 0; !receiving && tag < CALLBACKS; tag++) {
    OK(lccl_send(group, &tag, 1, LCCL_INT32, 0, tag, NULL));
  }
  if (receiving) pthread_barrier_wait(&all_running);
  for (int tag = 0; receiving && tag < CALLBACKS; tag++) CHECK(values[tag] == tag);
  check_usable(group);
}
