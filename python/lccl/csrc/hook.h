// A group's completion hook, and the count of operations that have yet to reach it.
#pragma once

#include <c10/util/ScopeExit.h>

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "interpreter.h"
#include "lccl.h"

namespace lccl {

class CompletionHook {
 public:
  using Function = std::function<void(std::shared_ptr<c10d::WorkInfo>)>;

  explicit CompletionHook(Function function) : function_(std::move(function)) {}

  // Each call is followed by one of report().
  void expect() {
    std::lock_guard lock(mutex_);
    ++expected_;
  }

  // The hook hears only of operations that succeeded, and its own failure is not theirs.
  void report(c10d::OpType type, lccl_work work, bool succeeded) {
    auto countDown = c10::make_scope_exit([this] {
      std::lock_guard lock(mutex_);
      --expected_;
      reported_.notify_all();
    });
    lccl_work_info info{};
    info.size = sizeof info;
    if (!succeeded || lccl_work_get_info(work, &info) != LCCL_OK) {
      return;
    }
    std::chrono::nanoseconds duration(info.duration_ns);
    auto age =
        std::chrono::system_clock::now().time_since_epoch() - std::chrono::nanoseconds(info.end_ns);
    auto end = std::chrono::steady_clock::now() - age;
    try {
      function_(
          std::make_shared<c10d::WorkInfo>(type, info.sequence, end - duration, end, duration));
    } catch (const std::exception &error) {
      fprintf(stderr, "lccl: the completion hook failed: %s\n", error.what());
    }
  }

  void drain() {
    WithoutGil released;
    while (!drainsWithin(kSlice) && !ExitGuard::instance().closed()) {
      checkSignals();
    }
  }

 private:
  bool drainsWithin(milliseconds limit) {
    std::unique_lock lock(mutex_);
    return reported_.wait_for(lock, limit, [this] { return expected_ == 0; });
  }

  const Function function_;
  std::mutex mutex_;
  std::condition_variable reported_;
  size_t expected_ = 0;
};

}  // namespace lccl
