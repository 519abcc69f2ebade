// Holds library.h to NVIDIA's headers.
#include <nvshmem_host.h>

#include "backends/nvshmem/internal/library/library.h"
#include "internal/gpusim/testdata/same_abi.h"

#define CHECK(result, symbol, parameters, arguments) SAME_FUNCTION(result parameters, symbol);
NVS_FUNCTIONS(CHECK, CHECK)
NVS_TEAM_FUNCTIONS(CHECK)

#define CHECK_REDUCTION(name, type, op)                                    \
  SAME_FUNCTION(nvs_reduction, nvshmemx_##name##_##op##_reduce_on_stream); \
  SAME_FUNCTION(nvs_reduction, nvshmemx_##name##_##op##_reducescatter_on_stream);
NVSHMEMI_REPT_FOR_BITWISE_REDUCE_TYPES(CHECK_REDUCTION, and)
NVSHMEMI_REPT_FOR_BITWISE_REDUCE_TYPES(CHECK_REDUCTION, or)
NVSHMEMI_REPT_FOR_BITWISE_REDUCE_TYPES(CHECK_REDUCTION, xor)
NVSHMEMI_REPT_FOR_STANDARD_REDUCE_TYPES(CHECK_REDUCTION, min)
NVSHMEMI_REPT_FOR_STANDARD_REDUCE_TYPES(CHECK_REDUCTION, max)
NVSHMEMI_REPT_FOR_STANDARD_REDUCE_TYPES(CHECK_REDUCTION, sum)
NVSHMEMI_REPT_FOR_STANDARD_REDUCE_TYPES(CHECK_REDUCTION, prod)

SAME_TYPE(nvs_stream, cudaStream_t);
SAME_TYPE(nvs_pointer, void *);

SAME_TYPE(nvs_uniqueid, nvshmemx_uniqueid_t);
SAME_FIELD(nvs_uniqueid, version, nvshmemx_uniqueid_t, version);

SAME_TYPE(nvs_uniqueid_args, nvshmemx_uniqueid_args_t);
SAME_FIELD(nvs_uniqueid_args, version, nvshmemx_uniqueid_args_t, version);
SAME_FIELD(nvs_uniqueid_args, id, nvshmemx_uniqueid_args_t, id);
SAME_FIELD(nvs_uniqueid_args, myrank, nvshmemx_uniqueid_args_t, myrank);
SAME_FIELD(nvs_uniqueid_args, nranks, nvshmemx_uniqueid_args_t, nranks);

SAME_TYPE(nvs_init_args, nvshmemx_init_args_v1);
SAME_FIELD(nvs_init_args, version, nvshmemx_init_args_v1, version);
SAME_FIELD(nvs_init_args, uid_args, nvshmemx_init_args_v1, uid_args);

SAME_TYPE(nvs_init_attr, nvshmemx_init_attr_v1);
SAME_FIELD(nvs_init_attr, version, nvshmemx_init_attr_v1, version);
SAME_FIELD(nvs_init_attr, mpi_comm, nvshmemx_init_attr_v1, mpi_comm);
SAME_FIELD(nvs_init_attr, args, nvshmemx_init_attr_v1, args);

SAME_TYPE(nvs_team, nvshmem_team_t);
SAME_TYPE(nvs_team_config, nvshmem_team_config_v2);
SAME_FIELD(nvs_team_config, version, nvshmem_team_config_v2, version);
SAME_FIELD(nvs_team_config, num_contexts, nvshmem_team_config_v2, num_contexts);
SAME_FIELD(nvs_team_config, uniqueid, nvshmem_team_config_v2, uniqueid);
SAME_CONSTANT(NVS_TEAM_CONFIG_VERSION, NVSHMEMI_TEAM_CONFIG_VERSION_2_IDENTIFIER);
SAME_CONSTANT(NVS_TEAM_CONFIG_UNSET, TEAM_CONFIG_SCALAR_INVALID);
SAME_CONSTANT(NVS_TEAM_CONFIG_MASK_UNIQUEID, NVSHMEM_TEAM_CONFIG_MASK_UNIQUEID);

constexpr nvshmemx_uniqueid_t kID = NVSHMEMX_UNIQUEID_INITIALIZER;
constexpr nvshmemx_init_args_v1 kArgs = NVSHMEMX_INIT_ARGS_INITIALIZER;
SAME_CONSTANT(NVS_VERSION_OF(nvs_uniqueid), kID.version);
SAME_CONSTANT(NVS_VERSION_OF(nvs_uniqueid_args), kArgs.uid_args.version);
SAME_CONSTANT(NVS_VERSION_OF(nvs_init_args), kArgs.version);
// Headers that have only the first version have no name for it.
#ifdef NVSHMEM_INIT_ATTR_V1_IDENTIFIER
SAME_CONSTANT(NVS_VERSION_OF(nvs_init_attr), NVSHMEM_INIT_ATTR_V1_IDENTIFIER);
#endif

SAME_CONSTANT(NVS_INIT_WITH_UNIQUEID, NVSHMEMX_INIT_WITH_UNIQUEID);
SAME_CONSTANT(NVS_STATUS_NOT_INITIALIZED, NVSHMEM_STATUS_NOT_INITIALIZED);
SAME_CONSTANT(NVS_STATUS_IS_INITIALIZED, NVSHMEM_STATUS_IS_INITIALIZED);
SAME_CONSTANT(NVS_STATUS_LIMITED_MPG, NVSHMEM_STATUS_LIMITED_MPG);
SAME_CONSTANT(NVS_STATUS_FULL_MPG, NVSHMEM_STATUS_FULL_MPG);
SAME_CONSTANT(NVS_SIGNAL_SET, NVSHMEM_SIGNAL_SET);
SAME_CONSTANT(NVS_SIGNAL_ADD, NVSHMEM_SIGNAL_ADD);
