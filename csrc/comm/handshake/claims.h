// Makes claims, and puts into words those that turn out false.
#pragma once

#include "comm/handshake/origin.h"

namespace anyshard {

// The public name of the parameter or buffer that has this memory and shape, or an empty text. The
// bindings set it.
inline std::string (*name_of_tensor)(const void* data, Ints shape) = nullptr;

// Whether `x` can be fingerprinted now. A GPU tensor cannot while a CUDA graph is being captured.
bool can_claim(const at::Tensor& x);

// The claim that `x` is equal on all ranks. A GPU tensor's fingerprint arrives later, unless
// ANYSHARD_CHECK makes the host wait for it. `known` is a fingerprint of the same values, if there
// is one already.
Claim claim_of(const at::Tensor& x, Claim::Kind kind, const std::string* operation, int operand = 0,
               LatePtr known = nullptr);
Claim claim_of(const Fingerprint& values, Claim::Kind kind, const std::string* operation);

// Stores the shape and name of `x` in the claim, for its error message.
void describe(Claim& claim, const at::Tensor& x);

// As in "operand 2 of linear, a plain parameter of shape (4, 2),".
std::string subject_text(const Claim& claim);

// The likely causes, and the way out.
std::string advice_for(Claim::Kind kind);

}  // namespace anyshard
