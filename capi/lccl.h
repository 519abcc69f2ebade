/* lccl: collective communication between processes or threads.
 *
 * Every function may be called from any thread. One that fails returns a
 * status other than LCCL_OK and leaves a message for lccl_last_error; none
 * crashes on a null pointer, a stale handle, an unknown enum or a count that
 * overflows. A forked child cannot use a library that its parent has called:
 * there every call returns LCCL_ERROR_FORKED. The library cannot be unloaded.
 *
 * Structs start with their own size, so that they can grow. Set it to sizeof,
 * and set the fields that you do not use to zero.
 */
#ifndef LCCL_H
#define LCCL_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define LCCL_VERSION_MAJOR 0
#define LCCL_VERSION_MINOR 1
#define LCCL_VERSION_PATCH 0
#define LCCL_VERSION (LCCL_VERSION_MAJOR * 10000 + LCCL_VERSION_MINOR * 100 + LCCL_VERSION_PATCH)

/* The LCCL_VERSION of the library that is loaded. */
int lccl_version(void);

/* Errors ------------------------------------------------------------------ */

typedef enum lccl_status {
  LCCL_OK = 0,
  /* Not an error: the operation goes on. */
  LCCL_PENDING = 1,
  /* A bad argument. Nothing was sent, and the group stays usable. */
  LCCL_ERROR_INVALID = 2,
  /* A handle that is zero, released, or of another type. */
  LCCL_ERROR_HANDLE = 3,
  /* A valid request that cannot be served here. */
  LCCL_ERROR_UNSUPPORTED = 4,
  /* The next five are final: every later operation of the group fails too. */
  LCCL_ERROR_MISMATCH = 5,  /* Ranks disagree about an operation. */
  LCCL_ERROR_TIMEOUT = 6,   /* A rank, or a store's key, did not come in time. */
  LCCL_ERROR_PEER_LOST = 7, /* A rank died, or left while still needed. */
  LCCL_ERROR_ABORTED = 8,   /* A rank aborted the group. */
  LCCL_ERROR_CLOSED = 9,    /* This rank destroyed the group. */
  /* The store failed. */
  LCCL_ERROR_STORE = 10,
  /* The operating system refused memory, a thread, a descriptor or a socket. */
  LCCL_ERROR_SYSTEM = 11,
  /* The caller's `interrupted` callback asked to stop. */
  LCCL_ERROR_INTERRUPTED = 12,
  /* This process was forked after its parent had called the library. */
  LCCL_ERROR_FORKED = 13,
  /* A bug in lccl. */
  LCCL_ERROR_INTERNAL = 14,
  /* Final, like LCCL_ERROR_PEER_LOST: the network does not reach a rank, which may be alive. */
  LCCL_ERROR_UNREACHABLE = 15
} lccl_status;

/* A status's name, such as "LCCL_ERROR_TIMEOUT". Never null. */
const char *lccl_status_name(lccl_status status);

/* The message of the last call that failed on this thread: the group, the
 * operation, its number and the cause. Valid until the next one fails. */
const char *lccl_last_error(void);

/* The first rank, in its group, that the last error blames, or -1. A mismatch
 * blames both sides unless one of them is seen to be most of the group. */
int lccl_last_error_rank(void);

/* Starts the library's threads now. That is optional, as the first call that
 * needs them does it. If a limit of the process leaves no room for them, the
 * status is LCCL_ERROR_SYSTEM, and the call can be repeated. */
lccl_status lccl_initialize(void);

/* Handles are never 0, and never used twice. */
typedef uint64_t lccl_store;
typedef uint64_t lccl_group;
typedef uint64_t lccl_work;
typedef uint64_t lccl_window;
typedef uint64_t lccl_place;
typedef uint64_t lccl_pause;

/* As the timeout of a store call or of lccl_work_wait: no limit. A store call
 * with a timeout of 0 is out of time before it begins. */
#define LCCL_FOREVER (-1)

/* Stores ------------------------------------------------------------------
 *
 * A store is a key-value table where ranks meet. Keys are C strings; values
 * are any bytes. */

/* Opens file:///path, tcp://host:port, redis://host:port/db or
 * rediss://host:port/db. With tcp, rank 0 runs the server. A null url means the
 * store that torchrun's variables describe.
 *
 * Groups of different jobs can meet in one file or Redis server at once. The
 * environment, as it is at this call, says which job this is: LCCL_JOB_ID, or
 * else the launcher's variables. It may also give LCCL_REDIS_PASSWORD. */
lccl_status lccl_store_open(const char *url, int rank, int64_t timeout_ms, lccl_store *store);

