/* Stores, in one process. */
#include <pthread.h>

#include "../host/table.h"
#include "check.h"

static void use_store(lccl_store s) {
  const char *keys[] = {"a", "b"};
  void *value;
  size_t length;
  int64_t sum;
  int yes;
  OK(lccl_store_set(s, "a", "x\0y", 3, LCCL_FOREVER));
  OK(lccl_store_get(s, "a", INT64_MAX, &value, &length));
  CHECK(length == 3 && !memcmp(value, "x\0y", 3));
  free(value);
  OK(lccl_store_check(s, keys, 2, HANG_MS, &yes));
  CHECK(!yes);
  FAILS(lccl_store_wait(s, keys, 2, 10), LCCL_ERROR_TIMEOUT, "\"b\"");
  FAILS(lccl_store_get(s, "b", 0, &value, &length), LCCL_ERROR_TIMEOUT, "\"b\"");
  FAILS(lccl_store_add(s, "a", 1, HANG_MS, &sum), LCCL_ERROR_STORE, "\"a\"");

  OK(lccl_store_compare_set(s, "b", "1", 1, "2", 1, HANG_MS, &value, &length));
  CHECK(value == NULL);
  OK(lccl_store_compare_set(s, "b", NULL, 0, NULL, 0, HANG_MS, &value, &length));
  CHECK(value != NULL && length == 0);
  free(value);
  OK(lccl_store_wait(s, keys, 2, HANG_MS));
  OK(lccl_store_check(s, keys, 2, HANG_MS, &yes));
  CHECK(yes);
  for (int round = 0; round < 2; round++) {
    OK(lccl_store_delete(s, "b", HANG_MS, &yes));
    CHECK(yes == (round == 0));
    OK(lccl_store_add(s, "n", -5, HANG_MS, &sum));
  }
  CHECK(sum == -10);

  lccl_group group;
  OK(lccl_group_create(s, 0, 1, NULL, &group));
  OK(lccl_store_close(s));
  check_usable(group);
}

static void append_equal_values(lccl_store s) {
  void *value;
  size_t length;
  OK(lccl_store_append(s, "log", "x\0", 2, HANG_MS));
  OK(lccl_store_append(s, "log", NULL, 0, HANG_MS));
  OK(lccl_store_append(s, "log", "x\0", 2, HANG_MS));
  OK(lccl_store_get(s, "log", HANG_MS, &value, &length));
  CHECK(length == 4 && !memcmp(value, "x\0x\0", 4));
  free(value);
}

/* Go's own copy of the environment does not have what this program sets. */
static void keep_jobs_apart(void) {
  const char *jobs[] = {"a", "b", "a"}, *key = "here";
  for (int i = 0; i < 3; i++) {
    lccl_store s, view;
    int64_t arrivals;
    setenv("LCCL_JOB_ID", jobs[i], 1);
    OK(lccl_store_open(getenv("STORE"), 0, HANG_MS, &s));
    OK(lccl_store_create_for_meeting(s, NULL, &view));
    FAILS(lccl_store_wait(view, &key, 1, 10), LCCL_ERROR_TIMEOUT, "job is LCCL_JOB_ID=");
    OK(lccl_store_add(view, "arrivals", 1, HANG_MS, &arrivals));
    CHECK(arrivals == (i == 2 ? 2 : 1));
    OK(lccl_store_close(view));
    OK(lccl_store_add(s, "arrivals", 1, HANG_MS, &arrivals));
    CHECK(arrivals == i + 1);
    OK(lccl_store_close(s));
  }
}

static int releases;

static void count_release(void *context) { (void)context, releases++; }

struct attendee {
  lccl_store store;
  char name[LCCL_MEETING_NAME_SIZE];
};

static void *attend_as_rank_1(void *context) {
  struct attendee *a = context;
  OK(lccl_store_meet(a->store, 1, 2, NULL, a->name));
  return NULL;
}

