// c10d::Work for an operation that is on a side stream.
#pragma once

#include <thread>
#include <utility>
#include <vector>

#include "device_event.h"
#include "interpreter.h"
#include "launch.h"
#include "work.h"

namespace lccl {

// Keeps torch's allocator from reusing `memory` until `stream` has run what it has by then.
inline void keepForStream(const Memory &memory, c10::Stream stream) {
  for (const c10::Storage &storage : memory) {
    c10::impl::VirtualGuardImpl(c10::kCUDA).recordDataPtrOnStream(storage.data_ptr(), stream);
  }
}

// As with torch's NCCL backend, to wait is to order the current stream after the operation.
class DeviceWork final : public Part {
 public:
  // The side stream is current, and has just been given all that the operation does with `memory`.
  // It was issued on `caller`, and `status` follows it in lccl.
  DeviceWork(int rank, c10::intrusive_ptr<lccl::Work> status, c10::Stream caller, Results results,
             Memory memory, bool blocking, bool captured)
      : Part(rank, status->retrieveOpType()),
        status_(std::move(status)),
        caller_(caller),
        side_(currentStream(caller.device())),
        blocking_(blocking),
        captured_(captured),
        results_(std::move(results)),
        future_(results_.makeFuture({caller.device()})),
        memory_(std::move(memory)) {
    end_.record(side_);
    // A future orders streams only for the storages that it knows, and there may be no results.
    Storages storages;
    for (const c10::Storage &storage : memory_) {
      storages.push_back(storage.getWeakStorageImpl());
    }
    results_.fulfil(*future_, nullptr, std::move(storages));
  }

  // An operation can fail while its kernels are still queued, and those go on to write.
  ~DeviceWork() override {
    try {
      if (!memory_.empty() && (!status_->isCompleted() || status_->hasFailed())) {
        keepForStream(memory_, side_);
      }
    } catch (const c10::Error &) {
      // CUDA has failed or shut down, or this is a forked child. No kernel runs any more.
    }
    status_->keepUntilDone(std::move(memory_));
  }

  bool isCompleted() override {
    WithoutGil released;
    if (status_->hasFailed()) {
      return true;
    }
    if (!captured_ && !end_.query()) {
      return false;
    }
    // lccl may not have seen yet what the event shows, and only it knows the outcome.
    auto limit = std::chrono::steady_clock::now() + kSlice;
    while (!status_->isCompleted() && std::chrono::steady_clock::now() < limit) {
      std::this_thread::sleep_for(std::chrono::microseconds(20));
    }
    return status_->isCompleted();
  }

  bool isSuccess() const override { return !exception(); }
  std::exception_ptr exception() const override { return latest().exception(); }

  void waitUntil(const Deadline &deadline) override {
    if (blocking_ || deadline.limited()) {
      WithoutGil released;
      status_->waitUntil(deadline);
      if (!captured_) {
        end_.synchronize();  // At most some copies are left.
      }
    }
    throwIfFailed();
  }

  void synchronize() override {
    c10::Stream stream = currentStream(caller_.device());
    end_.block(stream);
    // The allocator reuses memory in the order of the caller's stream, which now comes after us.
    Memory released;
    if (stream == caller_) {
      std::lock_guard lock(mutex_);
      released.swap(memory_);
    }
    c10d::Work::synchronize();
  }

  void blockCurrentStream() override { synchronize(); }

  std::vector<at::Tensor> result() override {
    throwIfFailed();
    return results_.tensors;
  }

  int sourceRank() const override { return latest().sourceRank(); }
  float getDuration() const override { return latest().getDuration(); }
  uint64_t getSequencenumber() const override { return latest().getSequencenumber(); }

  // Complete from the start. Waiting on it orders streams, and its callbacks run on one that is.
  FuturePtr getFuture() override {
    if (blocking_) {
      Alarm::instance().ticket(status_->group(), true);  // No wait on the host comes with a future.
    }
    return future_;
  }

  FuturePtr outcome() override { return status_->getFuture(); }
  FuturePtr getFutureResult() override { return status_->getFutureResult(); }

  // Overrides where torch has it.
  bool hasFutureResult() const { return true; }

 private:
  void throwIfFailed() const {
    if (auto error = status_->exception()) {
      std::rethrow_exception(error);
    }
  }

  const lccl::Work &latest() const {
    const_cast<DeviceWork *>(this)->isCompleted();
    return *status_;
  }

  const c10::intrusive_ptr<lccl::Work> status_;
  const c10::Stream caller_;
  const c10::Stream side_;
  const bool blocking_;
  // The event of an operation in a CUDA graph stands for no moment, and cannot be asked.
  const bool captured_;
  const Results results_;
  const FuturePtr future_;
  DeviceEvent end_;
  // Guarded by mutex_.
  Memory memory_;
};

}  // namespace lccl