/* A store for ranks that are threads of this process. */
lccl_status lccl_store_create_in_memory(lccl_store *store);

/* Where a store callback leaves its value or, if it fails, its message. */
typedef struct lccl_reply lccl_reply;

/* Copies `length` bytes into `reply`, replacing what it held. */
lccl_status lccl_reply_set(lccl_reply *reply, const void *data, size_t length);

/* A store of the caller's own. Callbacks return LCCL_OK or an error, and run on any
 * thread, several at once. None may wait for a key: for one that is absent,
 * `get` returns LCCL_PENDING, and lccl asks again. Groups need only `set`, `get`
 * and `add`. Without `check`, lccl uses `get`; `compare_set` and `remove` may be null. */
typedef struct lccl_store_callbacks {
  size_t size;
  void *context;
  int (*set)(void *context, const char *key, const void *value, size_t length, lccl_reply *reply);
  int (*get)(void *context, const char *key, lccl_reply *reply);
  int (*check)(void *context, const char *key, int *exists, lccl_reply *reply);
  int (*add)(void *context, const char *key, int64_t delta, int64_t *sum, lccl_reply *reply);
  /* As lccl_store_compare_set. The reply is the key's value afterwards. */
  int (*compare_set)(void *context, const char *key, const void *expected, size_t expected_length,
                     const void *desired, size_t desired_length, int *exists, lccl_reply *reply);
  int (*remove)(void *context, const char *key, int *existed, lccl_reply *reply);
  /* Optional. Called once, after the store is closed and no callback is running. */
  void (*release)(void *context);
} lccl_store_callbacks;

lccl_status lccl_store_create(const lccl_store_callbacks *callbacks, lccl_store *store);

/* Gives the name or address of the server behind a store from lccl_store_create.
 * Groups that meet in it prefer the link that reaches that host. Null means none. */
lccl_status lccl_store_set_host(lccl_store store, const char *host);

/* A view of `store`, with `prefix` before every key, through which ranks can meet
 * as groups do. In a file or Redis, its keys are apart from other jobs' and expire
 * after a week. `prefix` may be null. The view works until `store` is closed, and
 * closing it leaves `store` open. */
lccl_status lccl_store_create_for_meeting(lccl_store store, const char *prefix, lccl_store *view);

/* Groups use their store only while they are being created. */
lccl_status lccl_store_close(lccl_store store);

lccl_status lccl_store_set(lccl_store store, const char *key, const void *value, size_t length,
                           int64_t timeout_ms);

/* Atomically adds `value` to the end of what `key` holds, which starts empty. A
 * store that is made of callbacks answers LCCL_ERROR_UNSUPPORTED. */
lccl_status lccl_store_append(lccl_store store, const char *key, const void *value, size_t length,
                              int64_t timeout_ms);

/* Waits for `key`. Release `*value` with free(). */
lccl_status lccl_store_get(lccl_store store, const char *key, int64_t timeout_ms, void **value,
                           size_t *length);

lccl_status lccl_store_wait(lccl_store store, const char *const *keys, size_t num_keys,
                            int64_t timeout_ms);

/* Sets `*all_exist` without waiting for the keys. */
lccl_status lccl_store_check(lccl_store store, const char *const *keys, size_t num_keys,
                             int64_t timeout_ms, int *all_exist);

/* Atomically adds to the decimal number under `key`, which starts at 0. */
lccl_status lccl_store_add(lccl_store store, const char *key, int64_t delta, int64_t timeout_ms,
                           int64_t *sum);

/* Atomically sets `key` to `desired` if it holds `expected`, or if it is absent
 * and `expected` is empty. `*value` is what it holds afterwards, to be released
 * with free(), or null if it is absent. */
lccl_status lccl_store_compare_set(lccl_store store, const char *key, const void *expected,
                                   size_t expected_length, const void *desired,
                                   size_t desired_length, int64_t timeout_ms, void **value,
                                   size_t *length);

lccl_status lccl_store_delete(lccl_store store, const char *key, int64_t timeout_ms, int *existed);

/* Groups ------------------------------------------------------------------ */

typedef struct lccl_setting {
  const char *name;
  const char *value;
} lccl_setting;

