/* Programs that could get a wrong result, or lose work, and must not. */
#include "check.h"

static void sum_in_background(lccl_group group, int *value, lccl_work *work) {
  OK(lccl_all_reduce(group, value, value, 1, LCCL_INT32, LCCL_SUM, work));
}

typedef struct {
  lccl_group group;
  int *value;
} sum;

static void sum_in_callback(void *context, lccl_status status, const char *message) {
  sum *s = context;
  CHECK(status == LCCL_OK && message == NULL);
  sum_in_background(s->group, s->value, NULL);
}

/* Rank 1 waits here until rank 0 has passed. */
static void rank_0_first(lccl_group group) {
  OK(my_rank() == 0 ? lccl_send(group, NULL, 0, LCCL_INT8, 1, 0, NULL)
                    : lccl_recv(group, NULL, 0, LCCL_INT8, 0, 0, NULL));
}

void late_callback(void) {
  lccl_group group = join(NULL);
  int values[] = {1, 10, 100, 1000};
  lccl_work first, second;
  if (my_rank() == 1) rank_0_first(group);
  sum_in_background(group, &values[0], &first);
  sum_in_background(group, &values[1], &second);
  if (my_rank() == 1) OK(lccl_work_wait(first, LCCL_FOREVER));
  sum third = {group, &values[2]};
  OK(lccl_work_on_done(first, sum_in_callback, &third));
  if (my_rank() == 0) rank_0_first(group);
  sum_in_background(group, &values[3], NULL);
  HOLDS(values, 2, 20, 200, 2000);
}

void shared_outputs(void) {
  lccl_group group = join(NULL);
  int data[] = {1, 2}, mine = my_rank();
  OK(lccl_run(group,
              REQUEST(.kind = LCCL_ALL_REDUCE, .form = LCCL_COALESCED, .op = LCCL_SUM,
                      OUTPUTS(INTS(data, 2), INTS(data, 2))),
              NULL));
  HOLDS(data, 2, 4);
  INVALID(lccl_run(group,
                   REQUEST(.kind = LCCL_ALL_GATHER, .form = LCCL_LIST, INPUTS(INTS(&mine, 1)),
                           OUTPUTS(INTS(data, 1), INTS(data, 1))),
                   NULL),
          "outputs share memory");
  check_usable(group);
}

static int always(void *unused) { return unused == NULL; }

void destroying(void) {
  lccl_group late = join("late"), failed = join("failed"), stuck = join("stuck");
  lccl_group last = join("last");
  lccl_work work;
  int values[] = {1, 1};
  sleep_ms(1000 * my_rank());
  sum_in_background(late, values, &work);
  OK(lccl_group_destroy(late));
  CHECK(values[0] == 2);

  OK(lccl_all_reduce(failed, values, values, 1 + (size_t)my_rank(), LCCL_INT32, LCCL_SUM, &work));
  FAILS(lccl_group_destroy(failed), LCCL_ERROR_MISMATCH, "nothing had waited");
  FAILS(lccl_group_check(failed), LCCL_ERROR_HANDLE, "is not a group");

  if (my_rank() == 0) {
    OK(lccl_barrier(stuck, &work));
    FAILS(lccl_group_shutdown(stuck, always, NULL), LCCL_ERROR_INTERRUPTED, "it was dropped");
    OK(lccl_leave_groups());
    FAILS(lccl_group_check(last), LCCL_ERROR_CLOSED, "destroyed");
    puts("passed");
    fflush(stdout);
    _exit(0);
  }
  FAILS(lccl_barrier(last, NULL), LCCL_ERROR_PEER_LOST, "rank 0 exited or destroyed the group");
}

static void forwarded(void *status, lccl_status outcome, const char *message) {
  (void)message;
  *(_Atomic lccl_status *)status = outcome;
}

