// The double's teams and collectives. A collective waits for its peers without limit, and
// may write to their targets as soon as it runs. A reduction goes from the last rank to the
// first, and rounds at each step.
#pragma once

namespace {

// As with NVLink multicast, NVSHMEM has teams of its own, and makes more for each of the caller's.
constexpr int kOwnTeams = 55, kTeamsPerTeam = 49, kUsualMaxTeams = 128;

struct Membership {
  Team *team;
  int rank, size;
  uint64_t barriers;
  std::atomic<bool> running;

  void barrier() {
    team->arrivals++;
    for (barriers++; team->arrivals < barriers * size;) usleep(50);
  }
  char *at(nvs_pointer p, size_t bytes, int peer) { return remote(p, bytes, team->pes[peer]); }
} memberships[kMostTeams];

int teams_made;
std::atomic<long> collectives_launched;

struct TeamCall : DeviceCall {
  TeamCall() { require(world.status != NVS_STATUS_LIMITED_MPG, "no teams without MPS"); }
};

// Launches body, for a call of `size` bytes a rank. The ranks' operands are compared afterwards.
int collective(const char *name, nvs_team handle, nvs_pointer to, nvs_pointer from, size_t size,
               int root, nvs_stream stream, std::function<void(Membership &)> body) {
  TeamCall call;
  require(handle >= kOwnTeams && handle < kOwnTeams + teams_made, "not a team of the caller's");
  require(to == 0 || (size != 0 && to != from), "a collective is empty, or in place");
  bool dies = ++collectives_launched == 2 && setting("GPUSIM_NVSHMEM_FAIL") == "collective";
  auto offset = [](nvs_pointer p) { return p == 0 ? 0 : p - nvs_pointer(world.heaps[world.me]); };
  Operands mine = {std::hash<std::string>()(name), offset(to), offset(from), size, root};
  enqueue(stream, [=, &m = memberships[handle - kOwnTeams]] {
    require(!m.running.exchange(true), "two collectives run at once on a team");
    m.team->operands[m.rank] = mine;
    if (dies) {
      m.barrier();
      raise(SIGKILL);
    }
    body(m);
    m.barrier();
    for (int peer = 0; peer < m.size; peer++) {
      require(m.team->operands[peer] == mine, "the PEs differ in a collective or its operands");
    }
    m.barrier();
    m.running = false;
  });
  return 0;
}

struct BFloat16 {
  uint16_t bits;
  BFloat16(float x) {
    uint32_t wide = std::bit_cast<uint32_t>(x);
    bits = x != x ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

template <typename T>
int reduce(const char *name, bool scatters, T (*combine)(T, T), nvs_team team, nvs_pointer to,
           nvs_pointer from, size_t count, nvs_stream stream) {
  size_t size = count * sizeof(T);
  return collective(name, team, to, from, size, 0, stream, [=](Membership &m) {
    m.barrier();
    nvs_pointer part = from + (scatters ? m.rank * size : 0);
    T *result = reinterpret_cast<T *>(m.at(to, size, m.rank));
    for (int peer = m.size - 1; peer >= 0; peer--) {
      const T *theirs = reinterpret_cast<T *>(m.at(part, size, peer));
      for (size_t i = 0; i < count; i++) {
        result[i] = peer == m.size - 1 ? theirs[i] : combine(result[i], theirs[i]);
      }
    }
  });
}

}  // namespace

extern "C" long sim_nvshmem_collectives() { return collectives_launched; }

int nvshmemx_team_get_uniqueid(uint64_t *id) {
  TeamCall call;
  *id = ++world.board->team_ids;
  return 0;
}

int nvshmemx_team_init(nvs_team *handle, nvs_team_config *config, long mask, int size, int rank) {
  TeamCall call;
  require(config->version == 0x20040 && mask == 2, "a team has no id");
  require(config->uniqueid < kMostTeams && rank >= 0 && rank < size, "a bad team");
  std::string limit = setting("NVSHMEM_MAX_TEAMS");
  require(kOwnTeams + (teams_made + 1) * kTeamsPerTeam <=
              (limit.empty() ? kUsualMaxTeams : std::stoi(limit)),
          "too many teams");
  require(cuCtxSynchronize() == 0, "the device has failed");
  Membership &m = memberships[teams_made];
  m.team = &world.board->teams[config->uniqueid];
  m.team->pes[rank] = world.me;
  m.rank = rank;
  m.size = size;
  m.barrier();
  *handle = kOwnTeams + teams_made++;
  return 0;
}

int nvshmemx_barrier_on_stream(nvs_team team, nvs_stream stream) {
  return collective(__func__, team, 0, 0, 0, 0, stream, [](Membership &) { deliver(); });
}

int nvshmemx_broadcastmem_on_stream(nvs_team team, nvs_pointer to, nvs_pointer from, size_t size,
                                    int root, nvs_stream stream) {
  return collective(__func__, team, to, from, size, root, stream, [=](Membership &m) {
    for (int peer = 0; m.rank == root && peer < m.size; peer++) {
      memcpy(m.at(to, size, peer), m.at(from, size, root), size);
    }
  });
}

int nvshmemx_fcollectmem_on_stream(nvs_team team, nvs_pointer to, nvs_pointer from, size_t size,
                                   nvs_stream stream) {
  return collective(__func__, team, to, from, size, 0, stream, [=](Membership &m) {
    for (int peer = 0; peer < m.size; peer++) {
      memcpy(m.at(to + m.rank * size, size, peer), m.at(from, size, m.rank), size);
    }
  });
}

int nvshmemx_alltoallmem_on_stream(nvs_team team, nvs_pointer to, nvs_pointer from, size_t size,
                                   nvs_stream stream) {
  return collective(__func__, team, to, from, size, 0, stream, [=](Membership &m) {
    for (int peer = 0; peer < m.size; peer++) {
      memcpy(m.at(to + m.rank * size, size, peer), m.at(from + peer * size, size, m.rank), size);
    }
  });
}

#define REDUCTION(symbol, T, scatters, result)                                                 \
  extern "C" int symbol(nvs_team team, nvs_pointer to, nvs_pointer from, size_t count,         \
                        nvs_stream stream) {                                                   \
    return reduce<T>(                                                                          \
        #symbol, scatters, [](T a, T b) { return T(result); }, team, to, from, count, stream); \
  }
#define BOTH(name, T, op, result)                                        \
  REDUCTION(nvshmemx_##name##_##op##_reduce_on_stream, T, false, result) \
  REDUCTION(nvshmemx_##name##_##op##_reducescatter_on_stream, T, true, result)
// Wide is a type in which T's arithmetic is defined.
#define ARITHMETIC(name, T, Wide)       \
  BOTH(name, T, sum, Wide(a) + Wide(b)) \
  BOTH(name, T, prod, Wide(a) * Wide(b))
#define INTEGER(name)                       \
  ARITHMETIC(name, name##_t, uint64_t)      \
  BOTH(name, name##_t, min, std::min(a, b)) \
  BOTH(name, name##_t, max, std::max(a, b)) \
  BOTH(name, name##_t, and, (a & b))        \
  BOTH(name, name##_t, or, (a | b))         \
  BOTH(name, name##_t, xor, (a ^ b))

INTEGER(int8)
INTEGER(int16)
INTEGER(int32)
INTEGER(int64)
INTEGER(uint8)
INTEGER(uint16)
INTEGER(uint32)
INTEGER(uint64)
ARITHMETIC(half, _Float16, float)
ARITHMETIC(bfloat16, BFloat16, float)
ARITHMETIC(float, float, float)
ARITHMETIC(double, double, double)
