// c10d::Backend: each of torch's operations as a request to lccl.
//
// Where torch has renamed a method, the old name is overridden: the new one forwards to it.
#pragma once

#include <algorithm>
#include <memory>
#include <numeric>
#include <set>
#include <string>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <utility>
#include <variant>
#include <vector>

#include "abort_hooks.h"
#include "compound.h"
#include "core_store.h"
#include "create.h"
#include "errors.h"
#include "group.h"
#include "launch.h"
#include "lccl.h"
#include "reconfigure.h"
#include "request.h"
#include "sparse.h"
#include "split.h"
#include "window_c10d.h"

namespace lccl {

class Backend final : public c10d::Backend {
  using OpType = c10d::OpType;
  using Tensors = std::vector<at::Tensor>;
  using TensorLists = std::vector<Tensors>;
  using WorkPtr = c10::intrusive_ptr<c10d::Work>;

 public:
  using StorePtr = c10::intrusive_ptr<c10d::Store>;

  // Only a group that has a `store` can be reconfigured. With a `handle` of 0, it has to be.
  Backend(lccl_group handle, int rank, int size, const GroupSpec &spec, StorePtr store = {})
      : c10d::Backend(rank, size),
        group_(handle, rank, spec.name),
        globalRanks_(spec.globalRanks),
        timeout_(spec.timeout),
        nccl_(spec.nccl),
        store_(std::move(store)),
        ownHandle_(newHandle(globalRanks_.empty() ? rank : globalRanks_.at(rank))) {
    init();
    if (handle != 0) {
      abortHooks_->watch(handle);
    }
  }

  const std::string getBackendName() const override { return "lccl"; }

  // Collectives

  WorkPtr allreduce(Tensors &tensors, const c10d::AllreduceOptions &opts) override {
    if (!tensors.empty() && tensors.front().is_sparse()) {
      return allreduce_sparse(tensors, opts);
    }
    if (tensors.size() > 1) {
      return allreduceSeveral(tensors, opts);
    }
    const at::Tensor &tensor = only(tensors);
    Request request(kAllReduce, {}, tensor, opts.timeout);
    return group_.submit(request.reducing(opts.reduceOp), opts.asyncOp);
  }

  WorkPtr allreduce_sparse(Tensors &tensors, const c10d::AllreduceOptions &opts) override {
    const at::Tensor tensor = sparseSum(tensors);
    Tensors rows = toRows(tensor);
    Request request({"lccl:sparse_all_reduce", OpType::_ALLREDUCE_SPARSE, LCCL_SPARSE_ALL_REDUCE},
                    rows, {}, opts.timeout);
    std::vector<int64_t> shape = tensor.sizes().vec();
    shape.push_back(tensor.sparse_dim());
    request.reducing(opts.reduceOp).matrix(sparseHeight(tensor), sparseWidth(tensor));
    request.counts(shape, {});
    auto store = [tensors](lccl_work work) {
      for (const at::Tensor &each : tensors) {
        storeRows(work, each);
      }
    };
    return Group::awaitUnless(opts.asyncOp, group_.start(request, {tensors}, store));
  }

  WorkPtr allreduce_coalesced(Tensors &tensors,
                              const c10d::AllreduceCoalescedOptions &opts) override {
    return fuse(group_,
                {"lccl:all_reduce", OpType::ALLREDUCE_COALESCED, LCCL_ALL_REDUCE, LCCL_COALESCED},
                {}, tensors, &opts.reduceOp, opts.timeout, opts.asyncOp);
  }

  WorkPtr reduce(Tensors &tensors, const c10d::ReduceOptions &opts) override {
    Request request({"lccl:reduce", OpType::REDUCE, LCCL_REDUCE}, {}, only(tensors), opts.timeout);
    return group_.submit(request.reducing(opts.reduceOp).peer(opts.rootRank), opts.asyncOp);
  }

