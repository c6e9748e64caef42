// A kernel as the timing model sees it: what each instruction uses, and the blocks within which ptxas may reorder them.
#pragma once
#include "program.h"

// The first kinds have a row in the table of rates, in this order.
enum class Kind : u8 {
  kFloat,
  kHalf,
  kLogic,
  kMultiply,
  kSpecial,
  kPack,
  kConvert,
  kDouble,
  kFloatDivision,
  kIntegerDivision,
  kWarpMma,
  kShuffle,
  kFree,  // ptxas folds it into another
  kBranch,
  kTensorLoad,
  kTensorStore,
  // These leave a Detail in the trace.
  kLoad,
  kStore,
  kAsyncCopy,
  // So do these, and nothing is moved past them.
  kBulkLoad,
  kBulkStore,
  kPrefetch,
  kRemoteStore,
  kWarpgroupMma,
  kTensorMma,
  kTensorCopy,
  kArriveLater,
  kCommit,
  kWaitForGroups,
  kArrive,
  kWaitForPhase,
  kNamedBarrier,
  kClusterBarrier,
  kProxyFence,
  kFence,
  kSleep,
  kWaitForPreviousKernel,
  kOrdered
};
constexpr int kUnits = int(Kind::kFree);

// A warp's asynchronous work that it waits for in groups. A bulk store first reads, and later ends.
enum Queue : u8 { kCopies, kMmas, kStoreReads, kStores, kTransfers, kQueues };

struct Coded {
  Kind kind;
  Queue queue = kCopies;
  bool commits = false;      // a wait that also covers the work that is in no group yet
  bool is_shared = false;    // of a load or a store
  bool contends = false;     // with a wgmma, for the registers
  bool is_cached = false;    // in L1
  bool is_constant = false;  // no store can change what it loads
  int count = 1;             // of machine instructions
  int number = 0;            // a jump's target, the groups that a wait lets run on, or a wgmma's columns
  std::vector<int> sources, targets;
  int block = 0, detail = -1;  // which of its block's
};

struct Block {
  int first, end;
  int details = 0;
};

struct Code {
  explicit Code(const Program& program);
  bool starts_block(int pc) const { return blocks[ops[pc].block].first == pc; }

  std::vector<Coded> ops;
  std::vector<Block> blocks;
  size_t slots;
};