typedef struct lccl_group_options {
  size_t size;
  /* Shown in errors, and tells apart groups that meet in one store. Null means "world". */
  const char *name;
  /* Limits the creation, then each operation. 0 means 30 minutes. */
  int64_t timeout_ms;
  /* Optional: each member's rank in the whole job, which errors then show too.
   * Ranks that give different lists are a mismatch. */
  const int *global_ranks;
  size_t num_global_ranks;
  /* Optional: polled on the calling thread while the group is being created.
   * If it returns non-zero, the call fails with LCCL_ERROR_INTERRUPTED. */
  int (*interrupted)(void *context);
  void *interrupted_context;
  /* Optional: fields of ncclConfig_t under PyTorch's names, such as {"max_ctas", "8"}. Each is
   * honoured, or else connecting the GPUs fails. A split or a shrink with none has its parent's. */
  const lccl_setting *nccl_config;
  size_t num_nccl_config;
} lccl_group_options;

/* Joins a group of `size` ranks, and returns once all have. `options` may be null. */
lccl_status lccl_group_create(lccl_store store, int rank, int size,
                              const lccl_group_options *options, lccl_group *group);

/* The same, with the rank and size from torchrun, mpirun or Slurm's srun, or from
 * RANK and WORLD_SIZE. `url` is as for lccl_store_open. If it is null, the ranks
 * meet at MASTER_ADDR and MASTER_PORT, or else where the launcher's variables
 * suggest. The group owns its store. */
lccl_status lccl_group_create_from_env(const char *url, const lccl_group_options *options,
                                       lccl_group *group);

/* Says what that would find with a null `url`, as a JSON object: the numbers "rank"
 * and "size", and the strings "host", "port" and "job". Release `*json` with free(). */
lccl_status lccl_describe_launch(char **json);

#define LCCL_MEETING_NAME_SIZE 33

/* Waits for `size` ranks as lccl_group_create does, but connects none. All get the
 * same `name`, of LCCL_MEETING_NAME_SIZE bytes with its NUL, which no other meeting
 * has had: a prefix for keys that must not be mistaken for an earlier job's. */
lccl_status lccl_store_meet(lccl_store store, int rank, int size, const lccl_group_options *options,
                            char *name);

#define LCCL_NO_COLOR (-1)

/* A collective of `parent`: the ranks that give the same `color` form a new
 * group, ordered by `key`. With LCCL_NO_COLOR, `*group` is set to 0. Options
 * that are zero are taken from the parent. */
lccl_status lccl_group_split(lccl_group parent, int color, int key,
                             const lccl_group_options *options, lccl_group *group);

/* Makes a group of `members`, which are ranks of `parent`, in that order. Only they
 * call it, with the same name. Options that are zero are taken from the parent.
 *
 * `store` may be 0, on all. Members on several hosts need it only if `parent` has
 * failed, or to name all who are late. A group that cannot be made does not fail `parent`. */
lccl_status lccl_group_subgroup(lccl_group parent, const int *members, size_t num_members,
                                lccl_store store, const lccl_group_options *options,
                                lccl_group *group);

/* Makes a group of the ranks of `parent` that are left, in their old order. It
 * needs no store. Every survivor calls it, and all get the same group, or an
 * error. `parent` fails, if it has not already, and is still to be destroyed.
 *
 * A rank that has died or left is not waited for, nor are those in `exclude`,
 * which should be the same on every rank. Any other has the timeout to call, and
 * is then left out. As such a rank may be alive, those that came must outnumber
 * those that did not, or equal them and have the lowest rank.
 *
 * Options that are zero are taken from the parent; `global_ranks` always is. */
lccl_status lccl_group_shrink(lccl_group parent, const int *exclude, size_t num_exclude,
                              const lccl_group_options *options, lccl_group *group);

/* A collective that makes an empty store, which the group's rank 0 serves by
 * messages. It is for survivors whose old store has gone: it opens no port, admits
 * only the group's ranks, and lasts until the group fails or rank 0 closes it. */
lccl_status lccl_store_create_in_group(lccl_group group, lccl_store *store);

typedef struct lccl_group_info {
  size_t size;
  int rank;
  int num_ranks;
  /* How many collectives this rank has issued. */
  uint64_t sequence;
  int64_t timeout_ms;
  /* Whether LCCL_BLOCKING_WAIT asks a framework to wait on the host for operations on a GPU. */
  int blocking_wait;
} lccl_group_info;

lccl_status lccl_group_get_info(lccl_group group, lccl_group_info *info);

/* Copies out each member's rank in the whole job: as the options gave it, or else
 * its rank in the group from which this one was first split or shrunk. */
lccl_status lccl_group_get_global_ranks(lccl_group group, int *ranks, size_t num_ranks);

/* LCCL_OK, or the failure that has ended the group. */
lccl_status lccl_group_check(lccl_group group);

/* Has `callback` run once, when this rank first meets the group's failure, on the
 * thread that meets it and before that reports it; or in this call if it has. If
 * the group is destroyed first, `status` is LCCL_ERROR_CLOSED. `message` is valid
 * only during the call. The callback must not destroy the group, or wait for its work. */
