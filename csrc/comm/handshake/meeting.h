// One call's use of its group, in three stages that differ in what an error means:
//
//   preparing  this rank's own arguments are invalid: the others are told, and the group lives on
//   comparing  all ranks see the same headers and throw alike, so the group lives on
//   moving     this rank has fallen out of step: the group is abandoned
//
// Where a rank went ahead of the comparison, a disagreement retires the group too.
#pragma once

#include "comm/device/backend_route.h"
#include "comm/handshake/pace.h"

namespace anyshard {

class Meeting {
 public:
  // A call that is launched before its check gives its header to `post` before it moves anything.
  // The deferred check later gets that header as `posted`.
  using Post = std::function<void(const Header&)>;
  Meeting(Group& group, const Call& call, Pace pace, Post post = nullptr,
          const Header* posted = nullptr);

  [[nodiscard]] int64_t rank() const { return group_.rank(); }
  [[nodiscard]] int64_t ranks() const { return group_.size(); }

  // The preparing stage. If the call `reads` its input, this makes it contiguous, and copies it if
  // `out` overlaps it.
  const at::Tensor& input(bool reads = true);
  // Checks `out`, then exchanges and compares headers. `sizes` is what the header says of them.
  void greet(const Send& send, Ints sizes = {});

  // The comparing stage. If headers were not exchanged, each rank's entry is a copy of this rank's
  // own.
  [[nodiscard]] bool is_checked() const {
    return pace_ == Pace::InStep || pace_ == Pace::DeferredCheck;
  }
  [[nodiscard]] std::span<const Header> headers() const { return headers_; }
  [[nodiscard]] const Header& reference() const { return *reference_; }
  // Between hosts the other ranks' headers come from their digests, and lack `sizes`.
  [[nodiscard]] bool sends_digests() const { return sends_digests_; }
  // Exchanges the full headers, for an error message that needs more than their digests. All ranks
  // call it, or none.
  void hear_in_full(const Send& send);
  // For an all_to_all with digests: the entry for this rank in each rank's `sizes`.
  [[nodiscard]] const Sizes& sizes_sent_here() const { return sizes_sent_here_; }
  // With digests a rank can `check` only its own arguments, so the ranks tell each other the
  // outcome. If `check` threw on any rank, all then exchange the full headers.
  void pool_verdicts(const Send& send, c10::function_ref<void()> check);
  [[nodiscard]] bool is_by_backend() const { return by_backend_; }
  template <class ShapeOf>
  void check_outs(ShapeOf shape_of) const {
    for (int64_t peer = 0; peer < ranks(); ++peer) {
      const bool known = (is_checked() && sizes_sent_here_.empty()) || peer == rank();
      if (known && headers()[peer].has(Header::kHasOut)) check_out(peer, shape_of(peer));
    }
  }

  // The moving stage. Returns `out` itself if that can be written directly, and otherwise a new
  // tensor.
  at::Tensor output(at::IntArrayRef shape);
  void deliver(const Send& send, const Receive& receive);
  // A further exchange within the same call.
  void exchange(const Send& send, const Receive& receive);
  void keep(const Region& to, const Region& from) const;
  // Whether the backend or the transport has an all-reduce of its own, and the call that uses it.
  [[nodiscard]] bool can_delegate_all_reduce() const;
  void delegate_all_reduce(const at::Tensor& result, ReduceKernel kernel, int64_t received_bytes);

  void succeed(Result& result);
  [[nodiscard]] bool has_moved() const { return stage_ == Stage::Moving; }
  void fail(const std::exception_ptr& error);

 private:
  enum class Stage : uint8_t { Preparing, Comparing, Moving };

  void check_own_out() const;
  void check_out(int64_t peer, Ints shape) const;
  void describe(Header& header, Ints sizes) const;
  [[nodiscard]] Send on_transport(const Send& send) const;
  void exchange_headers(const Send& send);
  void exchange_digests(const Send& send);
  void exchange_in_full(const Send& send);
  // Checks the call's claims between the ranks. Returns whether any rank has fingerprints that are
  // still on a GPU.
  bool compare_claims(const Send& send);
  void start_moving();
  BackendRoute& route(const at::Tensor& result);
  [[nodiscard]] at::Device device() const;

  Group& group_;
  const Call& call_;
  Pace pace_;
  Post post_;
  const Header* posted_;
  std::vector<Header>& headers_;
  at::Tensor input_;
  Stage stage_ = Stage::Preparing;
  bool by_backend_;
  bool sends_digests_ = false;
  Sizes sizes_sent_here_;
  bool any_ahead_ = false;
  bool needs_grad_ = false;
  const Header* reference_ = nullptr;
  at::DeviceType device_ = at::kCPU;
  std::shared_ptr<BackendRoute> route_;
  int64_t received_bytes_ = 0;
};

// Throws if `x` has more dimensions than a header can hold.
void check_dims(const at::Tensor& x);

// Whether a peer's header holds only dtypes and devices that there are.
bool names_known_types(const Header& header);

// Sets the header's dtype, device and shape.
void describe_tensor(Header& header, const at::Tensor& x);

// Throws PeerError unless `bytes` are a header with known types. It reuses `header`'s memory.
void read_header(Header& header, std::span<const std::byte> bytes, int64_t sender);

// The exception's message, without its traceback.
std::string message_of(const std::exception_ptr& error);

}  // namespace anyshard
