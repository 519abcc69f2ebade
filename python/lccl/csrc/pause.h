// Keeps an operation from writing its outputs while Python's signal handlers run.
#pragma once

#include <utility>

#include "lccl.h"

namespace lccl {

class Pause {
 public:
  // Is false if the outputs are partly written, and the operation goes on.
  explicit Pause(lccl_work work) : work_(work), outer_(std::exchange(current_, this)) {
    lccl_work_pause(work_, &handle_);
  }
  Pause(const Pause &) = delete;
  Pause &operator=(const Pause &) = delete;

  ~Pause() {
    end();
    current_ = outer_;
  }

  explicit operator bool() const { return handle_ != 0; }

  // Surrounds a wait for other ranks. If a handler makes one, such as a barrier, it may need the
  // paused operation to finish. The handler goes on once the outputs are whole again.
  class Lift {
   public:
    Lift() : lifted_(current_ != nullptr && *current_ ? current_ : nullptr) {
      if (lifted_ != nullptr) {
        lifted_->end();
      }
    }
    Lift(const Lift &) = delete;
    Lift &operator=(const Lift &) = delete;

    ~Lift() {
      while (lifted_ != nullptr &&
             lccl_work_pause(lifted_->work_, &lifted_->handle_) == LCCL_PENDING) {
        lccl_work_wait(lifted_->work_, /*timeout_ms=*/10);
      }
    }

   private:
    Pause *const lifted_;
  };

 private:
  void end() {
    if (handle_ != 0) {
      lccl_pause_end(std::exchange(handle_, 0));
    }
  }

  static inline thread_local Pause *current_ = nullptr;

  const lccl_work work_;
  Pause *const outer_;
  lccl_pause handle_ = 0;
};

}  // namespace lccl