lccl_status lccl_group_on_failure(lccl_group group,
                                  void (*callback)(void *context, lccl_status status,
                                                   const char *message),
                                  void *context);

/* Sets the timeout of the operations issued from now on. */
lccl_status lccl_group_set_timeout(lccl_group group, int64_t timeout_ms);

/* Fails every unfinished and later operation, on every rank. `reason` may be null. */
lccl_status lccl_group_abort(lccl_group group, const char *reason);

/* Leaves the group in good order. It first finishes the collectives and sends that
 * were issued, and their callbacks, for as long as the other ranks could still
 * complete them, and at most for their timeouts. Then it waits until the others have
 * its data. After a few seconds it says on stderr whom it waits for. Receives that
 * no message has matched by then, or within half a second, fail with
 * LCCL_ERROR_CLOSED. To give up work instead, call lccl_group_abort first.
 *
 * If an operation has failed, and no call or callback has told the program so, this
 * returns its error. The group is gone all the same: lccl has stopped touching its
 * memory, though callbacks may still be running. */
lccl_status lccl_group_destroy(lccl_group group);

/* The same, but `interrupted`, which is as in lccl_group_options, can end the wait. */
lccl_status lccl_group_shutdown(lccl_group group, int (*interrupted)(void *context), void *context);

/* Leaves every group as exit() does, for a process that will end in another way. It is
 * prompt: operations get half a second, and what is dropped or has failed unseen is
 * printed. It still waits until the other ranks have the data of finished operations. */
lccl_status lccl_leave_groups(void);

/* Operations -------------------------------------------------------------- */

typedef enum lccl_dtype {
  LCCL_BOOL = 1,
  LCCL_INT8 = 2,
  LCCL_UINT8 = 3,
  LCCL_INT16 = 4,
  LCCL_UINT16 = 5,
  LCCL_INT32 = 6,
  LCCL_UINT32 = 7,
  LCCL_INT64 = 8,
  LCCL_UINT64 = 9,
  LCCL_FLOAT8_E4M3 = 10,
  LCCL_FLOAT8_E5M2 = 11,
  LCCL_FLOAT16 = 12,
  LCCL_BFLOAT16 = 13,
  LCCL_FLOAT32 = 14,
  LCCL_FLOAT64 = 15,
  LCCL_COMPLEX32 = 16,
  LCCL_COMPLEX64 = 17,
  LCCL_COMPLEX128 = 18,
  /* The rest can be moved but not reduced. */
  LCCL_FLOAT8_E4M3_FNUZ = 19,
  LCCL_FLOAT8_E5M2_FNUZ = 20,
  LCCL_FLOAT8_E8M0 = 21,
  LCCL_FLOAT4_X2 = 22,
  LCCL_BITS8 = 23,
  LCCL_BITS16 = 24,
  LCCL_BITS32 = 25
} lccl_dtype;

/* Ranks are combined in rank order. Floats of 8 and 16 bits are combined as
 * float32 and rounded once. */
typedef enum lccl_reduce_op {
  LCCL_SUM = 1,
  LCCL_AVG = 2,
  LCCL_PRODUCT = 3,
  LCCL_MIN = 4,
  LCCL_MAX = 5,
  LCCL_BAND = 6,
  LCCL_BOR = 7,
  LCCL_BXOR = 8,
  /* Needs a factor, and so an lccl_request. */
  LCCL_PREMUL_SUM = 9
} lccl_reduce_op;

#define LCCL_ANY_SOURCE (-1)

/* Counts are in elements. If `work` is null, the call returns when the
 * operation is done. Otherwise it returns at once, the operation goes on in the
 * background, and its memory must be left alone until the work is done.
 *
 * A group's collectives run in the order issued. Inputs may overlap outputs in
 * any way. Outputs may share memory if their results there are equal, as for one
 * tensor that is listed twice; if not, the operation ends with LCCL_ERROR_INVALID. */

lccl_status lccl_barrier(lccl_group group, lccl_work *work);

lccl_status lccl_broadcast(lccl_group group, void *data, size_t count, lccl_dtype dtype, int root,
                           lccl_work *work);

lccl_status lccl_all_reduce(lccl_group group, const void *input, void *output, size_t count,
                            lccl_dtype dtype, lccl_reduce_op op, lccl_work *work);

/* Only the root's `output` is used. */
lccl_status lccl_reduce(lccl_group group, const void *input, void *output, size_t count,
                        lccl_dtype dtype, lccl_reduce_op op, int root, lccl_work *work);