  WorkPtr broadcast(Tensors &tensors, const c10d::BroadcastOptions &opts) override {
    if (static_cast<size_t>(opts.rootTensor) >= tensors.size()) {
      fail<c10::ValueError>("broadcast: no tensor ", opts.rootTensor, " among ", tensors.size());
    }
    const at::Tensor &source = tensors[opts.rootTensor];
    Request request(kBroadcast, {}, source, opts.timeout);
    request.peer(opts.rootRank);
    if (tensors.size() == 1) {
      return group_.submit(request, opts.asyncOp);
    }
    requireInterchangeable("broadcast", tensors);
    return Group::awaitUnless(opts.asyncOp,
                              group_.start(request, {tensors}, copier(source, tensors)));
  }

  WorkPtr allgather(TensorLists &outputs, Tensors &inputs,
                    const c10d::AllgatherOptions &opts) override {
    if (inputs.size() > 1) {
      return allgatherSeveral(outputs, inputs, opts);
    }
    Request request({"lccl:all_gather", OpType::ALLGATHER, LCCL_ALL_GATHER, LCCL_LIST},
                    only(inputs), only(outputs), opts.timeout);
    return group_.submit(request, opts.asyncOp);
  }

  WorkPtr _allgather_base(at::Tensor &output, at::Tensor &input,
                          const c10d::AllgatherOptions &opts) override {
    Request request(kAllGather, input, output, opts.timeout);
    return group_.submit(request, opts.asyncOp);
  }

  WorkPtr allgather_coalesced(TensorLists &outputs, Tensors &inputs,
                              const c10d::AllgatherOptions &opts) override {
    Tensors flat;
    for (const Tensors &list : outputs) {
      if (list.size() != inputs.size()) {
        fail<c10::ValueError>("all_gather: a list of ", list.size(), " outputs for ", inputs.size(),
                              " inputs");
      }
      flat.insert(flat.end(), list.begin(), list.end());
    }
    Request request(
        {"lccl:all_gather", OpType::ALLGATHER_COALESCED, LCCL_ALL_GATHER, LCCL_COALESCED_LIST},
        inputs, flat, opts.timeout);
    return Group::awaitUnless(opts.asyncOp, group_.start(request, {flat, outputs.size()}));
  }

  WorkPtr allgather_into_tensor_coalesced(Tensors &outputs, Tensors &inputs,
                                          const c10d::AllgatherOptions &opts) override {
    return fuse(group_, {"lccl:all_gather", OpType::COALESCED, LCCL_ALL_GATHER, LCCL_COALESCED},
                inputs, outputs, nullptr, opts.timeout, opts.asyncOp);
  }

  WorkPtr gather(TensorLists &outputs, Tensors &inputs, const c10d::GatherOptions &opts) override {
    Request request({"lccl:gather", OpType::GATHER, LCCL_GATHER, LCCL_LIST}, only(inputs),
                    rootsList(outputs), opts.timeout);
    return group_.submit(request.peer(opts.rootRank), opts.asyncOp);
  }

  // Overrides where torch has it. Ranks other than the root pass a placeholder as the output.
  WorkPtr gather_into_tensor(at::Tensor &output, at::Tensor &input,
                             const c10d::GatherOptions &opts) {
    auto outputs = opts.rootRank == rank_ ? at::TensorList(output) : at::TensorList();
    Request request({"lccl:gather", OpType::GATHER, LCCL_GATHER}, input, outputs, opts.timeout);
    return group_.submit(request.peer(opts.rootRank), opts.asyncOp);
  }

  WorkPtr scatter(Tensors &outputs, TensorLists &inputs,
                  const c10d::ScatterOptions &opts) override {
    Request request({"lccl:scatter", OpType::SCATTER, LCCL_SCATTER, LCCL_LIST}, rootsList(inputs),
                    only(outputs), opts.timeout);
    return group_.submit(request.peer(opts.rootRank), opts.asyncOp);
  }

  WorkPtr reduce_scatter(Tensors &outputs, TensorLists &inputs,
                         const c10d::ReduceScatterOptions &opts) override {
    Request request({"lccl:reduce_scatter", OpType::REDUCE_SCATTER, LCCL_REDUCE_SCATTER, LCCL_LIST},
                    only(inputs), only(outputs), opts.timeout);
    return group_.submit(request.reducing(opts.reduceOp), opts.asyncOp);
  }

