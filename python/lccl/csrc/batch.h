// One c10d::Work for several operations.
#pragma once

#include <c10/core/StreamGuard.h>

#include <algorithm>
#include <atomic>
#include <deque>
#include <memory>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <utility>
#include <vector>

#include "work.h"

namespace lccl {

using Works = std::deque<c10::intrusive_ptr<Part>>;

// Ends when all its parts have, and fails as the first of them that failed.
class Batch final : public c10d::Work {
 public:
  Batch(lccl_group group, int rank, Works parts, Results results)
      : c10d::Work(rank, c10d::OpType::COALESCED),
        group_(group),
        parts_(std::move(parts)),
        results_(std::move(results)) {}

  bool isCompleted() override {
    return std::all_of(parts_.begin(), parts_.end(),
                       [](auto &part) { return part->isCompleted(); });
  }

  bool isSuccess() const override { return !exception(); }

  std::exception_ptr exception() const override {
    for (const auto &part : parts_) {
      if (auto error = part->exception()) {
        return error;
      }
    }
    return nullptr;
  }

  bool wait(milliseconds timeout = kNoTimeout) override {
    Deadline deadline(timeout);
    for (const auto &part : parts_) {
      part->waitUntil(deadline);
      deadline.midway = !results_.tensors.empty() && results_.tensors.front().is_cpu();
    }
    synchronize();
    return true;
  }

  void synchronize() override {
    for (const auto &part : parts_) {
      part->synchronize();
    }
    c10d::Work::synchronize();
  }

  std::vector<at::Tensor> result() override {
    for (const auto &part : parts_) {
      part->result();  // Throws unless it has succeeded.
    }
    return results_.tensors;
  }

  float getDuration() const override {
    float total = 0;
    for (const auto &part : parts_) {
      total += part->getDuration();
    }
    return total;
  }

  FuturePtr getFuture() override {
    Futures futures;
    std::vector<c10::Device> devices;
    for (const auto &part : parts_) {
      const auto &more = futures.emplace_back(part->getFuture())->devices();
      devices.insert(devices.end(), more.begin(), more.end());
    }
    FuturePtr fresh = results_.makeFuture(std::move(devices));
    {
      std::lock_guard lock(mutex_);
      if (future_) {
        return future_;
      }
      future_ = fresh;
    }
    afterAll(futures, [self = c10::intrusive_ptr<Batch>::reclaim_copy(this)] { self->fulfil(); });
    return fresh;
  }

  FuturePtr getFutureResult() override {
    Futures outcomes;
    for (const auto &part : parts_) {
      outcomes.push_back(part->outcome());
    }
    FuturePtr ended = Results().makeFuture();
    afterAll(outcomes, [self = c10::intrusive_ptr<Batch>::reclaim_copy(this), ended] {
      Results().fulfil(*ended, self->exception());
    });
    return toVerdict(ended, group_);
  }

  // Overrides where torch has it.
  bool hasFutureResult() const { return true; }

  void addTo(Source &source) const {
    for (const auto &part : parts_) {
      part->addTo(source);
    }
  }

 private:
  using Futures = std::vector<FuturePtr>;

  template <typename Then>
  static void afterAll(const Futures &futures, const Then &then) {
    // The extra count is this thread's, so that a batch with no parts completes too.
    auto remaining = std::make_shared<std::atomic<size_t>>(futures.size() + 1);
    auto countDown = [then, remaining] {
      if (--*remaining == 0) {
        then();
      }
    };
    for (const FuturePtr &future : futures) {
      future->addCallback([countDown](c10::ivalue::Future &) { countDown(); },
                          /*uses_future=*/false);
    }
    countDown();
  }

  // The parts on GPUs are joined on spare streams, which leaves the caller's free to go on.
  void fulfil() {
    std::vector<c10::Stream> spare;
    for (c10::Device device : future_->devices()) {
      spare.push_back(c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device));
    }
    c10::MultiStreamGuard onSpare(spare);
    Storages storages;
    for (const auto &part : parts_) {
      if (FuturePtr future = part->getFuture(); !future->devices().empty()) {
        future->wait();
        storages.insert(storages.end(), future->storages().begin(), future->storages().end());
      }
    }
    results_.fulfil(*future_, exception(), std::move(storages));
  }

  const lccl_group group_;
  const Works parts_;
  const Results results_;
  FuturePtr future_;
};

}  // namespace lccl
