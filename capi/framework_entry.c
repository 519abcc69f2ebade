/* The entries for frameworks that have futures and signal handlers of their own. */
#include "enter.h"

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
