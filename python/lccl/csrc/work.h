// c10d::Work over an lccl_work.
#pragma once

#include <c10/util/ScopeExit.h>
#include <c10/util/SmallVector.h>

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <thread>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <utility>
#include <vector>

#include "errors.h"
#include "hook.h"
#include "interpreter.h"
#include "lccl.h"
#include "pause.h"
#include "place.h"
#include "request.h"

namespace lccl {

using FuturePtr = c10::intrusive_ptr<c10::ivalue::Future>;
using Storages = std::vector<c10::ivalue::Future::WeakStorage>;
// Storages and not tensors, since set_() can part a tensor from its memory.
using Memory = c10::SmallVector<c10::Storage, 2>;

inline Memory memoryOf(std::initializer_list<at::TensorList> lists) {
  Memory memory;
  for (at::TensorList tensors : lists) {
    for (const at::Tensor &tensor : tensors) {
      memory.push_back(tensor.storage());
    }
  }
  return memory;
}

// What result() and the future hold.
struct Results {
  std::vector<at::Tensor> tensors;
  // With more than one, the future holds the tensors cut into that many lists.
  size_t lists = 1;

  FuturePtr makeFuture(std::vector<c10::Device> devices = {}) const {
    auto list = c10::ListType::ofTensors();
    return c10::make_intrusive<c10::ivalue::Future>(lists > 1 ? c10::ListType::create(list) : list,
                                                    std::move(devices));
  }

  // Waiters' streams come after those that are now current on the devices of `storages`.
  void fulfil(c10::ivalue::Future &future, const std::exception_ptr &error,
              Storages storages = {}) const {
    if (error) {
      future.setError(error);
    } else if (lists <= 1) {
      future.markCompleted(tensors, std::move(storages));
    } else {
      std::vector<std::vector<at::Tensor>> nested(lists);
      for (size_t i = 0; i < tensors.size(); ++i) {
        nested[i / (tensors.size() / lists)].push_back(tensors[i]);
      }
      future.markCompleted(nested, std::move(storages));
    }
  }
};

// Writes what lccl could not into the results, once the operation has succeeded.
using Finisher = std::function<void(lccl_work)>;

// A future for getFutureResult(), which holds how `future` ended and never fails.
inline FuturePtr toVerdict(const FuturePtr &future, lccl_group group) {
  auto judge = [group](c10::ivalue::Future &ended) {
    auto verdict = c10d::WorkResult::SUCCESS;
    if (ended.hasError()) {
      bool late = lccl_group_check(group) == LCCL_ERROR_TIMEOUT;
      verdict = late ? c10d::WorkResult::TIMEOUT : c10d::WorkResult::COMM_ERROR;
    }
    return c10::IValue(static_cast<int64_t>(verdict));
  };
  return future->then(judge, c10::IntType::get());
}

// When a wait gives up. torch says "never" with a timeout of zero.
class Deadline {
 public:
  explicit Deadline(milliseconds timeout) : timeout_(timeout) {}

  bool limited() const { return timeout_ > kNoTimeout; }

  // Set once the call that is waited for has written some of its outputs, in an earlier operation.
  bool midway = false;

  // How long to wait next. Throws once the time is up.
  milliseconds nextSlice(const char *title) const {
    if (!limited()) {
      return kSlice;
    }
    auto waited = std::chrono::floor<milliseconds>(std::chrono::steady_clock::now() - start_);
    if (waited >= timeout_) {
      fail<c10::DistError>("wait() timed out after ", timeout_.count(), " ms; ", title,
                           " is not cancelled, and can be waited for again");
    }
    return std::min(kSlice, timeout_ - waited);
  }

 private:
  const milliseconds timeout_;
  const std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

// One operation's work, which a Batch can be made of.
class Part : public c10d::Work {
 public:
  using c10d::Work::Work;

  bool wait(milliseconds timeout = kNoTimeout) override {
    waitUntil(Deadline(timeout));
    synchronize();
    return true;
  }

  // The half of wait() that can hold up the host. The other is synchronize().
  virtual void waitUntil(const Deadline &deadline) = 0;

  // Completes when the operation has ended, which on a GPU is later than getFuture() does.
  virtual FuturePtr outcome() { return getFuture(); }

  // Adds the operation that getFuture() follows, if that can be pending.
  virtual void addTo(Source & /*source*/) const {}
};

// A profiler's span, which lasts until it is destroyed, on any thread.
struct Span final : c10d::Work {
  using c10d::Work::Work;

