/* Calls that succeed, on three ranks. */
#include <stdatomic.h>

#include "check.h"

#define RUN(function, ...)                  \
  do {                                      \
    OK(function(group, __VA_ARGS__, work)); \
    if (work != NULL) finish(*work);        \
  } while (0)

static void run_shorthands(lccl_group group, lccl_work *work) {
  int r = my_rank(), in[3] = {10 * r + 1, 10 * r + 2, 10 * r + 3}, out[6] = {r, -r};
  OK(lccl_barrier(group, work));
  if (work != NULL) finish(*work);
  RUN(lccl_broadcast, out, 2, LCCL_INT32, 2);
  HOLDS(out, 2, -2, 0);
  RUN(lccl_all_reduce, in, out, 3, LCCL_INT32, LCCL_SUM);
  HOLDS(out, 33, 36, 39, 0);
  RUN(lccl_reduce, in, r == 1 ? out : NULL, 2, LCCL_INT32, LCCL_MAX, 1);
  if (r == 1) HOLDS(out, 21, 22, 39);
  RUN(lccl_all_gather, in, out, 2, LCCL_INT32);
  HOLDS(out, 1, 2, 11, 12, 21, 22);
  RUN(lccl_gather, in, r == 2 ? out : NULL, 1, LCCL_INT32, 2);
  if (r == 2) HOLDS(out, 1, 11, 21, 12);
  RUN(lccl_scatter, r == 1 ? in : NULL, out, 1, LCCL_INT32, 1);
  HOLDS(out, 11 + r);
  RUN(lccl_reduce_scatter, in, out, 1, LCCL_INT32, LCCL_SUM);
  HOLDS(out, 33 + 3 * r);
  RUN(lccl_all_to_all, in, out, 1, LCCL_INT32);
  HOLDS(out, 1 + r, 11 + r, 21 + r);
  RUN(lccl_send, in, 2, LCCL_INT32, (r + 2) % 3, 9);
  RUN(lccl_recv, out, 2, LCCL_INT32, (r + 1) % 3, 9);
  HOLDS(out, (r + 1) % 3 * 10 + 1, (r + 1) % 3 * 10 + 2);
}

void shorthands(void) {
  CHECK(lccl_version() == LCCL_VERSION);
  lccl_group group = join(NULL);
  run_shorthands(group, NULL);
  run_shorthands(group, &(lccl_work){0});
  OK(lccl_group_set_timeout(group, 1234));
  lccl_group_info info = info_of(group);
  CHECK(info.rank == my_rank() && info.sequence == 18 && info.timeout_ms == 1234);
  OK(lccl_group_check(group));
  OK(lccl_group_destroy(group));
}

#define RUN_REQUEST(...) OK(lccl_run(group, REQUEST(__VA_ARGS__), NULL))

