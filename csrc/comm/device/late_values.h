// The fingerprint of a GPU tensor. The GPU computes it asynchronously, so it reaches the host later
// than the header that has the tensor's shape and dtype. comm/device/audits.h then compares it
// between the ranks.
#pragma once

#include <c10/core/Event.h>

#include "kernels/fingerprint.h"

namespace anyshard {

// Whether a graph is capturing the device's current stream, which then runs nothing and must not be
// asked about. The bindings set it.
inline bool (*is_capturing)(at::Device device) = [](at::Device) { return false; };

class LateValues;
using LatePtr = std::shared_ptr<LateValues>;

class LateValues {
 public:
  struct Values {
    Fingerprint fingerprint;
    double count = 1;  // as a claim's
  };
  using Derive = std::function<Values(c10::ArrayRef<Values>)>;

  explicit LateValues(const at::Tensor& x);
  // Values that `derive` computes on the host from `sources`, once those have arrived.
  LateValues(std::vector<LatePtr> sources, Derive derive);

  // Starts the copies to the host, one for each stream. It must run on the user's thread, and not
  // on a worker.
  static void fetch(c10::ArrayRef<LatePtr> all);

  // The values, if they have reached the host. Call `fetch` first. Once they have, their sources
  // are freed.
  std::optional<Values> if_arrived();
  // Calls `check`, which may throw, while it waits.
  Values await(c10::function_ref<void()> check);

  [[nodiscard]] at::Device device() const { return stream_.device(); }

 private:
  void list_unfetched(std::vector<LateValues*>& found);
  bool resolve();

  c10::Stream stream_;
  std::optional<Values> values_;

  Fingerprint outline_;
  at::Tensor rows_;  // on the device, and after `fetch` in pinned memory
  bool is_fetched_ = false;
  std::shared_ptr<c10::Event> arrival_;

  std::vector<LatePtr> sources_;
  Derive derive_;
};

}  // namespace anyshard
