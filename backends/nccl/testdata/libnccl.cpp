// A double of NCCL, over the driver's. It keeps NCCL's rules, and ends the process for some of what
// NCCL leaves undefined. It reads NCCL_COMM_BLOCKING, NCCL_GRAPH_REGISTER, NCCL_HOSTID,
// NCCL_MULTI_RANK_GPU_ENABLE, and GPUSIM_NCCL_VERSION (22809), which also hides later symbols.
#include <sys/random.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <string>

#include "kernel.h"

extern "C" {
// Gives the communicators of a device an asynchronous error.
void sim_nccl_fail(int device, int result);
// Makes the calls of `symbol` on a device return `result`. 0 undoes it.
void sim_nccl_fail_calls(const char *symbol, int device, int result);
// While `stalled`, what `symbol` begins on a device stays in progress. "kernel" stalls those.
void sim_nccl_stall(const char *symbol, int device, int stalled);
// Returns how often `symbol` has been called on a device, or a "kernel" has begun.
long sim_nccl_calls(const char *symbol, int device);
// Returns the id of the thread that made the last launch on a device.
long sim_nccl_launcher(int device);
// Returns an int, at an offset, of the last configuration that was given on a device.
long sim_nccl_configured(int device, int offset);
// Counts the communicators that have not been freed.
long sim_nccl_live();
// Does to the process what a capture by another user of NCCL would.
void sim_nccl_capture_elsewhere();
}

namespace {

using Lock = std::lock_guard<std::mutex>;

struct Control {
  std::atomic<int> calls, failure, stalled, thread;
};

// Never destroyed, since jobs may be running when the process exits.
struct Process {
  std::mutex mutex;
  api_handle next_handle = 0x1000;
  std::map<api_handle, std::shared_ptr<Comm>> comms;
  std::map<std::string, Control> controls;
  std::map<int, api_config> configs;
} &process = *new Process;

thread_local struct {
  int depth, result;
  Kernel *kernel;
  api_handle aborted;
} group;

Control &control(const char *symbol, int device) {
  Lock lock(process.mutex);
  return process.controls[symbol + std::to_string(device)];
}

api_handle enrol(const std::shared_ptr<Comm> &comm) {
  Lock lock(process.mutex);
  process.comms[process.next_handle += 16] = comm;
  return comm->handle = process.next_handle;
}

std::shared_ptr<Comm> find(api_handle handle) {
  Lock lock(process.mutex);
  forbid(!process.comms.contains(handle), "a communicator has been freed, or was never made");
  return process.comms[handle];
}

// A call's hold on its communicator.
struct Entry {
  std::shared_ptr<Comm> comm;

