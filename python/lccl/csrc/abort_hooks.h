// The functions that torch wants called when a group fails.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <utility>

#include "errors.h"
#include "interpreter.h"
#include "lccl.h"

namespace lccl {

class AbortHooks : public std::enable_shared_from_this<AbortHooks> {
 public:
  using Function = std::function<void()>;

  // Has the hooks that there are by then run when `group` fails.
  void watch(lccl_group group) {
    auto context = std::make_unique<Watch>(Watch{group, weak_from_this()});
    WithoutGil released;
    check(lccl_group_on_failure(group, &onFailure, context.get()));
    context.release();
  }

  void add(int64_t id, Function function) {
    auto hook = std::make_shared<Function>(std::move(function));
    std::lock_guard lock(mutex_);
    hooks_[id].swap(hook);
  }

  void remove(int64_t id) {
    Table::node_type removed;
    std::lock_guard lock(mutex_);
    removed = hooks_.extract(id);
  }

 private:
  // Pointers, because copying a Python function takes the GIL. So does dropping one, which is why
  // the methods above declare what they drop before their lock.
  using Table = std::map<int64_t, std::shared_ptr<Function>>;

  struct Watch {
    lccl_group group;
    std::weak_ptr<AbortHooks> hooks;
  };

  static void onFailure(void *context, lccl_status status, const char * /*message*/) {
    std::unique_ptr<Watch> watch(static_cast<Watch *>(context));
    if (status == LCCL_ERROR_CLOSED) {
      return;
    }
    ExitGuard::instance().admit(watch->group, [&] {
      if (auto hooks = watch->hooks.lock()) {
        hooks->run();
      }
    });
  }

  // A hook's own failure hides neither the group's nor the other hooks.
  void run() {
    std::unique_lock lock(mutex_);
    const Table hooks = hooks_;
    lock.unlock();
    for (const auto &[id, hook] : hooks) {
      try {
        (*hook)();
      } catch (const std::exception &error) {
        fprintf(stderr, "lccl: an abort hook failed: %s\n", error.what());
      }
    }
  }

  std::mutex mutex_;
  Table hooks_;
};

}  // namespace lccl
