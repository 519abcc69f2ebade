// The handles of torch's reconfigure API, and the group that a set of them describes.
#pragma once

#include <string>
#include <vector>

#include "errors.h"

namespace lccl {

inline std::string newHandle(int globalRank) {
  char handle[LCCL_RECONFIGURE_HANDLE_SIZE];
  check(lccl_reconfigure_handle(globalRank, handle));
  return handle;
}

struct Membership {
  int rank;
  int size;
  // Empty if several processes started with the same rank.
  std::vector<int> globalRanks;
};

inline Membership membershipOf(const std::string &own, const std::vector<std::string> &handles) {
  std::vector<const char *> texts;
  for (const auto &handle : handles) {
    texts.push_back(handle.c_str());
  }
  Membership next{0, static_cast<int>(handles.size()), std::vector<int>(handles.size())};
  check(lccl_reconfigure_members(own.c_str(), texts.data(), texts.size(), &next.rank,
                                 next.globalRanks.data()));
  if (next.globalRanks.front() < 0) {
    next.globalRanks.clear();
  }
  return next;
}

}  // namespace lccl