  explicit Entry(api_handle handle) : comm(find(handle)) {
    forbid(comm->in_call.exchange(true), "two threads are using one communicator");
  }
  ~Entry() { comm->in_call = false; }
};

int admit(const char *symbol, const Comm &comm) {
  Control &c = control(symbol, comm.device);
  c.calls++;
  if (c.failure != 0) return warn(c.failure, "A test has made this call fail");
  if (comm.state() != apiInProgress) return comm.state();
  return warn(kBadArgument, "Attempt to use communicator before the previous operation returned");
}

#define ENTER(symbol, handle) \
  Entry entry(handle);        \
  Comm &comm = *entry.comm;   \
  TRY(admit(symbol, comm))

int begin(const char *symbol, Comm &comm, std::function<int()> work) {
  return comm.begin([&stalled = control(symbol, comm.device).stalled, &comm, work] {
    return await(comm.aborted, [&] { return stalled == 0; }) ? work() : kInternalError;
  });
}

int check(const api_config *config, int device) {
  forbid(config == nullptr, "a missing configuration is not modelled");
  if (config->magic != API_API_MAGIC || config->size < sizeof(api_config)) {
    return warn(kBadArgument, "ncclConfig_t argument not initialized via NCCL_CONFIG_INITIALIZER");
  }
  for (int limit : {config->minCTAs, config->maxCTAs, config->nvlsCTAs}) {
    if (limit != API_CONFIG_UNDEF_INT && limit <= 0) return warn(kBadArgument, "Invalid config");
  }
  if (config->minCTAs > config->maxCTAs)
    return warn(kBadArgument, "Invalid config min/max channels");
  if (config->netName != nullptr && strcasecmp(config->netName, "Socket") != 0) {
    return warn(kBadUsage, "Error: network not found.");
  }
  Lock lock(process.mutex);
  process.configs[device] = *config;
  return apiSuccess;
}

bool blocks(const api_config *config) {
  return setting("NCCL_COMM_BLOCKING", config->blocking) != 0;
}

// Makes a child, whose id and ranks `plan` settles. The parent has the progress and the failure,
// and the handle is written last, even after a failure. A job that is still running is reported as
// a success.
int descend(const char *symbol, Comm &parent, api_handle *handle, const api_config *config,
            std::function<int(Comm &)> plan) {
  TRY(check(config, parent.device));
  forbid(!parent.idle(), "a communicator is split or shrunk while it has work");
  *handle = 0;
  int result = begin(symbol, parent, [&parent, handle, plan, blocking = blocks(config)] {
    auto child = std::make_shared<Comm>();
    child->blocking = blocking;
    child->id = mixed(parent.id, ++parent.descendants);
    child->device = parent.device;
    child->context = parent.context;
    int result = plan(*child);
    if (result == apiSuccess && child->size == 0) return result;
    child->job_result = result = result != apiSuccess ? result : child->connect(parent.aborted);
    __atomic_store_n(handle, enrol(child), __ATOMIC_RELEASE);
    return result;
  });
  return result == apiInProgress ? apiSuccess : result;
}

int drain(const Comm &comm) {
  await(Flag(false), [&] { return comm.idle(); });
  return apiSuccess;
}

// Not even an abort ends the wait for graphs.
int finalize(const Comm &comm) {
  await(Flag(false), [&] { return comm.captured == 0; });
  return drain(comm);
}

int release(api_handle handle) {
  Entry entry(handle);
  Comm &comm = *entry.comm;
  if (comm.job.joinable()) comm.job.join();
  cuCtxPushCurrent_v2(comm.context);
  finalize(comm);
  if (comm.last_kernel != 0) cuEventDestroy_v2(comm.last_kernel);
  cuCtxPopCurrent_v2(nullptr);
  comm.mesh.hang_up();
  Lock lock(process.mutex);
  process.comms.erase(handle);
  return apiSuccess;
}

int add(const char *symbol, api_handle handle, api_handle stream, Call call, int op) {
  ENTER(symbol, handle);
  if (comm.revoked || comm.finalized) return warn(kBadUsage, "Communicator is no longer usable");
  if (call.peer < 0 || call.peer >= comm.size) return warn(kBadArgument, "invalid root");
  if (call.type < 0 || call.type > (version() < 22400 ? apiBfloat16 : apiFloat8e5m2)) {
    return warn(kBadArgument, "invalid type");
  }
  if (call.reduces() && call.type >= apiFloat8e4m3 && comm.capability < 9) {
    return warn(kBadArgument, "FP8 reduction support begins with sm90 capable devices.");
  }
  if (size_t own = op - apiAvg - 1; op >= 0 && op <= apiAvg) {
    call.op.builtin = op;
  } else if (own < comm.operators.size() && comm.operators[own].scales) {
    call.op = comm.operators[own];
  } else {
    return warn(kBadArgument, "invalid reduction operation");
  }
  forbid(call.overlaps_out_of_place(comm.rank, comm.size), "buffers overlap, but not in place");
  if (group.kernel == nullptr) {
    auto &kernels = control("kernel", comm.device);
    group.kernel = new Kernel{entry.comm, stream, kernels.calls, kernels.stalled, {}};
  }
  forbid(group.kernel->comm != entry.comm || group.kernel->stream != stream,
         "a group of several communicators or streams is not modelled");
  if (call.count > 0) group.kernel->calls.push_back(call);
  return apiSuccess;
}

int enqueue(const char *symbol, int function, api_pointer in, api_pointer out, size_t count,
            int type, int op, int peer, api_handle handle, api_handle stream) {
  group.depth++;
  Call call = {function, (char *)in, (char *)out, count, type, peer, {}};
  int result = add(symbol, handle, stream, call, op);
  if (result != apiSuccess) group.result = result;
  int ended = ncclGroupEnd();
  return result != apiSuccess ? result : ended;
}

int revoke_comm(api_handle handle, int flags) {
  forbid(Entry(handle).comm->state() == apiInProgress, "a communicator is revoked while busy");
  ENTER("ncclCommRevoke", handle);
  if (flags != API_REVOKE_DEFAULT || comm.revoked || comm.finalized) return kBadArgument;
  comm.revoked = comm.aborted = true;
  return comm.begin([&comm] {
    drain(comm);
    comm.aborted = false;
    return apiSuccess;
  });
}

int shrink_comm(api_handle handle, int *list, int count, api_handle *child, api_config *config,
                int flags) {
  ENTER("ncclCommShrink", handle);
  forbid(flags != API_SHRINK_DEFAULT, "a shrink that aborts is not modelled");
  if (count <= 0 || std::count(list, list + count, comm.rank) != 0) return kBadArgument;
  return descend("ncclCommShrink", comm, child, config,
                 [&comm, excluded = std::vector(list, list + count)](Comm &child) {
                   child.rank = comm.rank;
                   for (int r : excluded) child.rank -= r < comm.rank;
                   child.size = comm.size - excluded.size();
                   return apiSuccess;
                 });
}

}  // namespace

