#include "library.h"

#include <dlfcn.h>

#define DEFINE(result, symbol, parameters, arguments) \
  static result(*loaded_##symbol) parameters;         \
  result nvs_##symbol parameters { return loaded_##symbol arguments; }
#define DEFINE_VOID(result, symbol, parameters, arguments) \
  static void(*loaded_##symbol) parameters;                \
  void nvs_##symbol parameters { loaded_##symbol arguments; }
NVS_FUNCTIONS(DEFINE, DEFINE_VOID)
NVS_TEAM_FUNCTIONS(DEFINE)

#define RESOLVE(result, symbol, parameters, arguments)                  \
  if ((*(void **)&loaded_##symbol = dlsym(library, #symbol)) == NULL) { \
    return #symbol;                                                     \
  }

const char *nvs_resolve(void *library) {
  NVS_FUNCTIONS(RESOLVE, RESOLVE)
  return NULL;
}

const char *nvs_resolve_teams(void *library) {
  NVS_TEAM_FUNCTIONS(RESOLVE)
  return NULL;
}

int nvs_new_id(nvs_uniqueid *id) {
  *id = (nvs_uniqueid){.version = NVS_VERSION_OF(nvs_uniqueid)};
  return nvs_nvshmemx_get_uniqueid(id);
}

int nvs_start(const nvs_uniqueid *id, int rank, int ranks) {
  /* NVSHMEM may keep their addresses. */
  static nvs_uniqueid kept;
  static nvs_init_attr attr = {
      .version = NVS_VERSION_OF(nvs_init_attr),
      .args = {.version = NVS_VERSION_OF(nvs_init_args),
               .uid_args = {.version = NVS_VERSION_OF(nvs_uniqueid_args)}}};
  kept = *id;
  int result = nvs_nvshmemx_set_attr_uniqueid_args(rank, ranks, &kept, &attr);
  return result != 0 ? result : nvs_nvshmemx_hostlib_init_attr(NVS_INIT_WITH_UNIQUEID, &attr);
}

int nvs_reduce(nvs_reduction *reduction, nvs_team team, nvs_pointer to, nvs_pointer from,
               size_t count, nvs_stream stream) {
  return reduction(team, to, from, count, stream);
}