/* In the next five, `count` is one rank's part; the larger buffers hold a part
 * for each rank. */

lccl_status lccl_all_gather(lccl_group group, const void *input, void *output, size_t count,
                            lccl_dtype dtype, lccl_work *work);

/* Only the root's `output` is used. */
lccl_status lccl_gather(lccl_group group, const void *input, void *output, size_t count,
                        lccl_dtype dtype, int root, lccl_work *work);

/* Only the root's `input` is used. */
lccl_status lccl_scatter(lccl_group group, const void *input, void *output, size_t count,
                         lccl_dtype dtype, int root, lccl_work *work);

lccl_status lccl_reduce_scatter(lccl_group group, const void *input, void *output, size_t count,
                                lccl_dtype dtype, lccl_reduce_op op, lccl_work *work);

lccl_status lccl_all_to_all(lccl_group group, const void *input, void *output, size_t count,
                            lccl_dtype dtype, lccl_work *work);

/* Messages progress apart from the collectives, and from each other. Those from
 * one rank with one tag arrive in order. A receive needs exactly the message's
 * dtype and count. lccl_work_get_info tells who sent to LCCL_ANY_SOURCE. The
 * group's timeout runs only while a thread waits for the message. */

lccl_status lccl_send(lccl_group group, const void *data, size_t count, lccl_dtype dtype, int peer,
                      int tag, lccl_work *work);

lccl_status lccl_recv(lccl_group group, void *data, size_t count, lccl_dtype dtype, int peer,
                      int tag, lccl_work *work);

/* GPUs -----------------------------------------------------------------------
 *
 * A request with a launch has all its tensors in that CUDA device's memory, without
 * strides, and runs on that stream, after what the stream already has. lccl_start
 * returns once the operation is on the stream; its work is done once the device
 * has run it. The first one waits for the ranks that it involves, to connect them.
 *
 * A group orders and numbers its collectives on a GPU apart from those on the host.
 * If one fails, `failing` is called, its outputs are overwritten (floats with NaNs),
 * and the stream goes on.
 * The work and the group's next call report the failure too. The tensors of a failed
 * operation are in use until its stream has passed it. */

typedef struct lccl_launch {
  size_t size;
  /* The device's ordinal. lccl uses its primary context, as the CUDA runtime does. */
  int device;
  /* A CUstream or cudaStream_t. Null is the legacy default stream. */
  void *stream;
  /* Optional: polled on the calling thread while the call waits for other ranks. If it
   * returns non-zero, the group is aborted, and the call fails with LCCL_ERROR_INTERRUPTED. */
  int (*interrupted)(void *context);
  void *interrupted_context;
  /* Non-zero asks for a reduction of floats whose bits repeat from run to run, or else for
   * LCCL_ERROR_UNSUPPORTED. It must be the same on all ranks. */
  int deterministic;
  /* Optional: the source of scratch memory on the device, in place of the driver. It is called on
   * the calling thread, and returns memory that is aligned to 256 bytes, or null. Once the call has
   * returned, that may be freed in the order of the stream. */
  void *(*allocate)(void *context, size_t size);
  void *allocate_context;
  /* Optional: called when the operation is going to fail, before its stream goes on. Any thread may
   * call it, until the group is destroyed; it must return soon, and not call lccl. `replayed` is
   * non-zero for a CUDA graph, for which it is called at each replay that fails. */
  void (*failing)(void *context, const char *message, int replayed);
  void *failing_context;
  /* Optional: set to 1 if the stream is being captured in a CUDA graph. */
  unsigned char *captured;
} lccl_launch;

/* Connects the ranks' devices now, and not at the first operation. All ranks call it. */
lccl_status lccl_group_connect_device(lccl_group group, const lccl_launch *launch);

/* Says which backend serves `device`, and how, such as "nccl 2.28.9". The first word is
 * "lccl", "nccl" or "nvshmem", or "unconnected". Release `*text` with free(). */
lccl_status lccl_group_describe_device(lccl_group group, int device, char **text);

/* Requests: the general form of every operation -------------------------------
 *
 * A request adds strides, lists, uneven parts, coalescing, sparse rows and a
 * timeout of its own. It, and the arrays that describe its tensors, are read
 * only during the call. */

typedef struct lccl_tensor {
  size_t size;
  void *data;
  lccl_dtype dtype;
  /* With ndim 0, `count` elements side by side. Otherwise `count` is ignored,
   * and the elements are taken in row-major order of `shape`, with `strides` in
   * elements, none negative. */
  int ndim;
  size_t count;
  const int64_t *shape;
  const int64_t *strides;
} lccl_tensor;

