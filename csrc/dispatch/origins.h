// Gives each operation's results their origin: see comm/handshake/origin.h.
#pragma once

#include "dispatch/steps.h"

namespace anyshard::dispatch {

// Lasts as long as an operation that the user called. The operations that this one is made of count
// as parts of it, and get no scope of their own.
class OriginScope {
 public:
  OriginScope(const Invocation& call, const Tracking& tracking);
  OriginScope(const OriginScope&) = delete;
  OriginScope& operator=(const OriginScope&) = delete;
  ~OriginScope();

  static bool is_open();

  // Tells the running operation, if there is one, that one of its parts is about to write to this
  // tensor.
  static void note_write(const Label& target);

  // Gives an origin to what the operation has made or written.
  void stamp(py::handle result);

  [[nodiscard]] const Origin& origin() const { return origin_; }

 private:
  using Parts = c10::SmallVector<ClaimsPtr, 8>;

  void read_sharded(size_t operand, Parts& parts);
  void read_plain(size_t operand, const at::Tensor& values, Parts& parts);
  [[nodiscard]] bool can_wait(size_t operand) const;
  [[nodiscard]] ClaimsPtr made(Claim claim) const;
  [[nodiscard]] Use use_of(size_t operand) const { return tracking_.uses[operand]; }
  void stamp_new(py::handle result, uint64_t digest) const;
  void stamp_written(uint64_t digest) const;

  const Invocation& call_;
  const Tracking& tracking_;
  Origin origin_;
  MeshDims claimed_dims_ = 0;
  uint64_t operands_ = 0;  // the digest of those that it reads, and does not write
  c10::SmallVector<size_t, 2> written_;
  c10::SmallVector<size_t, 2> waiting_;  // plain operands that are claimed after the operation
};

// The origin of the ShardedTensor operation that is running, which its collectives compare. Empty
// outside one.
Origin current_origin();

}  // namespace anyshard::dispatch