static void meet_with_the_fewest_callbacks(void) {
  struct attendee other;
  char names[2][LCCL_MEETING_NAME_SIZE];
  int existed;
  lccl_store_callbacks table = new_table();
  table.check = NULL, table.compare_set = NULL, table.remove = NULL;
  OK(lccl_store_create(&table, &other.store));
  for (int i = 0; i < 2; i++) {
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, attend_as_rank_1, &other));
    OK(lccl_store_meet(other.store, 0, 2, NULL, names[i]));
    CHECK(!pthread_join(thread, NULL));
    CHECK(strlen(names[i]) == LCCL_MEETING_NAME_SIZE - 1 && !strcmp(names[i], other.name));
  }
  CHECK(strcmp(names[0], names[1]));
  FAILS(lccl_store_meet(other.store, 0, 2, NULL, NULL), LCCL_ERROR_INVALID, "name is null");
  FAILS(lccl_store_delete(other.store, "k", HANG_MS, &existed), LCCL_ERROR_UNSUPPORTED, "remove");
  OK(lccl_store_close(other.store));
}

void every_store(void) {
  meet_with_the_fewest_callbacks();
  lccl_store s;
  OK(lccl_store_create_in_memory(&s));
  append_equal_values(s);
  use_store(s);
  OK(lccl_store_open(getenv("STORE"), 0, HANG_MS, &s));
  append_equal_values(s);
  use_store(s);
  OK(lccl_store_open(NULL, 0, HANG_MS, &s));
  append_equal_values(s);
  INVALID(lccl_store_set_host(s, "localhost"), "knows its own host");
  use_store(s);
  lccl_store_callbacks table = new_table();
  table.release = count_release;
  OK(lccl_store_create(&table, &s));
  memset(&table, 0, sizeof table);
  OK(lccl_store_set_host(s, NULL));
  OK(lccl_store_set_host(s, "localhost"));
  FAILS(lccl_store_append(s, "log", "x", 1, HANG_MS), LCCL_ERROR_UNSUPPORTED, "cannot append");
  use_store(s);
  CHECK(releases == 1);
  keep_jobs_apart();
}

static void *wait_for_ever(void *store) {
  lccl_status status = lccl_store_wait(*(lccl_store *)store, &(const char *){"never"}, 1, -1);
  CHECK(status == LCCL_ERROR_STORE || status == LCCL_ERROR_HANDLE);
  return NULL;
}

void closing_a_store_releases_its_waiters(void) {
  lccl_store stores[2];
  lccl_store_callbacks table = new_table();
  OK(lccl_store_create_in_memory(&stores[0]));
  OK(lccl_store_create(&table, &stores[1]));
  for (int i = 0; i < 2; i++) {
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, wait_for_ever, &stores[i]));
    sleep_ms(BRIEF_MS);
    OK(lccl_store_close(stores[i]));
    CHECK(!pthread_join(thread, NULL));
  }
}

static int break_down(void *context, const char *key, int64_t delta, int64_t *sum,
                      lccl_reply *reply) {
  (void)context, (void)key, (void)delta, (void)sum;
  INVALID(lccl_reply_set(reply, NULL, 1), "null");
  FAILS(lccl_reply_set(reply, "", SIZE_MAX), LCCL_ERROR_SYSTEM, "no memory");
  OK(lccl_reply_set(reply, "disk\0full", 9));
  return 28;
}

static int see_a_key_that_is_gone(void *context, const char *key, int *exists, lccl_reply *reply) {
  (void)context, (void)key, (void)reply;
  *exists = 1;
  return LCCL_OK;
}