typedef enum lccl_kind {
  LCCL_BARRIER = 1,        /* no tensors */
  LCCL_BROADCAST = 2,      /* one output, which the root reads */
  LCCL_ALL_REDUCE = 3,     /* one input, one output; with no input, in place */
  LCCL_REDUCE = 4,         /* the same; other ranks' outputs are not written */
  LCCL_ALL_GATHER = 5,     /* one input; the output has parts */
  LCCL_GATHER = 6,         /* one input; the root's output has parts, others have none */
  LCCL_SCATTER = 7,        /* one output; the root's input has parts, others have none */
  LCCL_REDUCE_SCATTER = 8, /* one output; the input has parts */
  LCCL_ALL_TO_ALL = 9,     /* the input and the output have parts */
  /* Sums rows of a matrix of `height` by `width` whose other rows are zero. Two
   * inputs: the rows' numbers (LCCL_INT64, in any order, repeats allowed), then
   * their elements. Use lccl_start: lccl_work_get_rows has the result. The ranks
   * must also agree on `input_counts`, which may give the shape of a tensor. */
  LCCL_SPARSE_ALL_REDUCE = 10,
  LCCL_SEND = 11, /* one input */
  LCCL_RECV = 12, /* one output */
  /* A barrier whose timeout is reported in the words of PyTorch's monitored_barrier. */
  LCCL_MONITORED_BARRIER = 13,
  /* Runs the sends and receives in `messages` side by side. Only with a launch: on a GPU,
   * messages between two ranks otherwise run one after another, and match in the order
   * issued. Both ends of a message must use a batch, or neither. */
  LCCL_BATCH = 14,
  /* The next six use `window`: see Windows, below. */
  LCCL_PUT = 15,         /* one input; with an `update`, a signal follows the data */
  LCCL_GET = 16,         /* one output */
  LCCL_SIGNAL = 17,      /* no tensors, like the next three */
  LCCL_WAIT_SIGNAL = 18, /* `peer` is who is expected to signal, or LCCL_ANY_SOURCE */
  LCCL_FENCE = 19,
  LCCL_QUIET = 20,
  /* A collective: the one input goes to each of `targets`, and the one output comes from
   * `peer`. With no target the input, and with LCCL_NO_SOURCE the output, is not touched
   * and may be left out, but one of the two must be there to give the dtype. */
  LCCL_PERMUTE = 21
} lccl_kind;

#define LCCL_NO_SOURCE (-1)

/* How a signal, which is a uint64_t, is changed. */
typedef enum lccl_update { LCCL_NO_UPDATE = 0, LCCL_SET = 1, LCCL_ADD = 2 } lccl_update;

/* How a request gives an input or output that has a part for each rank. */
typedef enum lccl_form {
  /* One tensor, cut by the request's counts, or else into equal parts. */
  LCCL_SINGLE = 0,
  /* A tensor for each rank, of any lengths. */
  LCCL_LIST = 1,
  /* Several operations of one dtype, fused into one exchange: inputs[i] goes with
   * outputs[i], in equal parts. For LCCL_ALL_REDUCE, LCCL_ALL_GATHER and
   * LCCL_REDUCE_SCATTER. */
  LCCL_COALESCED = 2,
  /* LCCL_ALL_GATHER only: rank r's inputs[i] goes to outputs[r * num_inputs + i]. */
  LCCL_COALESCED_LIST = 3
} lccl_form;

/* How an LCCL_ALL_REDUCE gives up precision to send less between hosts. It is for LCCL_SUM and
 * LCCL_AVG of floats of 16 bits or more, in host memory. All ranks must make the same choice, and
 * all get the same bits. A group that is on one host compresses nothing. */
typedef enum lccl_compression {
  LCCL_COMPRESS_NONE = 0,
  /* A byte for each element, and a scale for each 256. docs/compression.md bounds the error. */
  LCCL_COMPRESS_INT8 = 1
} lccl_compression;

