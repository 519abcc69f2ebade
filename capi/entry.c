/* The entry points into Go. */
#include "enter.h"

int lccl_version(void) { return LCCL_VERSION; }

lccl_status lccl_store_open(const char *url, int rank, int64_t timeout_ms, lccl_store *store) {
  ENTER_GO(lcclgo_store_open(url, rank, timeout_ms, store));
}

lccl_status lccl_store_create_in_memory(lccl_store *store) {
  ENTER_GO(lcclgo_store_create_in_memory(store));
}

lccl_status lccl_store_create_in_group(lccl_group group, lccl_store *store) {
  ENTER_GO(lcclgo_store_create_in_group(group, store));
}

lccl_status lccl_store_create(const lccl_store_callbacks *callbacks, lccl_store *store) {
  ENTER_GO(lcclgo_store_create(callbacks, store));
}

lccl_status lccl_store_set_host(lccl_store store, const char *host) {
  ENTER_GO(lcclgo_store_set_host(store, host));
}

lccl_status lccl_store_create_for_meeting(lccl_store store, const char *prefix, lccl_store *view) {
  ENTER_GO(lcclgo_store_create_for_meeting(store, prefix, view));
}

lccl_status lccl_store_close(lccl_store store) { ENTER_GO(lcclgo_store_close(store)); }

lccl_status lccl_store_set(lccl_store store, const char *key, const void *value, size_t length,
                           int64_t timeout_ms) {
  ENTER_GO(lcclgo_store_set(store, key, OR_NULL(value, length), length, timeout_ms));
}

lccl_status lccl_store_append(lccl_store store, const char *key, const void *value, size_t length,
                              int64_t timeout_ms) {
  ENTER_GO(lcclgo_store_append(store, key, OR_NULL(value, length), length, timeout_ms));
}

lccl_status lccl_store_get(lccl_store store, const char *key, int64_t timeout_ms, void **value,
                           size_t *length) {
  ENTER_GO(lcclgo_store_get(store, key, timeout_ms, value, length));
}

lccl_status lccl_store_wait(lccl_store store, const char *const *keys, size_t num_keys,
                            int64_t timeout_ms) {
  ENTER_GO(lcclgo_store_wait(store, OR_NULL(keys, num_keys), num_keys, timeout_ms));
}

lccl_status lccl_store_check(lccl_store store, const char *const *keys, size_t num_keys,
                             int64_t timeout_ms, int *all_exist) {
  ENTER_GO(lcclgo_store_check(store, OR_NULL(keys, num_keys), num_keys, timeout_ms, all_exist));
}

lccl_status lccl_store_add(lccl_store store, const char *key, int64_t delta, int64_t timeout_ms,
                           int64_t *sum) {
  ENTER_GO(lcclgo_store_add(store, key, delta, timeout_ms, sum));
}

lccl_status lccl_store_compare_set(lccl_store store, const char *key, const void *expected,
                                   size_t expected_length, const void *desired,
                                   size_t desired_length, int64_t timeout_ms, void **value,
                                   size_t *length) {
  ENTER_GO(lcclgo_store_compare_set(store, key, OR_NULL(expected, expected_length), expected_length,
                                    OR_NULL(desired, desired_length), desired_length, timeout_ms,
                                    value, length));
}

lccl_status lccl_store_delete(lccl_store store, const char *key, int64_t timeout_ms, int *existed) {
  ENTER_GO(lcclgo_store_delete(store, key, timeout_ms, existed));
}

lccl_status lccl_group_create(lccl_store store, int rank, int size,
                              const lccl_group_options *options, lccl_group *group) {
  ENTER_GO(lcclgo_group_create(store, rank, size, options, group));
}

lccl_status lccl_group_create_from_env(const char *url, const lccl_group_options *options,
                                       lccl_group *group) {
  ENTER_GO(lcclgo_group_create_from_env(url, options, group));
}

lccl_status lccl_group_split(lccl_group parent, int color, int key,
                             const lccl_group_options *options, lccl_group *group) {
  ENTER_GO(lcclgo_group_split(parent, color, key, options, group));
}

lccl_status lccl_group_subgroup(lccl_group parent, const int *members, size_t num_members,
                                lccl_store store, const lccl_group_options *options,
                                lccl_group *group) {
  ENTER_GO(lcclgo_group_subgroup(parent, OR_NULL(members, num_members), num_members, store, options,
                                 group));
}

lccl_status lccl_group_create_in_job(lccl_group world, const lccl_group *others, size_t num_others,
                                     lccl_store store, int rank, int size,
                                     const lccl_group_options *options, lccl_group *group) {
  ENTER_GO(lcclgo_group_create_in_job(world, OR_NULL(others, num_others), num_others, store, rank,
                                      size, options, group));
}

lccl_status lccl_store_meet(lccl_store store, int rank, int size, const lccl_group_options *options,
                            char *name) {
  ENTER_GO(lcclgo_store_meet(store, rank, size, options, name));
}

lccl_status lccl_group_shrink(lccl_group parent, const int *exclude, size_t num_exclude,
                              const lccl_group_options *options, lccl_group *group) {
  ENTER_GO(lcclgo_group_shrink(parent, OR_NULL(exclude, num_exclude), num_exclude, options, group));
}

lccl_status lccl_group_get_global_ranks(lccl_group group, int *ranks, size_t num_ranks) {
  ENTER_GO(lcclgo_group_get_global_ranks(group, OR_NULL(ranks, num_ranks), num_ranks));
}