  WorkPtr _reduce_scatter_base(at::Tensor &output, at::Tensor &input,
                               const c10d::ReduceScatterOptions &opts) override {
    Request request(kReduceScatter, input, output, opts.timeout);
    return group_.submit(request.reducing(opts.reduceOp), opts.asyncOp);
  }

  WorkPtr reduce_scatter_tensor_coalesced(Tensors &outputs, Tensors &inputs,
                                          const c10d::ReduceScatterOptions &opts) override {
    return fuse(group_,
                {"lccl:reduce_scatter", OpType::COALESCED, LCCL_REDUCE_SCATTER, LCCL_COALESCED},
                inputs, outputs, &opts.reduceOp, opts.timeout, opts.asyncOp);
  }

  WorkPtr alltoall(Tensors &outputs, Tensors &inputs, const c10d::AllToAllOptions &opts) override {
    Request request({"lccl:all_to_all", OpType::ALLTOALL, LCCL_ALL_TO_ALL, LCCL_LIST}, inputs,
                    outputs, opts.timeout);
    return group_.submit(request, opts.asyncOp);
  }

  WorkPtr alltoall_base(at::Tensor &output, at::Tensor &input, std::vector<int64_t> &outputSplits,
                        std::vector<int64_t> &inputSplits,
                        const c10d::AllToAllOptions &opts) override {
    Request request(kAllToAll, input, output, opts.timeout);
    auto inputCounts = toCounts(input, inputSplits, size_);
    auto outputCounts = toCounts(output, outputSplits, size_);
    return group_.submit(request.counts(inputCounts, outputCounts), opts.asyncOp);
  }

  WorkPtr barrier(const c10d::BarrierOptions &opts) override {
    Request request({"lccl:barrier", OpType::BARRIER, LCCL_BARRIER}, {}, {}, opts.timeout);
    if (!opts.device_ids.empty() && cudaInUse()) {
      group_.use({c10::kCUDA, static_cast<c10::DeviceIndex>(opts.device_ids.front())});
    }
    return group_.barrier(request, opts.asyncOp);
  }

  // lccl always names every absent rank, so wait_all_ranks changes nothing.
  void monitoredBarrier(const c10d::BarrierOptions &opts, bool /*waitAllRanks*/) override {
    // Here torch means a timeout of zero literally, which lccl would read as the group's.
    auto timeout = opts.timeout == kNoTimeout ? milliseconds(1) : opts.timeout;
    Request request({"lccl:monitored_barrier", OpType::BARRIER, LCCL_MONITORED_BARRIER}, {}, {},
                    timeout);
    group_.submit(request, false);
  }

  // Messages

  WorkPtr send(Tensors &tensors, int destination, int tag) override {
    Request request(kSend, only(tensors), {});
    return group_.startMessage(request.peer(destination, tag), {tensors});
  }

  WorkPtr recv(Tensors &tensors, int source, int tag) override {
    if (source == LCCL_ANY_SOURCE) {
      fail<c10::ValueError>("recv: there is no rank ", source, "; leave src out to accept any");
    }
    Request request(kRecv, {}, only(tensors));
    return group_.startMessage(request.peer(source, tag), {tensors});
  }

  WorkPtr recvAnysource(Tensors &tensors, int tag) override {
    Request request({"lccl:recvAnySource", OpType::RECVANYSOURCE, LCCL_RECV}, {}, only(tensors));
    return group_.startMessage(request.peer(LCCL_ANY_SOURCE, tag), {tensors});
  }

  // Only CUDA messages need a batch to be safe from deadlock. Without one, batch_isend_irecv
  // returns a work for each message, as programs written for Gloo expect.
  bool supportsCoalescing() const override { return cudaInUse(); }
  void startCoalescing() override { group_.openBlock(); }
  WorkPtr endCoalescing() override { return group_.closeBlock(); }

  // The group

  void eagerConnectSingleDevice(at::Device device) override {
    if (device.is_cuda() && group_.handle() != 0) {
      group_.connect(device);
    }
  }

  std::string describeDevice(c10::DeviceIndex device) const { return group_.describe(device); }

