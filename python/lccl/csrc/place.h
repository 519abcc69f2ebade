// What lccl._futures needs to give a Python callback its place in a group's order.
#pragma once

#include <c10/util/ScopeExit.h>
#include <pybind11/pybind11.h>

#include <optional>
#include <utility>
#include <vector>

#include "interpreter.h"
#include "lccl.h"
#include "pause.h"

namespace lccl {

// The operations on the host that a future follows.
class Source {
 public:
  Source() = default;

  // For a future that follows all of theirs.
  explicit Source(const std::vector<const Source *> &sources) {
    for (const Source *source : sources) {
      join(source->group());
      works_.insert(works_.end(), source->works_.begin(), source->works_.end());
    }
  }

  // `group` is 0 unless `work` is a collective.
  void add(lccl_group group, lccl_work work) {
    join(group);
    works_.push_back(work);
  }

  // The group of which they all are collectives, or 0.
  lccl_group group() const { return group_.value_or(0); }
  bool ordered() const { return group() != 0; }
  const std::vector<lccl_work> &works() const { return works_; }

  // Waits until all have ended, or one has failed. Unlike the future's own wait, this one
  // runs a message's timeout, and Ctrl-C ends it.
  void wait() const {
    WithoutGil released;
    Pause::Lift lift;
    for (lccl_work work : works_) {
      lccl_status status = LCCL_PENDING;
      while ((status = lccl_work_wait(work, kSlice.count())) == LCCL_PENDING) {
        checkSignals();
      }
      if (status != LCCL_OK && status != LCCL_ERROR_HANDLE) {
        return;
      }
    }
  }

 private:
  void join(lccl_group group) { group_ = group_.value_or(group) == group ? group : 0; }

  std::optional<lccl_group> group_;
  std::vector<lccl_work> works_;
};

class Place {
 public:
  // There is none in a forked child, or once the group is gone: nothing is left to order there.
  explicit Place(const Source &source) {
    lccl_place_reserve(source.group(), source.works().data(), source.works().size(), &handle_);
  }
  Place(const Place &) = delete;
  Place &operator=(const Place &) = delete;

  // A place that was never used must not hold up the group.
  ~Place() {
    if (handle_ != 0) {
      lccl_place_enter(handle_);
      lccl_place_leave(handle_);
    }
  }

  pybind11::object run(const pybind11::object &callback, const pybind11::object &argument) {
    lccl_place handle = std::exchange(handle_, 0);
    lccl_place_enter(handle);
    auto leave = c10::make_scope_exit([handle] { lccl_place_leave(handle); });
    return callback(argument);
  }

 private:
  lccl_place handle_ = 0;
};

}  // namespace lccl
