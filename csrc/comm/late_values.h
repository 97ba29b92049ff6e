// The values of a claim about a device's tensor. The device computes them in its own time, so they
// reach the host after the call that compares the rest of the claim. comm/audits.h compares them.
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
  // Values that follow from others.
  LateValues(std::vector<LatePtr> sources, Derive derive);

  // Starts them on their way to the host, in one copy for each stream. Only a thread of the user's
  // may call it.
  static void fetch(c10::ArrayRef<LatePtr> all);

  // After `fetch`. Once it has given values, their sources are let go.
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