  void standInForGloo() { group_.forGloo = true; }

  bool supportsSplitting() const override { return true; }

  // Every rank of this group calls it. One that is not in `ranks` gets null.
  c10::intrusive_ptr<c10d::Backend> split(const c10::intrusive_ptr<c10d::Store> &store,
                                          const std::vector<int> &ranks,
                                          const c10::intrusive_ptr<Options> &opts) override {
    return lastSplit_.once(store, [&] { return splitOff(ranks, opts); });
  }

  // A copy, because torch edits it to describe a split.
  c10::intrusive_ptr<Options> getBackendOptions() override {
    auto options = c10::make_intrusive<CopyableOptions>("lccl", timeout_.load());
    options->group_name = group_.name();
    options->group_desc = getGroupDesc();
    options->global_ranks_in_group.assign(globalRanks_.begin(), globalRanks_.end());
    return options;
  }

  void setTimeout(milliseconds timeout) override {
    requirePositive(timeout);
    group_.refuseIfDestroyed();
    // A group that is between members keeps the timeout for its next ones.
    lccl_status status = lccl_group_set_timeout(group_.handle(), timeout.count());
    check(status == LCCL_ERROR_HANDLE ? LCCL_OK : status);
    timeout_ = timeout;
  }

  // Every rank counts from zero, so there is nothing to agree on.
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override {
    return group_.handle() == 0 ? 0 : group_.info().sequence;
  }

  // Every Work is timed.
  void enableCollectivesTiming() override {}
  // Overrides where torch has it.
  bool collectivesTimingEnabled() const { return true; }

  void registerOnCompletionHook(CompletionHook::Function &&hook) override {
    if (hasHooks()) {
      fail<c10::ValueError>("group ", group_.name(), " has a completion hook already");
    }
    onCompletionHook_ = [](const std::shared_ptr<c10d::WorkInfo> &) {};  // For hasHooks().
    group_.setHook(std::move(hook));
  }

  void waitForPendingWorks() override { group_.drainHook(); }

  c10d::ErrorType getError() override {
    WithoutGil released;
    switch (group_.handle() == 0 ? LCCL_OK : lccl_group_check(group_.handle())) {
      case LCCL_OK:
        return c10d::ErrorType::SUCCESS;
      case LCCL_ERROR_TIMEOUT:
        return c10d::ErrorType::TIMEOUT;
      case LCCL_ERROR_PEER_LOST:
      case LCCL_ERROR_UNREACHABLE:
        return c10d::ErrorType::REMOTE_ERROR;
      default:
        return c10d::ErrorType::COMM_ERROR;
    }
  }

  void abort() override { abortBecause(nullptr); }

  // A group that is destroyed, or is the parent's in a forked child, has nothing left to abort.
  void abortBecause(const char *reason) {
    WithoutGil released;
    lccl_group_abort(group_.handle(), reason);
    Alarm::instance().withdraw();
  }

  void shutdown() override { group_.shutdown(); }

  // Recovery

  // Each member's rank when the job started.
  std::vector<int> globalRanks() const {
    std::vector<int> ranks = globalRanks_;
    if (ranks.empty()) {
      ranks.resize(size_);
      std::iota(ranks.begin(), ranks.end(), 0);
    }
    return ranks;
  }

  // Whether those are known to be ranks of torch's default group. They need not be in a group
  // that a program has put together with another job's processes, or has reconfigured.
  std::atomic<bool> ranksAreTheJobs{false};

  lccl_group handle() const { return group_.handle(); }

  // Claimed only so that dist.shrink_group gets as far as the advice below.
  bool supportsShrinking() const override { return true; }

  c10::intrusive_ptr<c10d::Backend> shrink(const std::vector<int64_t> & /*exclude*/, int /*flags*/,
                                           const c10::intrusive_ptr<Options> & /*opts*/) override {
    fail<c10::TypeError>(
        "this backend does not support shrinking through dist.shrink_group, which needs the old "
        "store and labels its result as Gloo; use lccl.shrink(group, exclude=ranks)");
  }

