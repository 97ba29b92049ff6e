// One call's use of its group, in three stages that differ in what an error means:
//
//   preparing  this rank's own arguments are invalid: the others are told, and the group lives on
//   comparing  all ranks see the same headers and throw alike, so the group lives on
//   moving     this rank has fallen out of step: the group is abandoned
#pragma once

#include "comm/call.h"
#include "comm/group.h"

namespace anyshard {

class Meeting {
 public:
  Meeting(Group& group, const Call& call);

  [[nodiscard]] int64_t rank() const { return group_.rank(); }
  [[nodiscard]] int64_t ranks() const { return group_.size(); }

  // Preparing. An input that the call reads is contiguous, and stays whole while `out` is written.
  const at::Tensor& input(bool reads = true);
  // Checks `out`, then exchanges and compares headers. `sizes` is what the header says of them.
  void greet(const Send& send, Ints sizes = {});

  // Comparing. Where the host may not wait, every header is this rank's own.
  [[nodiscard]] bool is_checked() const { return checked_; }
  [[nodiscard]] std::span<const Header> headers() const { return group_.headers; }
  [[nodiscard]] const Header& reference() const { return *reference_; }
  [[nodiscard]] bool needs_grad() const { return needs_grad_; }
  template <class ShapeOf>
  void check_outs(ShapeOf shape_of) const {
    for (int64_t peer = 0; peer < ranks(); ++peer) {
      const bool known = checked_ || peer == rank();
      if (known && headers()[peer].has(Header::kHasOut)) check_out(peer, shape_of(peer));
    }
  }

  // Moving. The output is `out` itself where that can be written directly.
  at::Tensor output(at::IntArrayRef shape);
  void deliver(const Send& send, const Receive& receive);
  // A further exchange within the same call.
  void exchange(const Send& send, const Receive& receive);

  void succeed() const;
  void fail(const std::exception_ptr& error);

 private:
  enum class Stage : uint8_t { Preparing, Comparing, Moving };

  void check_own_out() const;
  void check_out(int64_t peer, Ints shape) const;
  void describe(Header& header, Ints sizes) const;
  void exchange_headers(const Send& send);
  [[nodiscard]] at::Device device() const;

  Group& group_;
  const Call& call_;
  at::Tensor input_;
  Stage stage_ = Stage::Preparing;
  bool checked_;
  bool needs_grad_ = false;
  const Header* reference_ = nullptr;
  int64_t received_bytes_ = 0;
};

// Whether ANYSHARD_CHECK is 1.
bool checks_every_call();

// Whether the call's data goes through the user's own backend, and so from the calling thread.
bool is_on_device(const Call& call);

}  // namespace anyshard