void bad_store_calls(void) {
  lccl_store s;
  void *value;
  size_t length;
  const char *key = NULL;
  lccl_store_callbacks table = new_table();
  INVALID(lccl_store_create_in_memory(NULL), "store is null");
  INVALID(lccl_store_open("file:///", 0, 1, NULL), "store is null");
  INVALID(lccl_store_open("ftp://x", 0, 1, &s), "unknown scheme");
  INVALID(lccl_store_create(NULL, &s), "is null");
  INVALID(lccl_store_create(&(lccl_store_callbacks){0}, &s), "size field");
  INVALID(lccl_store_create(&(lccl_store_callbacks){.size = sizeof table}, &s), "is null");
  INVALID(lccl_reply_set(NULL, "", 0), "null");

  table.add = break_down;
  table.check = see_a_key_that_is_gone;
  OK(lccl_store_create(&table, &s));
  FAILS(lccl_store_get(s, "k", 10, &value, &length), LCCL_ERROR_TIMEOUT, "\"k\"");
  FAILS(lccl_store_add(s, "k", 1, HANG_MS, &(int64_t){0}), LCCL_ERROR_STORE, "28: disk\\0full");
  INVALID(lccl_store_set(s, NULL, "", 0, 1), "key is null");
  INVALID(lccl_store_set(s, "k", NULL, 1, 1), "value is null");
  INVALID(lccl_store_set(s, "k", "", SIZE_MAX, 1), "more than");
  INVALID(lccl_store_set(s, "k", "", 0, -2), "negative");
  INVALID(lccl_store_append(s, "k", NULL, 1, 1), "value is null");
  INVALID(lccl_store_create_for_meeting(s, "", NULL), "store is null");
  INVALID(lccl_store_get(s, "k", 1, NULL, &length), "null");
  INVALID(lccl_store_get(s, "k", 1, &value, NULL), "null");
  INVALID(lccl_store_wait(s, NULL, 1, 1), "keys is null");
  INVALID(lccl_store_wait(s, &key, 1, 1), "key is null");
  INVALID(lccl_store_wait(s, &key, SIZE_MAX, 1), "more than");
  INVALID(lccl_store_check(s, NULL, 0, 1, NULL), "null");
  INVALID(lccl_store_add(s, "k", 1, 1, NULL), "null");
  INVALID(lccl_store_compare_set(s, "k", NULL, 1, "", 0, 1, &value, &length), "value is null");
  INVALID(lccl_store_compare_set(s, "k", "", 0, "", SIZE_MAX, 1, &value, &length), "more than");
  INVALID(lccl_store_compare_set(s, "k", "", 0, "", 0, 1, NULL, NULL), "null");
  INVALID(lccl_store_delete(s, "k", 1, NULL), "null");
}

void status_names(void) {
  for (int status = LCCL_OK; status <= LCCL_ERROR_INTERNAL; status++) {
    CHECK(!strncmp(lccl_status_name(status), "LCCL_", 5));
  }
  CHECK(!strcmp(lccl_status_name(LCCL_ERROR_TIMEOUT), "LCCL_ERROR_TIMEOUT"));
  CHECK(strstr(lccl_status_name(-1), "unknown") != NULL);
}

void reconfiguring(void) {
  char own[LCCL_RECONFIGURE_HANDLE_SIZE], other[LCCL_RECONFIGURE_HANDLE_SIZE];
  OK(lccl_reconfigure_handle(7, own));
  OK(lccl_reconfigure_handle(3, other));
  CHECK(strlen(own) == LCCL_RECONFIGURE_HANDLE_SIZE - 1);
  const char *handles[] = {other, own, NULL};
  int rank, ranks[3];
  OK(lccl_reconfigure_members(own, handles, 2, &rank, ranks));
  CHECK(rank == 1 && ranks[0] == 3 && ranks[1] == 7);
  OK(lccl_reconfigure_handle(7, other));
  OK(lccl_reconfigure_members(other, handles, 2, &rank, ranks));
  CHECK(rank == 0 && ranks[0] == -1 && ranks[1] == -1);

  INVALID(lccl_reconfigure_handle(7, NULL), "handle is null");
  INVALID(lccl_reconfigure_members(own, handles, 1, &rank, ranks), "own handle");
  INVALID(lccl_reconfigure_members(own, handles, 3, &rank, ranks), "a handle is null");
  INVALID(lccl_reconfigure_members(own, handles, 2, &rank, NULL), "global_ranks is null");
}
