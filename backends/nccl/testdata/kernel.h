// A group of calls, from its launch to what it does on the stream.
#pragma once

#include <utility>

#include "communicator.h"

// As in NCCL, it reads the variable once, and is not exported.
[[gnu::visibility("hidden"), gnu::noinline]] int64_t ncclParamGraphRegister() {
  static const int64_t cache = setting("NCCL_GRAPH_REGISTER", 1);
  return cache;
}

namespace {

struct Call {
  int function;
  char *in, *out;
  size_t count;
  int type, peer;
  Operator op;

  size_t size() const { return count * kTypes[type].size; }
  bool is_message() const { return function == API_SEND || function == API_RECV; }
  bool reduces() const {
    return function == API_ALL_REDUCE || function == API_REDUCE || function == API_REDUCE_SCATTER;
  }
  bool gives(int rank) const { return function != API_BROADCAST || rank == peer; }
  bool takes(int rank) const { return function != API_REDUCE || rank == peer; }
  // NCCL picks the algorithm of these by their size.
  bool needs_ring() const {
    return size() >= 1 << 16 && (function == API_ALL_REDUCE || function == API_ALL_GATHER ||
                                 function == API_REDUCE_SCATTER);
  }
  int channel(int rank) const {
    return (function == API_SEND) == (rank < peer) ? kUpward : kDownward;
  }

  bool overlaps_out_of_place(int rank, int ranks) const {
    if (is_message() || !gives(rank) || !takes(rank)) return false;
    bool gathers = function == API_ALL_GATHER, scatters = function == API_REDUCE_SCATTER;
    if (in + (scatters ? rank * size() : 0) == out + (gathers ? rank * size() : 0)) return false;
    return in < out + (gathers ? ranks : 1) * size() && out < in + (scatters ? ranks : 1) * size();
  }
};

struct Kernel {
  std::shared_ptr<Comm> comm;
  drv_handle stream = 0;
  std::atomic<int> &begun;
  const std::atomic<int> &stalled;
  std::vector<Call> calls;
  // Whether peers write straight into its buffers.
  bool registered = false;

  // NCCL connects at first use, so a launch can wait for a peer to make its own call.
  int introduce() const {
    std::vector<Transfer> greetings;
    char said = 0, heard;
    auto greet = [&](int r, int channel) {
      if (std::exchange(comm->introduced[r * kChannels + channel], true)) return;
      greetings.push_back({r, channel, true, &said, 1});
      greetings.push_back({r, channel, false, &heard, 1});
    };
    for (const Call &call : calls) {
      for (int r = 0; r < comm->size; r++) {
        if (r == comm->rank || (call.is_message() && r != call.peer)) continue;
        greet(r, call.is_message() ? call.channel(comm->rank) : kCollectives);
        if (call.needs_ring()) greet(r, kRing);
      }
    }
    return comm->set_up(std::move(greetings), comm->aborted);
  }

  std::vector<Call> with_self(int function) const {
    std::vector<Call> found;
    for (const Call &call : calls) {
      if (call.function == function && call.peer == comm->rank) found.push_back(call);
    }
    return found;
  }

  // A communicator's kernels run one after another, whatever their streams.
  int launch() const {
    if (with_self(API_SEND).size() != with_self(API_RECV).size()) {
      return warn(kBadUsage, "Trying to send to self without a matching recv");
    }
    TRY(introduce());
    auto *copy = new Kernel(*this);
    int status;
    drv_handle graph;
    if (cuStreamGetCaptureInfo_v3(stream, &status, nullptr, &graph, nullptr, nullptr, nullptr) ==
            0 &&
        status != DRV_STREAM_CAPTURE_STATUS_NONE) {
      return copy->capture(graph);
    }
    auto run = [](void *kernel) { std::unique_ptr<Kernel>((Kernel *)kernel)->run(); };
    if (cuStreamWaitEvent(stream, comm->last_kernel, 0) || cuLaunchHostFunc(stream, run, copy)) {
      delete copy;
      return warn(kCudaError, "Cuda failure");
    }
    return cuEventRecord(comm->last_kernel, stream) == 0 ? 0 : warn(kCudaError, "Cuda failure");
  }