// dlsym returns what these do, so an old version can lack the symbols.
extern "C" {
static auto *find_revoke() { return version() >= 22807 ? revoke_comm : nullptr; }
static auto *find_shrink() { return version() >= 22700 ? shrink_comm : nullptr; }
decltype(revoke_comm) ncclCommRevoke __attribute__((ifunc("find_revoke")));
decltype(shrink_comm) ncclCommShrink __attribute__((ifunc("find_shrink")));
}

int ncclGetVersion(int *code) {
  *code = version();
  return apiSuccess;
}

const char *ncclGetErrorString(int result) {
  static const char *const kTexts[] = {"no error",
                                       "unhandled cuda error",
                                       "unhandled system error",
                                       "internal error",
                                       "invalid argument",
                                       "invalid usage",
                                       "remote process exited or there was a network error",
                                       "NCCL operation in progress"};
  return result >= 0 && result <= apiInProgress ? kTexts[result] : "unknown result code";
}

const char *ncclGetLastError(api_handle) { return last_warning; }

int ncclGetUniqueId(api_unique_id *id) {
  return getrandom(id, sizeof *id, 0) == sizeof *id ? apiSuccess : int(kSystemError);
}

int ncclCommInitRankConfig(api_handle *handle, int size, api_unique_id id, int rank,
                           api_config *config) {
  if (rank < 0 || rank >= size) return warn(kBadArgument, "Invalid rank requested");
  auto comm = std::make_shared<Comm>();
  if (cuCtxGetDevice(&comm->device) != 0 || cuCtxGetCurrent(&comm->context) != 0) {
    return warn(kCudaError, "Cuda failure");
  }
  TRY(check(config, comm->device));
  TRY(admit(__func__, *comm));
  comm->blocking = blocks(config);
  for (char byte : id.internal) comm->id = mixed(comm->id, byte);
  comm->rank = rank;
  comm->size = size;
  api_handle own = enrol(comm);
  Entry entry(own);
  __atomic_store_n(handle, own, __ATOMIC_RELEASE);
  return begin(__func__, *comm, [&comm = *comm] { return comm.connect(comm.aborted); });
}

int ncclCommSplit(api_handle handle, int color, int key, api_handle *child, api_config *config) {
  ENTER(__func__, handle);
  return descend(__func__, comm, child, config, [&comm, color, key](Comm &child) {
    struct Wish {
      int color, key;
    };
    std::vector<Wish> wishes(comm.size, {color, key});
    TRY(comm.share(wishes, comm.aborted));
    for (int r = 0; r < comm.size && color >= 0; r++) {
      if (wishes[r].color != color) continue;
      child.size++;
      child.rank += wishes[r].key < key || (wishes[r].key == key && r < comm.rank);
    }
    child.id = mixed(child.id, color);
    return 0;
  });
}

int ncclCommGetAsyncError(api_handle handle, int *state) {
  *state = Entry(handle).comm->state();
  return apiSuccess;
}

int ncclCommFinalize(api_handle handle) {
  ENTER(__func__, handle);
  if (comm.revoked || std::exchange(comm.finalized, true)) return kBadArgument;
  return begin(__func__, comm, [&comm] { return finalize(comm); });
}

int ncclCommDestroy(api_handle handle) {
  std::shared_ptr<Comm> comm = find(handle);
  forbid(comm->state() == apiInProgress, "a communicator is destroyed that is not at rest");
  // An error that it finds leaves the communicator unfreed, and the thread inside a group.
  group.depth++;
  TRY(admit(__func__, *comm));
  group.depth--;
  return release(handle);
}

// The flag is set at once, but in a group the communicator is freed only at the group's end.
int ncclCommAbort(api_handle handle) {
  std::shared_ptr<Comm> comm = find(handle);
  control(__func__, comm->device).calls++;
  forbid(!comm->blocking && comm->in_call, "a job is freed while another thread asks about it");
  comm->aborted = true;
  if (group.depth == 0) return release(handle);
  forbid(std::exchange(group.aborted, handle) != 0, "a group of several aborts is not modelled");
  return apiSuccess;
}