void requests(void) {
  lccl_group group = join(NULL);
  int r = my_rank(), in[6], out[9] = {0};
  for (int i = 0; i < 6; i++) in[i] = 10 * r + i;
  lccl_tensor transposed = TENSOR(.data = in, .dtype = LCCL_INT32, .ndim = 2,
                                  .shape = (int64_t[]){3, 2}, .strides = (int64_t[]){1, 3});
  RUN_REQUEST(.kind = LCCL_ALL_REDUCE, .op = LCCL_MIN, INPUTS(transposed), OUTPUTS(INTS(out, 6)));
  HOLDS(out, 0, 3, 1, 4, 2, 5);
  RUN_REQUEST(.kind = LCCL_ALL_REDUCE, .op = LCCL_SUM, OUTPUTS(INTS(out, 2)));
  HOLDS(out, 0, 9, 1);
  RUN_REQUEST(.kind = LCCL_ALL_GATHER, INPUTS(INTS(in, r)), OUTPUTS(INTS(out, 3)),
              ARRAY(output_counts, int64_t, 0, 1, 2));
  HOLDS(out, 10, 20, 21);
  RUN_REQUEST(.kind = LCCL_SCATTER, INPUTS(INTS(in, 6)), OUTPUTS(INTS(out, r + 1)),
              ARRAY(input_counts, int64_t, 1, 2, 3));
  HOLDS(out + r, r * (r + 3) / 2);
  RUN_REQUEST(.kind = LCCL_ALL_GATHER, .form = LCCL_LIST, INPUTS(INTS(in, r)),
              OUTPUTS(INTS(NULL, 0), INTS(out + 2, 1), INTS(out, 2)));
  HOLDS(out, 20, 21, 10);
  RUN_REQUEST(.kind = LCCL_ALL_REDUCE, .form = LCCL_COALESCED, .op = LCCL_SUM,
              OUTPUTS(INTS(out + 2, 1), INTS(out, 1)));
  HOLDS(out, 60, 21, 30);
  RUN_REQUEST(.kind = LCCL_ALL_GATHER, .form = LCCL_COALESCED, INPUTS(INTS(in, 1), INTS(in + 4, 2)),
              OUTPUTS(INTS(out, 3), INTS(out + 3, 6)));
  HOLDS(out, 0, 10, 20, 4, 5, 14, 15, 24, 25);
  RUN_REQUEST(.kind = LCCL_ALL_GATHER, .form = LCCL_COALESCED_LIST, INPUTS(INTS(in + 1, 1)),
              OUTPUTS(INTS(out + 2, 1), INTS(out + 1, 1), INTS(out, 1)));
  HOLDS(out, 21, 11, 1);
  RUN_REQUEST(.kind = LCCL_REDUCE_SCATTER, .form = LCCL_COALESCED, .op = LCCL_MAX,
              INPUTS(INTS(in, 3), INTS(in + 3, 3)), OUTPUTS(INTS(out, 1), INTS(out + 1, 1)));
  HOLDS(out, 20 + r, 23 + r);
  RUN_REQUEST(.kind = LCCL_MONITORED_BARRIER, .timeout_ms = INT64_MAX);

  double x = 2;
  RUN_REQUEST(.kind = LCCL_ALL_REDUCE, .op = LCCL_PREMUL_SUM, .factor = r + 0.25,
              OUTPUTS(TENSOR(.data = &x, .dtype = LCCL_FLOAT64, .count = 1)));
  CHECK(x == 7.5);
}

static lccl_work_info work_info(lccl_work work) {
  lccl_work_info info = {.size = sizeof info};
  OK(lccl_work_get_info(work, &info));
  return info;
}

void sparse_rows(void) {
  lccl_group group = join(NULL);
  int r = my_rank(), values[6] = {r + 1, 10 * (r + 1)};
  int64_t rows[3] = {r == 1 ? 2 : 5};
  lccl_request *request =
      REQUEST(.kind = LCCL_SPARSE_ALL_REDUCE, .op = LCCL_SUM, .height = 6, .width = 2,
              INPUTS(TENSOR(.data = rows, .dtype = LCCL_INT64, .count = 1), INTS(values, 2)));
  INVALID(lccl_run(group, request, NULL), "start it in the background");
  lccl_work work;
  OK(lccl_start(group, request, &work));
  OK(lccl_work_wait(work, HANG_MS));
  CHECK(work_info(work).num_rows == 2);
  INVALID(lccl_work_get_rows(work, 3, rows, values), "2 rows, not 3");
  INVALID(lccl_work_get_rows(work, 2, NULL, values), "null");
  INVALID(lccl_work_get_rows(work, 2, rows, NULL), "null");
  OK(lccl_work_get_rows(work, 2, rows, values));
  CHECK(rows[0] == 2 && rows[1] == 5);
  HOLDS(values, 2, 20, 4, 40);
}

