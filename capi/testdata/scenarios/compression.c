/* The compressed all-reduce. */
#include <math.h>
#include <sys/mman.h>

#include "check.h"

#define FLOATS(first, n) TENSOR(.data = (first), .dtype = LCCL_FLOAT32, .count = (n))
#define SUM_OF(data, ...) \
  REQUEST(.kind = LCCL_ALL_REDUCE, .op = LCCL_SUM, OUTPUTS(FLOATS(data, LENGTH(data))), __VA_ARGS__)
#define INT8 .compression = LCCL_COMPRESS_INT8

/* Each rank is a host. Beside 126, a step is 1, so a quarter is lost unless it is fed back. */
void compression(void) {
  CHECK(setenv("LCCL_TRANSPORT", "tcp", 1) == 0 && setenv("LCCL_SOCKET_IFNAME", "lo", 1) == 0);
  lccl_group group = join(NULL);
  float residual[2] = {0}, arrived = 0;
  for (int step = 0; step < 4; step++) {
    float alone[] = {126, 0.25f, -INFINITY, NAN}, fed[] = {126, 0.25f};
    OK(lccl_run(group, SUM_OF(alone, INT8), NULL));
    CHECK(alone[0] == 252 && alone[1] == 0 && alone[2] == -INFINITY && isnan(alone[3]));
    lccl_work work;
    OK(lccl_start(group, SUM_OF(fed, INT8, .residual = residual, .residual_count = 2), &work));
    finish(work);
    arrived += fed[1];
  }
  CHECK(arrived > 1.999f && arrived < 2.001f);
  FAILS(lccl_run(group, SUM_OF(residual, .compression = my_rank()), NULL), LCCL_ERROR_MISMATCH,
        "int8");
}

void bad_compression(void) {
  lccl_group group = join(NULL);
  float data[2] = {0}, residual[2] = {0};
#define REFUSED(text, ...) INVALID(lccl_run(group, SUM_OF(data, __VA_ARGS__), NULL), text)
  REFUSED("unknown compression(2)", .compression = 2);
  REFUSED("unknown compression(257)", .compression = 257);
  REFUSED("residual is null", INT8, .residual_count = 2);
  REFUSED("overflows", INT8, .residual = residual, .residual_count = SIZE_MAX);
  REFUSED("the residual has 0 elements", INT8, .residual = residual);
  REFUSED("overlaps", INT8, .residual = data, .residual_count = 2);
  REFUSED("only a compressed all_reduce", .residual = residual, .residual_count = 2);
  check_usable(group);
}

/* A caller that was compiled with the lccl.h of 0.1.0, whose request ends where the memory does. */
void request_without_compression(void) {
  enum { RELEASED_SIZE = 208 };
  lccl_group group = join(NULL);
  size_t page = (size_t)getpagesize();
  char *memory = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  CHECK(memory != MAP_FAILED && mprotect(memory + page, page, PROT_NONE) == 0);
  float data[] = {1.5f};
  lccl_request *request = (lccl_request *)(memory + page - RELEASED_SIZE);
  memcpy(request, SUM_OF(data, .tag = 0), RELEASED_SIZE);
  request->size = RELEASED_SIZE;
  OK(lccl_run(group, request, NULL));
  lccl_work work;
  OK(lccl_start(group, request, &work));
  finish(work);
  CHECK(data[0] == 6);
  request->op = LCCL_BAND;
  INVALID(lccl_run(group, request, NULL), "cannot use BAND");
}