typedef struct lccl_request {
  size_t size;
  lccl_kind kind;
  lccl_form form;
  lccl_reduce_op op;
  /* The root of a collective, or the other end of a message. */
  int peer;
  int tag;
  /* This rank's multiplier for LCCL_PREMUL_SUM. */
  double factor;
  /* 0 means the group's. Any other runs from when the operation starts, even for a message. */
  int64_t timeout_ms;
  const lccl_tensor *inputs;
  size_t num_inputs;
  const lccl_tensor *outputs;
  size_t num_outputs;
  /* The elements in each rank's part, for LCCL_SINGLE. None means equal parts. */
  const int64_t *input_counts;
  size_t num_input_counts;
  const int64_t *output_counts;
  size_t num_output_counts;
  /* For LCCL_SPARSE_ALL_REDUCE. */
  int64_t height;
  int64_t width;
  /* Null for host memory. */
  const lccl_launch *launch;
  /* For LCCL_BATCH. Their own launches and timeouts are ignored. */
  const struct lccl_request *messages;
  size_t num_messages;
  /* For the kinds that use a window. `offset` is in elements; `signal` numbers the signal
   * that `value` updates, or that is awaited until it is at least `value`. */
  lccl_window window;
  size_t offset;
  size_t signal;
  uint64_t value;
  lccl_update update;
  /* For LCCL_PERMUTE. */
  const int *targets;
  size_t num_targets;
  /* For LCCL_ALL_REDUCE. `residual` is optional, for error feedback: it has an element for each
   * of the input's, and starts as zeros. The operation makes up for what it holds, and leaves in
   * it what this compression has lost. It is in use for as long as the output is. */
  lccl_compression compression;
  float *residual;
  size_t residual_count;
} lccl_request;

/* Runs an operation, on the calling thread if nothing is queued before it.
 *
 * If `pending` is null, it returns when the operation is done. Otherwise an
 * operation that takes more than about 0.1 s, or has to queue, moves to the
 * background: the call returns LCCL_PENDING and a work, so that the caller can
 * look at its signals between waits. */
lccl_status lccl_run(lccl_group group, const lccl_request *request, lccl_work *pending);

/* Starts an operation in the background. */
lccl_status lccl_start(lccl_group group, const lccl_request *request, lccl_work *work);

/* Windows --------------------------------------------------------------------
 *
 * A window is memory of the same size on every rank, which the others can write and
 * read without its owner calling anything, and some signals, which start at 0. */

typedef struct lccl_window_options {
  size_t size;
  lccl_dtype dtype;
  size_t count;
  /* The caller's own memory to register, which must stay valid until the window is
   * freed. Null allocates symmetric memory, filled with zeros, which is faster. */
  void *data;
  size_t num_signals;
  /* Null for host memory. Its stream is not used. */
  const lccl_launch *launch;
  /* As in lccl_group_options. */
  int (*interrupted)(void *context);
  void *interrupted_context;
} lccl_window_options;

/* A collective. */
lccl_status lccl_window_create(lccl_group group, const lccl_window_options *options,
                               lccl_window *window);

/* Sets `*data` to `rank`'s memory as this process sees it, or to null if that is not
 * mapped here. A rank's own always is. It stays valid until lccl_window_release. */
lccl_status lccl_window_get_memory(lccl_window window, int rank, void **data);

/* A collective that completes all ranks' accesses. Any later one is an error.
 * `interrupted` may be null, and is as in lccl_group_options. */
lccl_status lccl_window_free(lccl_window window, int (*interrupted)(void *context), void *context);

/* Frees the handle, and this process's mappings. It waits for no rank, and may come
 * after the group is destroyed. A window that was not freed refuses its peers from now on. */
lccl_status lccl_window_release(lccl_window window);

/* Work -------------------------------------------------------------------- */

/* Returns the operation's status, or LCCL_PENDING if it is not done within
 * `timeout_ms`. Giving up cancels nothing. A timeout of 0 polls. */
lccl_status lccl_work_wait(lccl_work work, int64_t timeout_ms);

/* `message` is null on success, and valid only during the call. */
typedef void (*lccl_work_callback)(void *context, lccl_status status, const char *message);

/* Has `callback` run once when the work is done: on any thread, or in this call
 * if it is done already. A waiter may wake before it has run.
 *
 * A callback may start collectives and wait for them. In the group's order they
 * come where the callback was added, so it must not wait for a collective that was
 * issued later than that. One that is issued by the callback of a message, or of
 * another group's operation, has no such place: it is a mismatch unless every rank
 * issues it from such a callback. */
lccl_status lccl_work_on_done(lccl_work work, lccl_work_callback callback, void *context);

typedef struct lccl_work_info {
  size_t size;
  /* Nanoseconds since 1970 at which the operation started and ended, or 0 if it has not. */
  int64_t start_ns;
  int64_t end_ns;
  /* The rest is set once it has succeeded. */
  int64_t duration_ns;
  uint64_t sequence; /* a collective's number in its group */
  int source;        /* the sender of a received message */
  size_t num_rows;   /* the rows in the result of LCCL_SPARSE_ALL_REDUCE */
} lccl_work_info;

lccl_status lccl_work_get_info(lccl_work work, lccl_work_info *info);