  // The group of the survivors, and a store that they serve among themselves.
  std::pair<c10::intrusive_ptr<Backend>, StorePtr> survivors(const std::string &name,
                                                             const std::vector<int> &exclude,
                                                             milliseconds timeout) {
    WithoutGil released;
    group_.info();  // Says why, if there is no group.
    lccl_group handle = createGroup({name, timeout, {}}, LCCL_ERROR_TIMEOUT,
                                    [&](const lccl_group_options *options, lccl_group *made) {
                                      return lccl_group_shrink(group_.handle(), exclude.data(),
                                                               exclude.size(), options, made);
                                    });
    lccl_group_info info{};
    info.size = sizeof info;
    check(lccl_group_get_info(handle, &info));
    GroupSpec spec{name, timeout_, std::vector<int>(info.num_ranks)};
    check(lccl_group_get_global_ranks(handle, spec.globalRanks.data(), spec.globalRanks.size()));
    auto shrunk = c10::make_intrusive<Backend>(handle, info.rank, info.num_ranks, spec);
    bequeath(*shrunk);
    shrunk->setTimeout(spec.timeout);
    return {shrunk, c10::make_intrusive<CoreStore>(handle, spec.timeout)};
  }

#ifdef C10D_BACKEND_HAS_RECONFIGURE
  bool supportsReconfigure() const override { return store_.defined(); }

  c10d::ReconfigureHandle get_reconfigure_handle() const override { return ownHandle_; }

  // Like Gloo's, it has finished by the time it returns.
  WorkPtr reconfigure(const c10d::ReconfigureOptions &opts) override {
    if (!store_) {
      fail<c10::NotImplementedError>("group ", group_.name(), " comes from a split or a shrink, ",
                                     "and has no store in which to meet new members");
    }
    if (usedUuids_.count(opts.uuid) > 0) {
      fail<c10::ValueError>("reconfigure: uuid ", opts.uuid, " was already used");
    }
    auto handles = std::visit(
        [](const auto &given) { return std::vector<std::string>(given.begin(), given.end()); },
        opts.handles);
    if (!std::holds_alternative<std::vector<std::string>>(opts.handles)) {
      std::sort(handles.begin(), handles.end());
    }
    Membership next = membershipOf(ownHandle_, handles);
    GroupSpec spec{c10::str(group_.name(), "@", opts.uuid), opts.timeout.value_or(timeout_.load()),
                   next.globalRanks, nccl_};
    requirePositive(spec.timeout);
    auto store = c10::make_intrusive<MembersStore>(handles.front(), store_);
    ranksAreTheJobs = false;
    group_.replace(next.rank, [&] { return createInJob(store, next.rank, next.size, spec); });
    rank_ = next.rank;
    size_ = next.size;
    globalRanks_ = next.globalRanks;
    usedUuids_.insert(opts.uuid);
    setTimeout(timeout_);
    abortHooks_->watch(group_.handle());
    return group_.makeBatch({}, {});
  }
#endif

  Group &group() { return group_; }

  // Keeps this backend alive.
  std::shared_ptr<Group> sharedGroup() {
    return {&group_, [self = c10::intrusive_ptr<Backend>::reclaim_copy(this)](Group *) {}};
  }

#ifdef C10D_BACKEND_HAS_WINDOW
  bool supportsWindow() const override { return true; }

  c10::intrusive_ptr<c10d::Window> new_window(const std::optional<at::Tensor> &tensor) override {
    return c10::make_intrusive<TorchWindow>(sharedGroup(), tensor);
  }
#endif

#ifdef C10D_BACKEND_HAS_HOOKS
  // Overrides where torch has it.
  bool supportsAbortHooks() const { return true; }
  void registerAbortHook(int64_t id, c10d::AbortHook hook) override {
    abortHooks_->add(id, std::move(hook));
  }
  void unregisterAbortHook(int64_t id) override { abortHooks_->remove(id); }
#endif

