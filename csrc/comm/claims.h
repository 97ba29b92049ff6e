// Makes claims, and puts into words those that turn out false.
#pragma once

#include "comm/origin.h"

namespace anyshard {

// The public name of the parameter or buffer that has this memory and shape, or an empty text. The
// bindings set it.
inline std::string (*name_of_tensor)(const void* data, Ints shape) = nullptr;

// Whether a claim is made of `x`. None is while a graph captures its device's work.
bool can_claim(const at::Tensor& x);

// On a device its values are late, unless ANYSHARD_CHECK has the host wait for them. `known` may be
// those of the same values.
Claim claim_of(const at::Tensor& x, Claim::Kind kind, const std::string* operation, int operand = 0,
               LatePtr known = nullptr);
Claim claim_of(const Fingerprint& values, Claim::Kind kind, const std::string* operation);

// Has an error name `x`.
void describe(Claim& claim, const at::Tensor& x);

// As in "operand 2 of linear, a plain parameter of shape (4, 2),".
std::string subject_text(const Claim& claim);

// The likely causes, and the way out.
std::string advice_for(Claim::Kind kind);

}  // namespace anyshard