/* Copies out the result of a finished LCCL_SPARSE_ALL_REDUCE: `num_rows` row
 * numbers, ascending, and `width` elements for each. */
lccl_status lccl_work_get_rows(lccl_work work, size_t num_rows, int64_t *rows, void *values);

/* Frees the handle. The operation and its callbacks go on. */
lccl_status lccl_work_release(lccl_work work);

/* For frameworks, which have futures and signal handlers of their own ------- */

/* As lccl_group_create, for a rank that has other groups whose `global_ranks` number the same
 * processes. The first that has all members and can still connect them is used, as by
 * lccl_group_subgroup, but gives no options. `world`, which may be 0 on all, has all those
 * processes: it comes first, and a member that it has lost is not waited for long. `others` are in
 * the order in which they were made. Destroyed groups are ignored. Members that do not all find the
 * same one meet in `store`. */
lccl_status lccl_group_create_in_job(lccl_group world, const lccl_group *others, size_t num_others,
                                     lccl_store store, int rank, int size,
                                     const lccl_group_options *options, lccl_group *group);

/* As lccl_start, but a small collective or send that succeeds within the call needs no work:
 * then `*work` is 0, and `info` is filled in. That takes some microseconds at most. */
lccl_status lccl_start_or_finish(lccl_group group, const lccl_request *request, lccl_work *work,
                                 lccl_work_info *info);

/* As lccl_work_on_done, for a callback that hands the outcome to the framework's
 * future. The program has then not yet learnt of an error; nor does it from
 * lccl_work_get_info. When it does, call lccl_work_wait or lccl_group_check. */
lccl_status lccl_work_forward(lccl_work work, lccl_work_callback callback, void *context);

/* Gives a callback that the program adds to such a future what lccl_work_on_done would:
 * its place in `group`'s order. It is to run once `works`, which are collectives of
 * that group on the host, are done; released ones are ignored. For any other callback,
 * `group` is 0. Each place must be entered and then left, on the callback's thread. */
lccl_status lccl_place_reserve(lccl_group group, const lccl_work *works, size_t num_works,
                               lccl_place *place);
lccl_status lccl_place_enter(lccl_place place);
lccl_status lccl_place_leave(lccl_place place);

/* Keeps an operation from writing its outputs until lccl_pause_end, so that a signal
 * handler sees their old values or their new. The other ranks wait meanwhile. If the
 * outputs are partly written, it returns LCCL_PENDING instead. It may take 0.1 s. */
lccl_status lccl_work_pause(lccl_work work, lccl_pause *pause);
lccl_status lccl_pause_end(lccl_pause pause);

#define LCCL_RECONFIGURE_HANDLE_SIZE 34

/* Names this process for a framework that chooses a group's members anew. `handle` gets
 * LCCL_RECONFIGURE_HANDLE_SIZE bytes with its NUL. Handles sort by `global_rank`. */
lccl_status lccl_reconfigure_handle(int global_rank, char *handle);

/* Checks the chosen members' `handles`. `*rank` is the position of `own` among them. Each of
 * `global_ranks` is that member's, or all are -1 if several members have the same. */
lccl_status lccl_reconfigure_members(const char *own, const char *const *handles,
                                     size_t num_handles, int *rank, int *global_ranks);

/* Diagnosis --------------------------------------------------------------- */

/* Writes the last operations of each of this process's groups into `directory`,
 * which is created if need be. Null means LCCL_TRACE_DIR, where that also
 * happens when a group fails. */
lccl_status lccl_trace_dump(const char *directory);

/* Reads the dumps in `directory`, and says in plain words what happened. Release
 * `*text` with free(). */
lccl_status lccl_trace_explain(const char *directory, char **text);

/* Writes those dumps to the file `path`, as a timeline for Perfetto. */
lccl_status lccl_trace_export(const char *directory, const char *path);

/* Gives the counters of each of this process's groups, as a JSON array. Release
 * `*json` with free(). */
lccl_status lccl_stats(char **json);

/* Asks the running jobs that have a process on this host what they are waiting
 * for, as `lccl status` does. A `pid` other than 0 selects that process's job.
 * `format` is "text", "json" or "prometheus". Unless `directory` is null, each
 * rank's dump is written there. Release `*report` with free(). */
lccl_status lccl_survey(int pid, const char *format, const char *directory, char **report);

/* Describes the library, this machine and the LCCL_* settings, as a JSON object
 * for `lccl doctor`. Release `*json` with free(). */
lccl_status lccl_describe(char **json);

#ifdef __cplusplus
}
#endif

#endif /* LCCL_H */
