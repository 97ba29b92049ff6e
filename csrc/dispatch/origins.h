// A ShardedTensor's origin is a digest of the operations that made it. It travels in the header of
// each collective that an operation makes, so ranks that hold pieces of different tensors find out.
//
// It is no counter, because one rank may compute something alone.
#pragma once

#include "dispatch/steps.h"

namespace anyshard::dispatch {

// Lasts as long as an operation that the user called. The operations that this one is made of count
// as parts of it, and get no scope of their own.
class OriginScope {
 public:
  OriginScope(const Invocation& call, const Step& step);
  OriginScope(const OriginScope&) = delete;
  OriginScope& operator=(const OriginScope&) = delete;
  ~OriginScope();

  static bool is_open();

  // Gives an origin to what the operation has made or written.
  void stamp(py::handle result) const;

 private:
  void stamp_new(py::handle result, uint64_t origin) const;
  void stamp_written(const Operand& target, uint64_t origin) const;

  const Invocation& call_;
  const Step& step_;
  const Operand* first_ = nullptr;  // the first argument, if that is a ShardedTensor
  uint64_t operands_ = 0;
};

// What a collective's header is to say of the ShardedTensor operation that makes it, or 0.
uint32_t current_origin();

// Has plain parameters read again, since after a mismatch the user may have mended them.
void forget_parameter_checksums();

}  // namespace anyshard::dispatch