 private:
  WorkPtr allreduceSeveral(Tensors &tensors, const c10d::AllreduceOptions &opts) {
    requireInterchangeable("all_reduce", tensors);
    Request request({"lccl:all_reduce", OpType::ALLREDUCE, LCCL_ALL_REDUCE, LCCL_COALESCED}, {},
                    tensors, opts.timeout);
    request.reducing(opts.reduceOp);
    return Group::awaitUnless(opts.asyncOp,
                              group_.start(request, {tensors}, combiner(tensors, opts.reduceOp)));
  }

  // Each list of outputs gets all of rank 0's inputs, then all of rank 1's, and so on.
  WorkPtr allgatherSeveral(TensorLists &outputs, Tensors &inputs,
                           const c10d::AllgatherOptions &opts) {
    auto fits = [&](const Tensors &list) { return list.size() == inputs.size() * size_; };
    if (outputs.size() != inputs.size() || !std::all_of(outputs.begin(), outputs.end(), fits)) {
      fail<c10::ValueError>("all_gather: ", inputs.size(), " inputs need as many lists of ",
                            inputs.size() * size_, " outputs");
    }
    Tensors flat;
    for (const Tensors &list : outputs) {
      flat.insert(flat.end(), list.begin(), list.end());
    }
    requireInterchangeable("all_gather", flat);
    Request request({"lccl:all_gather", OpType::ALLGATHER, LCCL_ALL_GATHER, LCCL_COALESCED_LIST},
                    inputs, outputs.front(), opts.timeout);
    auto repeat = [flat, length = outputs.front().size()](lccl_work work) {
      for (size_t i = length; i < flat.size(); ++i) {
        copier(flat[i % length], {flat[i]})(work);
      }
    };
    return Group::awaitUnless(opts.asyncOp, group_.start(request, {flat, outputs.size()}, repeat));
  }

  c10::intrusive_ptr<c10d::Backend> splitOff(const std::vector<int> &ranks,
                                             const c10::intrusive_ptr<Options> &opts) {
    GroupSpec spec{opts->group_name, opts->timeout, {}, ncclConfigOf(opts)};
    const std::vector<int> all = globalRanks();
    for (int rank : ranks) {
      if (rank < 0 || rank >= size_) {
        fail<c10::ValueError>("split: no rank ", rank, " in a group of ", size_);
      }
      spec.globalRanks.push_back(all[rank]);
    }
    auto key = static_cast<int>(std::find(ranks.begin(), ranks.end(), rank_) - ranks.begin());
    auto size = static_cast<int>(ranks.size());
    int color = key < size ? *std::min_element(ranks.begin(), ranks.end()) : LCCL_NO_COLOR;
    lccl_group child = createGroup(
        spec, LCCL_ERROR_STORE, [&](const lccl_group_options *options, lccl_group *made) {
          return lccl_group_split(group_.handle(), color, key, options, made);
        });
    if (child == 0) {
      return nullptr;
    }
    auto backend = c10::make_intrusive<Backend>(child, key, size, spec);
    bequeath(*backend);
    return backend;
  }

  void bequeath(Backend &child) const {
    child.group_.forGloo = group_.forGloo;
    child.ranksAreTheJobs = ranksAreTheJobs.load();
  }

  static void requirePositive(milliseconds timeout) {
    if (timeout <= milliseconds(0)) {
      fail<c10::ValueError>("a timeout must be positive, not ", timeout.count(), " ms");
    }
  }

  template <typename Item>
  static const Item &only(const std::vector<Item> &items) {
    if (items.size() != 1) {
      fail<c10::ValueError>("expected one tensor, or one list of them, for this rank, but got ",
                            items.size(), "; the coalesced operations take several");
    }
    return items.front();
  }

  static at::TensorList rootsList(const TensorLists &lists) {
    return lists.empty() ? at::TensorList() : at::TensorList(only(lists));
  }

  Group group_;
  std::vector<int> globalRanks_;
  std::atomic<milliseconds> timeout_;
  const std::map<std::string, std::string> nccl_;
  const std::shared_ptr<AbortHooks> abortHooks_ = std::make_shared<AbortHooks>();
  LastSplit lastSplit_;

  // For reconfigure.
  const StorePtr store_;
  const std::string ownHandle_;
  std::set<int64_t> usedUuids_;
};

}  // namespace lccl
