// A group's side streams, and what it has last put on each stream.
#pragma once

#include <c10/core/impl/VirtualGuardImpl.h>

#include <atomic>
#include <map>
#include <mutex>
#include <set>
#include <thread>
#include <unordered_map>
#include <utility>
#include <vector>

#include "batch.h"
#include "device_event.h"
#include "device_request.h"
#include "interpreter.h"
#include "launch.h"
#include "work.h"

namespace lccl {

class Streams {
 public:
  // False for as long as the group has had nothing to do with a GPU.
  bool used() const { return used_; }

  void use(c10::Device device) {
    std::lock_guard lock(mutex_);
    devices_.insert(device.index());
    used_ = true;
  }

  // The stream for `request`, which now comes after all that `caller` has.
  c10::Stream sideStreamAfter(c10::Stream caller, const DeviceRequest &request) {
    std::pair key(request.device.index(), sideOf(request));
    std::lock_guard lock(mutex_);
    Side &side = side_.try_emplace(key, request.device).first->second;
    side.issued.record(caller);
    side.issued.block(side.stream);
    return side.stream;
  }

  // A stream runs in order, and a failure is final, so its last operation speaks for all.
  void note(c10::Stream stream, const Operation &operation, c10::intrusive_ptr<Work> work) {
    use(stream.device());
    if (!operation.isMessage()) {
      std::lock_guard lock(mutex_);
      last_[stream].swap(work);
    }
  }

  // When these have ended, so has all but the messages outside batches.
  Works lastOperations() const {
    Works works;
    std::lock_guard lock(mutex_);
    for (const auto &[stream, work] : last_) {
      works.push_back(work);
    }
    return works;
  }

  void forget() {
    Last dropped;
    std::lock_guard lock(mutex_);
    dropped.swap(last_);
  }

  // Waits for the current stream of each device in use. Unlike synchronize(), it can be stopped.
  void awaitCurrent(const Deadline &deadline) const {
    std::unique_lock lock(mutex_);
    const std::set<c10::DeviceIndex> devices = devices_;
    lock.unlock();
    WithoutGil released;
    for (c10::DeviceIndex index : devices) {
      c10::Stream stream = currentStream({c10::kCUDA, index});
      std::chrono::microseconds pause(10);
      while (!stream.query()) {
        deadline.nextSlice("the current stream's work");
        checkSignals();
        std::this_thread::sleep_for(pause);
        pause = std::min(pause * 5 / 4, kLongestPause);
      }
    }
  }

 private:
  using Last = std::unordered_map<c10::Stream, c10::intrusive_ptr<Work>>;

  struct Side {
    // From the pool of high priority, since futures take theirs from the other, in rotation.
    explicit Side(c10::Device device)
        : stream(c10::impl::VirtualGuardImpl(c10::kCUDA).getStreamFromGlobalPool(device, true)) {}

    const c10::Stream stream;
    DeviceEvent issued;
  };

  static constexpr std::chrono::microseconds kLongestPause{1000};

  // What may wait for any length of time is kept from holding up the collectives.
  static int sideOf(const DeviceRequest &request) {
    constexpr int kCollectives = -1, kSignals = -2;
    if (request.operation.isMessage()) {
      return request.peer();
    }
    return request.operation.kind == LCCL_WAIT_SIGNAL ? kSignals : kCollectives;
  }

  std::atomic<bool> used_{false};
  mutable std::mutex mutex_;
  std::set<c10::DeviceIndex> devices_;
  // By device, and by sideOf.
  std::map<std::pair<c10::DeviceIndex, int>, Side> side_;
  Last last_;
};

}  // namespace lccl