  ~Span() override {
    if (recordFunctionEndCallback_) {
      recordFunctionEndCallback_();
    }
  }
};

// A callback costs a switch of threads, so a Work asks for one only when something must happen as
// the operation ends: a future, a finisher, a hook or a profiler span. It is then "observed", and
// the callback completes it. Otherwise the first thread to see the operation end does.
class Work final : public Part {
 public:
  // Starts the profiler's span, if there are tensors to be `shown` in it.
  Work(lccl_group group, int rank, const Operation &operation,
       std::optional<std::vector<at::Tensor>> shown, Results results = {}, Memory memory = {})
      : Part(rank, operation.type, shown ? operation.title : nullptr, shown),
        group_(group),
        title_(operation.title),
        ordered_(operation.isCollective()),
        results_(std::move(results)),
        memory_(std::move(memory)) {
    if (shown && operation.secondTitle != nullptr) {
      secondSpan_ = c10::make_intrusive<Span>(rank, operation.type, operation.secondTitle, shown);
    }
  }

  ~Work() override {
    endSpan();
    if (handle_ == 0) {
      return;
    }
    keepUntilDone(std::move(memory_));
    lccl_work_release(handle_);
  }

  // Takes over an operation that lccl has accepted. Comes before every other method.
  void adopt(lccl_work handle, Finisher finisher = {}, std::shared_ptr<CompletionHook> hook = {}) {
    handle_ = handle;
    finisher_ = std::move(finisher);
    hook_ = std::move(hook);
    if (hook_) {
      hook_->expect();
    }
    observed_ = finisher_ || hook_ || recordFunctionEndCallback_;
    if (observed_) {
      observe();
    }
  }

  // Takes the place of adopt() for an operation that has succeeded without a work.
  void adoptFinished(const lccl_work_info &info) {
    finished_ = info;
    completed_ = true;
    settled_ = true;
  }

  // It does not ask lccl for the outcome, which would count as the program having learnt of it.
  bool isCompleted() override {
    if (settled_ || completer_ == std::this_thread::get_id()) {
      return true;
    }
    if (info().end_ns == 0) {
      return false;
    }
    std::lock_guard lock(mutex_);
    return !observed_ || settled_;
  }

  // As quiet as isCompleted(). Only an operation that has succeeded has a duration.
  bool hasFailed() { return isCompleted() && info().duration_ns == 0; }

  bool isSuccess() const override {
    if (!exception()) {
      return true;
    }
    lccl_work_wait(handle_, 0);  // A callback may have fetched the error, unknown to the program.
    return false;
  }

  std::exception_ptr exception() const override {
    fetchOutcome();
    std::lock_guard lock(mutex_);
    return exception_;
  }

  void waitUntil(const Deadline &deadline) override {
    if (finished_) {
      return;
    }
    WithoutGil released;
    Pause::Lift lift;
    while (!endsWithin(deadline.nextSlice(title_))) {
      serveSignals(deadline.midway);
    }
    if (exception_) {
      std::rethrow_exception(exception_);
    }
  }

  std::vector<at::Tensor> result() override {
    requireSuccess("result");
    return results_.tensors;
  }

  int sourceRank() const override {
    if (opType_ != c10d::OpType::RECV && opType_ != c10d::OpType::RECVANYSOURCE) {
      return c10d::Work::sourceRank();
    }
    return finalInfo("source rank").source;
  }

  float getDuration() const override {
    return static_cast<float>(static_cast<double>(finalInfo("duration").duration_ns) / 1e6);
  }

  uint64_t getSequencenumber() const override { return finalInfo("sequence number").sequence; }

  FuturePtr getFuture() override {
    FuturePtr fresh = results_.makeFuture();
    std::unique_lock lock(mutex_);
    if (future_) {
      return future_;
    }
    if (completed_) {
      results_.fulfil(*fresh, exception_);  // Nobody else has it, so this runs no callback.
      return future_ = fresh;
    }
    future_ = fresh;
    if (!std::exchange(observed_, true)) {
      lock.unlock();
      observe();
    }
    return fresh;
  }

  FuturePtr getFutureResult() override { return toVerdict(getFuture(), group_); }

  // Overrides where torch has it.
  bool hasFutureResult() const { return true; }

  void addTo(Source &source) const override { source.add(ordered_ ? group_ : 0, handle_); }

  lccl_group group() const { return group_; }

  void endSpan() {
    secondSpan_.reset();
    if (auto end = std::exchange(recordFunctionEndCallback_, nullptr)) {
      end();
    }
  }

  // Whether the operation has ended and its callbacks, unless we are inside them, have run. After
  // a true answer exception_ no longer changes.
  bool endsWithin(milliseconds limit) {
    if (settled_ || completer_ == std::this_thread::get_id()) {
      return true;
    }
    lccl_status status = lccl_work_wait(handle_, limit.count());
    if (status == LCCL_PENDING) {
      return false;
    }
    if (status == LCCL_ERROR_FORKED) {
      check(status);  // Before mutex_, which a child may have inherited locked.
    }
    std::exception_ptr error = lastException(status);
    std::unique_lock lock(mutex_);
    if (!observed_ && !completed_) {
      exception_ = error;
      completed_ = true;
      settled_ = true;
    }
    if (!settled_ && ExitGuard::instance().closed()) {
      fail<c10::DistBackendError>(title_, " cannot complete while Python is finalising");
    }
    return cv_.wait_for(lock, limit, [this] { return settled_.load(); });
  }

