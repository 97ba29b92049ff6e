// The gate between eager calls and operators.
//
// A tracer, such as make_fx or the one behind torch.compile, sees only calls through torch's
// dispatcher. It would record the result of a direct call of a kernel or a collective as a
// constant. So each of those asks `is_traced`, and then calls its operator in torch.ops.anyshard.
#pragma once

#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include <optional>

#include "layout/errors.h"

namespace anyshard {

// Not 0 while python/anyshard/_compile/ records this rank's operators, on tensors without data.
// Each recording has a number of its own.
inline thread_local int64_t recording = 0;

inline c10::DispatchKeySet tracers_keys() {
  using enum c10::DispatchKey;
  const c10::impl::LocalDispatchKeySet local = c10::impl::tls_local_dispatch_key_set();
  return (local.included_ - local.excluded_) & c10::DispatchKeySet({Python, PreDispatch, Tracer});
}

inline bool has_mode(c10::impl::TorchDispatchModeKey key) {
  return c10::impl::TorchDispatchModeTLS::get_mode(key).has_value();
}

// True for every tracer but make_fx on real tensors, the only one under which ranks can
// communicate to learn a shape.
inline bool is_traced_without_data() {
  using enum c10::impl::TorchDispatchModeKey;
  const c10::DispatchKeySet keys = tracers_keys();
  return !keys.empty() && (keys != c10::DispatchKeySet(c10::DispatchKey::Python) ||
                           recording != 0 || has_mode(FAKE) || has_mode(FUNCTIONAL));
}

inline bool is_traced() {
  return !tracers_keys().empty() &&
         (has_mode(c10::impl::TorchDispatchModeKey::PROXY) || is_traced_without_data());
}

// For a call that no operator can stand for.
inline void refuse_tracers(std::string_view what) {
  if (recording == 0 && !is_traced()) return;
  throw NoRuleError(text("a trace cannot follow ", what,
                         ": the graph would hold this run's result as a constant. Make that call "
                         "outside the traced function."));
}

// Within its scope, make_fx records nothing. That is right for numbers that follow from the shapes.
class Untraced {
 public:
  Untraced() {
    if (is_traced()) guard_.emplace(c10::DispatchKey::Python);
  }

 private:
  std::optional<c10::impl::ExcludeDispatchKeyGuard> guard_;
};

}  // namespace anyshard