int ncclGroupStart() {
  group.depth++;
  return apiSuccess;
}

int ncclGroupEnd() {
  if (group.depth == 0) return warn(kBadUsage, "ncclGroupEnd: not in a group call.");
  if (--group.depth > 0) return apiSuccess;
  if (group.aborted != 0) return release(std::exchange(group.aborted, 0));
  std::shared_ptr<Kernel> kernel(std::exchange(group.kernel, nullptr));
  TRY(std::exchange(group.result, apiSuccess));
  if (kernel == nullptr) return apiSuccess;
  Entry entry(kernel->comm->handle);
  return begin(__func__, *kernel->comm, [kernel] {
    // A test can hold the thread here, where it has looked at the abort flag for the last time.
    Control &launch = control("launch", kernel->comm->device);
    launch.calls++;
    launch.thread = gettid();
    await(Flag(false), [&] { return launch.stalled == 0; });
    return kernel->launch();
  });
}

int ncclRedOpCreatePreMulSum(int *op, void *scalar, int type, int residence, api_handle handle) {
  ENTER(__func__, handle);
  forbid(residence != apiScalarHostImmediate, "a factor on the device is not modelled");
  comm.operators.push_back({apiSum, true, 0});
  memcpy(&comm.operators.back().factor, scalar, kTypes[type].size);
  *op = apiAvg + comm.operators.size();
  return apiSuccess;
}

int ncclRedOpDestroy(int op, api_handle handle) {
  Entry entry(handle);
  size_t own = op - apiAvg - 1;
  auto &operators = entry.comm->operators;
  return own < operators.size() && std::exchange(operators[own].scales, false) ? 0 : kBadArgument;
}

int ncclAllReduce(api_pointer in, api_pointer out, size_t count, int type, int op, api_handle comm,
                  api_handle stream) {
  return enqueue(__func__, API_ALL_REDUCE, in, out, count, type, op, 0, comm, stream);
}

int ncclReduce(api_pointer in, api_pointer out, size_t count, int type, int op, int root,
               api_handle comm, api_handle stream) {
  return enqueue(__func__, API_REDUCE, in, out, count, type, op, root, comm, stream);
}

int ncclReduceScatter(api_pointer in, api_pointer out, size_t count, int type, int op,
                      api_handle comm, api_handle stream) {
  return enqueue(__func__, API_REDUCE_SCATTER, in, out, count, type, op, 0, comm, stream);
}

int ncclBroadcast(api_pointer in, api_pointer out, size_t count, int type, int root,
                  api_handle comm, api_handle stream) {
  return enqueue(__func__, API_BROADCAST, in, out, count, type, apiSum, root, comm, stream);
}

int ncclAllGather(api_pointer in, api_pointer out, size_t count, int type, api_handle comm,
                  api_handle stream) {
  return enqueue(__func__, API_ALL_GATHER, in, out, count, type, apiSum, 0, comm, stream);
}

int ncclSend(api_pointer in, size_t count, int type, int peer, api_handle comm, api_handle stream) {
  return enqueue(__func__, API_SEND, in, 0, count, type, apiSum, peer, comm, stream);
}

int ncclRecv(api_pointer out, size_t count, int type, int peer, api_handle comm,
             api_handle stream) {
  return enqueue(__func__, API_RECV, 0, out, count, type, apiSum, peer, comm, stream);
}

void sim_nccl_fail(int device, int result) {
  Lock lock(process.mutex);
  for (auto &[handle, comm] : process.comms) {
    if (comm->device == device) comm->network_result = warn(result, "A test has cut the network");
  }
}

void sim_nccl_fail_calls(const char *symbol, int device, int result) {
  control(symbol, device).failure = result;
}

void sim_nccl_stall(const char *symbol, int device, int stalled) {
  control(symbol, device).stalled = stalled;
}

long sim_nccl_calls(const char *symbol, int device) { return control(symbol, device).calls; }

long sim_nccl_launcher(int device) { return control("launch", device).thread; }

long sim_nccl_configured(int device, int offset) {
  Lock lock(process.mutex);
  return *(const int *)((const char *)&process.configs[device] + offset);
}

void sim_nccl_capture_elsewhere() { ncclParamGraphRegister(); }

long sim_nccl_live() {
  Lock lock(process.mutex);
  return process.comms.size();
}