  // Gives this kernel to a graph. As with NCCL_GRAPH_MIXING_SUPPORT, the default, replays keep the
  // order.
  int capture(drv_handle graph) {
    registered = ncclParamGraphRegister() != 0;
    comm->captured++;
    auto destroy = [](void *kernel) {
      std::unique_ptr<Kernel>((Kernel *)kernel)->comm->captured--;
    };
    drv_handle object;
    bool failed =
        cuUserObjectCreate(&object, this, destroy, 1, DRV_USER_OBJECT_NO_DESTRUCTOR_SYNC) ||
        cuGraphRetainUserObject(graph, object, 1, DRV_GRAPH_USER_OBJECT_MOVE) ||
        cuStreamWaitEvent(stream, comm->last_kernel, DRV_EVENT_WAIT_EXTERNAL) ||
        cuLaunchHostFunc(
            stream, [](void *kernel) { ((Kernel *)kernel)->run(); }, this) ||
        cuEventRecordWithFlags(comm->last_kernel, stream, DRV_EVENT_RECORD_EXTERNAL);
    return failed ? warn(kCudaError, "Cuda failure") : apiSuccess;
  }

  void run() const {
    begun++;
    await(comm->aborted, [&] { return stalled == 0; });
    auto sent = with_self(API_SEND), received = with_self(API_RECV);
    for (size_t i = 0; i < sent.size(); i++) {
      forbid(sent[i].size() != received[i].size(), "a message to self has two sizes");
      memmove(received[i].out, sent[i].in, sent[i].size());
    }
    std::vector<Transfer> messages;
    for (const Call &call : calls) {
      if (!call.is_message() || call.peer == comm->rank) continue;
      bool is_send = call.function == API_SEND;
      messages.push_back({call.peer, call.channel(comm->rank), is_send,
                          is_send ? call.in : call.out, call.size()});
    }
    move(std::move(messages));
    for (const Call &call : calls) {
      if (!call.is_message()) run_collective(registered ? with_roots_count(call) : call);
    }
  }

  // A root writes as much to a registered buffer as it has itself.
  Call with_roots_count(Call call) const {
    if (call.function != API_BROADCAST) return call;
    std::vector<Transfer> counts;
    for (int r = 0; r < comm->size; r++) {
      if (r != comm->rank && (call.gives(r) || call.gives(comm->rank))) {
        counts.push_back({r, kCollectives, r != call.peer, (char *)&call.count, sizeof call.count});
      }
    }
    comm->mesh.run(counts, comm->aborted);
    return call;
  }

  void run_collective(const Call &call) const {
    const int rank = comm->rank, ranks = comm->size;
    const size_t size = call.size(), stride = call.function == API_REDUCE_SCATTER ? size : 0;
    const Type &type = kTypes[call.type];
    std::vector<char> mine, parts(size * ranks);
    if (call.gives(rank)) mine.assign(call.in, call.in + size + stride * (ranks - 1));
    if (call.reduces()) type.scale(mine.data(), mine.size() / type.size, call.op, ranks);

    std::vector<Transfer> transfers;
    for (int r = 0; r < ranks; r++) {
      if (r == rank) continue;
      if (call.gives(rank) && call.takes(r)) {
        transfers.push_back({r, kCollectives, true, &mine[r * stride], size});
      }
      if (call.gives(r) && call.takes(rank)) {
        transfers.push_back({r, kCollectives, false, &parts[r * size], size});
      }
    }
    if (!move(std::move(transfers)) || !call.takes(rank)) return;

    if (call.gives(rank)) memcpy(&parts[rank * size], &mine[rank * stride], size);
    if (call.reduces()) {
      int last = call.function == API_ALL_REDUCE ? 0 : rank;
      type.reduce(call.out, parts.data(), call.count, call.op.builtin, ranks, last);
    } else if (call.function == API_BROADCAST) {
      memcpy(call.out, &parts[call.peer * size], size);
    } else {
      memcpy(call.out, parts.data(), parts.size());
    }
  }

  // A kernel whose peer has gone spins until it is aborted. Only a network notices.
  // One that is aborted tells its peers that their data are there.
  bool move(std::vector<Transfer> transfers) const {
    int outcome = comm->mesh.run(transfers, comm->aborted);
    if (outcome == Mesh::kAborted) comm->mesh.feign(transfers);
    if (outcome < 0) return outcome == Mesh::kDone;
    if (comm->places[outcome].host != host_id()) {
      comm->network_result = warn(apiRemoteError, "Connection closed by remote peer");
    }
    return await(comm->aborted, [] { return false; });
  }
};

}  // namespace
