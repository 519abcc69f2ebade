// What Go passes to the kernels. Each struct has a twin in package ptx, which documents
// its fields, and a test compares their layouts.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

// The values of backends.DType. A complex type comes as the type of its parts.
enum DType : u8 {
  kBool = 1,
  kInt8,
  kUint8,
  kInt16,
  kUint16,
  kInt32,
  kUint32,
  kInt64,
  kUint64,
  kFloat8E4M3,
  kFloat8E5M2,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
};

// The values of backends.ReduceOp and backends.Update.
enum ReduceOp : u8 { kSum = 1, kAvg, kProduct, kMin, kMax, kBAnd, kBOr, kBXor, kPremulSum };
enum Update : u8 { kSet = 1, kAdd };

constexpr u32 kMaxThreads = 512;

struct Reduction {
  u64 to, from, stride, size;
  u64 factors, factor_stride;
  u64 stop;
  u32 sources;
  DType dtype;
  ReduceOp op;
};

struct Copy {
  u64 to, from, size, stop;
  u64 release;
};

struct Commands {
  u64 first, count;
  u64 ordered, done, forms;
  u64 form_size, ring;
  u64 timeout, stop;
  u64 release;
};

struct Signal {
  u64 at, value, stop;
  Update update;
};

struct Wait {
  u64 at, value, timeout, stop;
  u32 code;
  u64 release;
};

struct Tally {
  u64 count, allowed, stop;
};

constexpr u64 kFailed = u64(1) << 63;
constexpr u32 kMaxFills = 32;

struct Fill {
  u64 to, size;
  u8 byte;
};

struct Check {
  u64 label, sum, expected_label, expected_sum, source;
};

struct Stamp {
  u64 at, count, failed;
  Check weights;
};

struct Checksum {
  u64 data, size, sum;
};

struct Latch {
  u64 word, value, stop;
  u64 checks, check_count, report;
  u64 reached, count;
};

struct LatchArgument {
  Latch latch;
  u64 used;
  Fill fills[kMaxFills];
};

constexpr u32 kMaxRanks = 8;
constexpr u32 kMaxChannels = 32;
constexpr u64 kBoardSize = 64 << 10;

enum Pattern : u8 { kMove = 1, kCombine, kCombineAndShare };
enum Outcome : u8 { kAborted = 1, kTimedOut, kMismatched };

struct Span {
  u64 pointer, size;
};

struct Fingerprint {
  u64 seq, call, count, shape;
};

struct Place {
  u64 window, offset;
};

struct Collective {
  Fingerprint fingerprint;
  double factor;
  u64 timeout, stop;
  u64 release;
  u64 slot_size, piece, longest;
  u32 rank, ranks;
  u32 first_source, sources;
  Pattern pattern;
  DType dtype;
  ReduceOp op;
  bool captured;
  Span combined;
  u64 staging[kMaxRanks];
  Span sends[kMaxRanks], receives[kMaxRanks];
  Place place;
  Span share;
  u64 windows[kMaxRanks];
};
