// Makes lccl_groups, in ways that Ctrl-C can stop.
#pragma once

#include <algorithm>
#include <exception>
#include <functional>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "errors.h"
#include "interpreter.h"
#include "lccl.h"
#include "pause.h"
#include "torch_store.h"

namespace lccl {

struct GroupSpec {
  std::string name;
  milliseconds timeout;
  // Each member's rank when the job started. Empty for the default group, or to take the parent's.
  std::vector<int> globalRanks;
  // Fields of ncclConfig_t.
  std::map<std::string, std::string> nccl = {};
};

// Calls `create(options, &group)` so that Ctrl-C can stop it, as can an exception from `watch`.
// A timeout is reported as the status `late`.
template <typename Create>
lccl_group createGroup(const GroupSpec &spec, lccl_status late, const Create &create,
                       const std::function<void()> &watch = {}) {
  struct Vigil {
    const std::function<void()> &watch;
    std::exception_ptr raised;
  } vigil{watch, nullptr};
  lccl_group_options options{};
  options.size = sizeof options;
  options.name = spec.name.c_str();
  options.timeout_ms = std::max<int64_t>(spec.timeout.count(), 1);
  options.global_ranks = spec.globalRanks.data();
  options.num_global_ranks = spec.globalRanks.size();
  std::vector<lccl_setting> nccl;
  for (const auto &[name, value] : spec.nccl) {
    nccl.push_back({name.c_str(), value.c_str()});
  }
  options.nccl_config = nccl.data();
  options.num_nccl_config = nccl.size();
  options.interrupted_context = &vigil;
  options.interrupted = [](void *context) {
    auto *vigil = static_cast<Vigil *>(context);
    try {
      checkSignals();
      if (vigil->watch) {
        vigil->watch();
      }
      return 0;
    } catch (const std::exception &) {
      vigil->raised = std::current_exception();
      return 1;
    }
  };

  WithoutGil released;
  Pause::Lift lift;
  lccl_group group = 0;
  lccl_status status = create(&options, &group);
  if (vigil.raised) {
    if (group != 0) {
      lccl_group_destroy(group);
    }
    std::rethrow_exception(vigil.raised);
  }
  check(status == LCCL_ERROR_TIMEOUT ? late : status);
  return group;
}

// The groups through which a new one may be made: see lccl_group_create_in_job.
struct Job {
  lccl_group world = 0;
  std::vector<lccl_group> others;
};

inline lccl_group createInJob(c10::intrusive_ptr<c10d::Store> store, int rank, int size,
                              const GroupSpec &spec, const Job &job = {},
                              const std::function<void()> &watch = {}) {
  WithoutGil released;
  LentStore lent(std::move(store));
  auto create = [&](const lccl_group_options *options, lccl_group *made) {
    return lccl_group_create_in_job(job.world, job.others.data(), job.others.size(), lent.handle(),
                                    rank, size, options, made);
  };
  return createGroup(spec, LCCL_ERROR_STORE, create, watch);
}

// Returns a name that these ranks share with no others, earlier jobs' included.
inline std::string meetForName(c10::intrusive_ptr<c10d::Store> store, int rank, int size,
                               milliseconds timeout) {
  WithoutGil released;
  LentStore lent(std::move(store));
  char name[LCCL_MEETING_NAME_SIZE];
  createGroup({"torch", timeout, {}}, LCCL_ERROR_STORE,
              [&](const lccl_group_options *options, lccl_group *) {
                return lccl_store_meet(lent.handle(), rank, size, options, name);
              });
  return name;
}

}  // namespace lccl