  void keepUntilDone(Memory memory) const {
    lccl_work_info info{};
    info.size = sizeof info;
    if (!memory.empty() && !settled_ && lccl_work_get_info(handle_, &info) == LCCL_OK &&
        info.end_ns == 0) {
      lccl_work_forward(handle_, &releaseOrphan, new Orphan{group_, std::move(memory)});
    }
  }

 private:
  // The memory of an operation that has outlived its Work.
  struct Orphan {
    lccl_group group;
    Memory memory;
  };

  static void releaseOrphan(void *context, lccl_status, const char *) {
    auto *orphan = static_cast<Orphan *>(context);
    ExitGuard::instance().admit(orphan->group, [orphan] { delete orphan; });
  }

  static void onDone(void *context, lccl_status status, const char *message) {
    auto *work = static_cast<Work *>(context);
    ExitGuard::instance().admit(work->group_, [=] {
      auto forward = [work](auto error) {
        return std::make_exception_ptr(Forwarded(error, work->group_, work->handle_));
      };
      c10::intrusive_ptr<Work>::reclaim(work)->complete(toException(status, message, forward));
    });
  }

  void observe() {
    auto self = c10::intrusive_ptr<Work>::reclaim_copy(this);
    WithoutGil released;
    check(lccl_work_forward(handle_, &onDone, this));
    self.release();  // The callback owns it, and our caller holds another.
  }

  // Runs Python's signal handlers, unless they could see the outputs half written.
  void serveSignals(bool midway) {
    if (!handlesSignals()) {
      return;
    }
    if (isWritten()) {
      checkSignals();
      return;
    }
    // Once the operation has ended, a finisher may be writing.
    if (Pause pause(handle_); !midway && pause && !(finisher_ && info().end_ns != 0)) {
      checkSignals();
    } else {
      checkCtrlC();
    }
  }

  bool isWritten() const {
    std::lock_guard lock(mutex_);
    return completed_;
  }

  void fetchOutcome() const {
    if (auto *self = const_cast<Work *>(this); self->isCompleted()) {
      self->endsWithin(kSlice);
    }
  }

  lccl_work_info info() const {
    if (finished_) {
      return *finished_;
    }
    lccl_work_info info{};
    info.size = sizeof info;
    check(lccl_work_get_info(handle_, &info));
    return info;
  }

  // Runs the future's callbacks on lccl's thread, which is how lccl knows where in its order to
  // put the collectives that they start.
  void complete(std::exception_ptr error) {
    if (!error && finisher_) {
      try {
        finisher_(handle_);
      } catch (const std::exception &) {
        error = std::current_exception();
      }
    }
    endSpan();
    std::unique_lock lock(mutex_);
    exception_ = error;
    completed_ = true;
    completer_ = std::this_thread::get_id();
    FuturePtr future = future_;
    lock.unlock();

    auto wake = c10::make_scope_exit([this] {
      std::lock_guard relock(mutex_);
      settled_ = true;
      cv_.notify_all();
    });
    if (hook_) {
      hook_->report(opType_, handle_, !error);
    }
    if (future) {
      results_.fulfil(*future, error);
    }
  }

  // Does not wait for the callbacks, which may be the ones that woke the caller.
  void requireSuccess(const char *wanted) const {
    fetchOutcome();
    std::lock_guard lock(mutex_);
    if (!completed_) {
      fail<c10::Error>(title_, " has no ", wanted, " yet: call wait() first");
    }
    if (exception_) {
      std::rethrow_exception(exception_);
    }
  }

  lccl_work_info finalInfo(const char *wanted) const {
    requireSuccess(wanted);
    return info();
  }

  const lccl_group group_;
  const char *const title_;
  const bool ordered_;
  const Results results_;
  Memory memory_;
  c10::intrusive_ptr<Span> secondSpan_;
  lccl_work handle_ = 0;
  std::optional<lccl_work_info> finished_;
  Finisher finisher_;
  std::shared_ptr<CompletionHook> hook_;

  // Guarded by mutex_, as are the base's completed_ and exception_.
  bool observed_ = false;
  FuturePtr future_;

  std::atomic<std::thread::id> completer_{};
  // Set after completed_, once the future's callbacks have returned.
  std::atomic<bool> settled_{false};
};

}  // namespace lccl