void places(void) {
  lccl_group group = join(NULL);
  int values[] = {1, 10, 100};
  lccl_work first, last;
  lccl_place place;
  sum_in_background(group, &values[0], &first);
  OK(lccl_place_reserve(group, &first, 1, &place));
  if (my_rank() == 0) sum_in_background(group, &values[2], &last);
  INVALID(lccl_place_leave(place), "not the last that this thread has entered");
  OK(lccl_place_enter(place));
  INVALID(lccl_place_enter(place), "entered already");
  sum_in_background(group, &values[1], NULL);
  OK(lccl_place_leave(place));
  FAILS(lccl_place_leave(place), LCCL_ERROR_HANDLE, "is not a place");
  if (my_rank() == 1) sum_in_background(group, &values[2], &last);
  finish(last);
  HOLDS(values, 2, 20, 200);

  static _Atomic lccl_status status = LCCL_PENDING;
  OK(lccl_all_reduce(group, values, values, 1 + (size_t)my_rank(), LCCL_INT32, LCCL_SUM, &last));
  OK(lccl_work_forward(last, forwarded, (void *)&status));
  AWAIT(status == LCCL_ERROR_MISMATCH);
  FAILS(lccl_group_destroy(group), LCCL_ERROR_MISMATCH, "nothing had waited");
}

void finishing_at_once(void) {
  lccl_group group = join(NULL);
  lccl_work work;
  lccl_work_info info = {.size = sizeof info};
  /* Whether a call finishes depends on the other rank's speed. The outcome is the same either way.
   */
  for (int i = 1; i <= 200; i++) {
    int value = i;
    OK(lccl_start_or_finish(
        group, REQUEST(.kind = LCCL_ALL_REDUCE, .op = LCCL_SUM, OUTPUTS(INTS(&value, 1))), &work,
        &info));
    if (work != 0) {
      OK(lccl_work_wait(work, LCCL_FOREVER));
      OK(lccl_work_get_info(work, &info));
      OK(lccl_work_release(work));
    }
    CHECK(value == 2 * i && info.sequence == (uint64_t)i && info.start_ns > 0 &&
          info.end_ns >= info.start_ns);
  }
  /* Sends that finish at once, and those that do not, arrive in the order issued. */
  for (int i = 1; i <= 200; i++) {
    int value = my_rank() == 0 ? i : 0;
    if (my_rank() == 0) {
      OK(lccl_start_or_finish(group, REQUEST(.kind = LCCL_SEND, .peer = 1, INPUTS(INTS(&value, 1))),
                              &work, &info));
      if (work != 0) finish(work);
    } else {
      OK(lccl_recv(group, &value, 1, LCCL_INT32, 0, 0, NULL));
    }
    CHECK(value == i);
  }
  int value = 1;
  if (my_rank() == 1) rank_0_first(group);
  OK(lccl_start_or_finish(
      group, REQUEST(.kind = LCCL_ALL_REDUCE, .op = LCCL_SUM, OUTPUTS(INTS(&value, 1))), &work,
      &info));
  if (my_rank() == 0) {
    CHECK(work != 0);
    rank_0_first(group);
  }
  if (work != 0) finish(work);
  HOLDS(&value, 2);
}

void pausing(void) {
  lccl_group group = join(NULL);
  int value = 1;
  lccl_work work;
  lccl_pause paused;
  if (my_rank() == 1) {
    rank_0_first(group);
    sum_in_background(group, &value, NULL);
    return;
  }
  sum_in_background(group, &value, &work);
  INVALID(lccl_work_pause(work, NULL), "pause is null");
  OK(lccl_work_pause(work, &paused));
  rank_0_first(group);
  CHECK(lccl_work_wait(work, BRIEF_MS) == LCCL_PENDING && value == 1);
  OK(lccl_pause_end(paused));
  FAILS(lccl_pause_end(paused), LCCL_ERROR_HANDLE, "is not a pause");
  finish(work);
  CHECK(value == 2);
}