void pending_work(void) {
  lccl_group group = join(NULL);
  int data = 7;
  if (my_rank() != 0) { /* wait until rank 0 has seen its work pending */
    OK(lccl_recv(group, NULL, 0, LCCL_INT32, 0, 0, NULL));
    if (my_rank() == 2) OK(lccl_send(group, &data, 1, LCCL_INT32, 0, 1, NULL));
    OK(lccl_barrier(group, NULL));
    return;
  }
  lccl_work barrier, receive;
  data = 0;
  FAILS(lccl_run(group, REQUEST(.kind = LCCL_BARRIER), &barrier), LCCL_PENDING, "");
  OK(lccl_recv(group, &data, 1, LCCL_INT32, LCCL_ANY_SOURCE, 1, &receive));
  FAILS(lccl_work_wait(barrier, 0), LCCL_PENDING, "");
  FAILS(lccl_work_wait(receive, 10), LCCL_PENDING, "");
  FAILS(lccl_work_get_rows(barrier, 0, NULL, NULL), LCCL_PENDING, "");
  lccl_work_info info = work_info(barrier);
  CHECK(llabs(info.start_ns / 1000000000 - time(NULL)) < 60 && info.end_ns == 0);
  CHECK(*lccl_last_error() == '\0');

  for (int r = 1; r < 3; r++) OK(lccl_send(group, NULL, 0, LCCL_INT32, r, 0, NULL));
  OK(lccl_work_wait(barrier, INT64_MAX));
  OK(lccl_work_wait(receive, LCCL_FOREVER));
  info = work_info(barrier);
  CHECK(info.sequence == 1 && info.duration_ns > 0);
  CHECK(info.duration_ns == info.end_ns - info.start_ns);
  CHECK(work_info(receive).source == 2 && data == 7);
}

struct chain {
  lccl_group group;
  int value;
  atomic_int calls;
};

static void triple(void *context, lccl_status status, const char *message) {
  struct chain *c = context;
  CHECK(status == LCCL_OK && message == NULL);
  OK(lccl_all_reduce(c->group, &c->value, &c->value, 1, LCCL_INT32, LCCL_SUM, NULL));
  c->calls++;
}

void collectives_in_callbacks(void) {
  struct chain c = {.group = join(NULL)};
  for (int round = 1; round <= 30; round++) {
    lccl_work work;
    c.value = round;
    OK(lccl_all_reduce(c.group, &c.value, &c.value, 1, LCCL_INT32, LCCL_SUM, &work));
    if (round % 3 == my_rank()) OK(lccl_work_wait(work, LCCL_FOREVER));
    OK(lccl_work_on_done(work, triple, &c));
    OK(lccl_work_release(work));
    OK(lccl_barrier(c.group, NULL));
    CHECK(c.calls == round && c.value == 9 * round);
  }
}

void splitting(void) {
  lccl_group parent = join(NULL), child = 1;
  int r = my_rank();
  FAILS(lccl_group_subgroup(parent, NULL, 0, 0, NULL, &child), LCCL_ERROR_INVALID, "members");
  if (r != 0) {
    int pair[2];
    OK(lccl_group_subgroup(parent, (int[]){2, 1}, 2, 0, NULL, &child));
    OK(lccl_all_gather(child, &r, pair, 1, LCCL_INT32, NULL));
    HOLDS(pair, 2, 1);
    OK(lccl_group_destroy(child));

    /* They could not meet in this store, of which each has its own. */
    lccl_store own;
    lccl_group others[] = {child, parent};
    OK(lccl_store_create_in_memory(&own));
    OK(lccl_group_create_in_job(
        0, others, 2, own, 2 - r, 2,
        OPTIONS(.global_ranks = (int[]){2, 1}, .num_global_ranks = 2, .timeout_ms = HANG_MS),
        &child));
    OK(lccl_all_gather(child, &r, pair, 1, LCCL_INT32, NULL));
    HOLDS(pair, 2, 1);
    OK(lccl_group_destroy(child));
    OK(lccl_store_close(own));
  }
  child = 1;
  OK(lccl_group_split(parent, r == 1 ? LCCL_NO_COLOR : 4, -r, NULL, &child));
  OK(lccl_group_destroy(parent));
  CHECK((child == 0) == (r == 1));
  if (child == 0) return;
  int ranks[2];
  OK(lccl_all_gather(child, &r, ranks, 1, LCCL_INT32, NULL));
  HOLDS(ranks, 2, 0);
  CHECK(info_of(child).timeout_ms == HANG_MS);
}