lccl_status lccl_group_on_failure(lccl_group group, lccl_work_callback callback, void *context) {
  ENTER_GO(lcclgo_group_on_failure(group, callback, (uintptr_t)context));
}

lccl_status lccl_group_get_info(lccl_group group, lccl_group_info *info) {
  ENTER_GO(lcclgo_group_get_info(group, info));
}

lccl_status lccl_group_check(lccl_group group) { ENTER_GO(lcclgo_group_check(group)); }

lccl_status lccl_group_set_timeout(lccl_group group, int64_t timeout_ms) {
  ENTER_GO(lcclgo_group_set_timeout(group, timeout_ms));
}

lccl_status lccl_group_abort(lccl_group group, const char *reason) {
  ENTER_GO(lcclgo_group_abort(group, reason));
}

lccl_status lccl_group_destroy(lccl_group group) { ENTER_GO(lcclgo_group_destroy(group)); }

lccl_status lccl_run(lccl_group group, const lccl_request *request, lccl_work *pending) {
  ENTER_GO(lcclgo_run(group, request, pending));
}

lccl_status lccl_start(lccl_group group, const lccl_request *request, lccl_work *work) {
  ENTER_GO(lcclgo_start(group, request, work));
}

lccl_status lccl_work_wait(lccl_work work, int64_t timeout_ms) {
  ENTER_GO(lcclgo_work_wait(work, timeout_ms));
}

lccl_status lccl_work_on_done(lccl_work work, lccl_work_callback callback, void *context) {
  ENTER_GO(lcclgo_work_on_done(work, callback, (uintptr_t)context));
}

lccl_status lccl_work_get_info(lccl_work work, lccl_work_info *info) {
  ENTER_GO(lcclgo_work_get_info(work, info));
}

lccl_status lccl_work_get_rows(lccl_work work, size_t num_rows, int64_t *rows, void *values) {
  ENTER_GO(
      lcclgo_work_get_rows(work, num_rows, OR_NULL(rows, num_rows), OR_NULL(values, num_rows)));
}

lccl_status lccl_work_release(lccl_work work) { ENTER_GO(lcclgo_work_release(work)); }

lccl_status lccl_group_connect_device(lccl_group group, const lccl_launch *launch) {
  ENTER_GO(lcclgo_group_connect_device(group, launch));
}

lccl_status lccl_group_describe_device(lccl_group group, int device, char **text) {
  ENTER_GO(lcclgo_group_describe_device(group, device, text));
}

lccl_status lccl_window_create(lccl_group group, const lccl_window_options *options,
                               lccl_window *window) {
  ENTER_GO(lcclgo_window_create(group, options, window));
}

lccl_status lccl_window_get_memory(lccl_window window, int rank, void **data) {
  ENTER_GO(lcclgo_window_get_memory(window, rank, (uintptr_t *)data));
}

lccl_status lccl_window_free(lccl_window window, int (*interrupted)(void *), void *context) {
  ENTER_GO(lcclgo_window_free(window, interrupted, &context));
}

lccl_status lccl_window_release(lccl_window window) { ENTER_GO(lcclgo_window_release(window)); }

lccl_status lccl_start_or_finish(lccl_group group, const lccl_request *request, lccl_work *work,
                                 lccl_work_info *info) {
  ENTER_GO(lcclgo_start_or_finish(group, request, work, info));
}

lccl_status lccl_work_forward(lccl_work work, lccl_work_callback callback, void *context) {
  ENTER_GO(lcclgo_work_forward(work, callback, (uintptr_t)context));
}

lccl_status lccl_place_reserve(lccl_group group, const lccl_work *works, size_t num_works,
                               lccl_place *place) {
  ENTER_GO(lcclgo_place_reserve(group, OR_NULL(works, num_works), num_works, place));
}

lccl_status lccl_place_enter(lccl_place place) { ENTER_GO(lcclgo_place_enter(place)); }

lccl_status lccl_place_leave(lccl_place place) { ENTER_GO(lcclgo_place_leave(place)); }

lccl_status lccl_work_pause(lccl_work work, lccl_pause *pause) {
  ENTER_GO(lcclgo_work_pause(work, pause));
}

lccl_status lccl_pause_end(lccl_pause pause) { ENTER_GO(lcclgo_pause_end(pause)); }

lccl_status lccl_reconfigure_handle(int global_rank, char *handle) {
  ENTER_GO(lcclgo_reconfigure_handle(global_rank, handle));
}

lccl_status lccl_reconfigure_members(const char *own, const char *const *handles,
                                     size_t num_handles, int *rank, int *global_ranks) {
  ENTER_GO(lcclgo_reconfigure_members(own, OR_NULL(handles, num_handles), num_handles, rank,
                                      OR_NULL(global_ranks, num_handles)));
}

lccl_status lccl_trace_dump(const char *directory) { ENTER_GO(lcclgo_trace_dump(directory)); }

lccl_status lccl_trace_explain(const char *directory, char **text) {
  ENTER_GO(lcclgo_trace_explain(directory, text));
}

lccl_status lccl_trace_export(const char *directory, const char *path) {
  ENTER_GO(lcclgo_trace_export(directory, path));
}

lccl_status lccl_stats(char **json) { ENTER_GO(lcclgo_stats(json)); }

lccl_status lccl_survey(int pid, const char *format, const char *directory, char **report) {
  ENTER_GO(lcclgo_survey(pid, format, directory, report));
}

lccl_status lccl_describe(char **json) { ENTER_GO(lcclgo_describe(json)); }

lccl_status lccl_describe_launch(char **json) { ENTER_GO(lcclgo_describe_launch(json)); }
