// Compares the ranks' headers. Every rank sees the same headers, so all throw or none does.
#pragma once

#include <c10/core/DeviceType.h>
#include <c10/core/ScalarType.h>

#include <functional>
#include <optional>

#include "comm/handshake/header.h"
#include "layout/gather_plan.h"

namespace anyshard {

// Whether the rank passed None, or the torch.empty(0) that a gather treats as None.
bool stands_for_nothing(const Header& header);

// Checks the call, its direction, options, dtype, device and `sizes`, and throws MismatchError.
// Gives the first header that describes data.
const Header& check_agreement(std::span<const Header> headers, std::string_view name);

// Whether the ranks are making the same call, but their claims hash differently. That may be only
// rounding, which a second exchange finds out.
bool claims_differ(std::span<const Header> headers);

constexpr const char* kReadTogether =
    "All ranks must call item(), tolist() or full_tensor() on the same ShardedTensor, even if only "
    "one uses the value.";

// The kind of device that the result is on, once the ranks agree.
c10::DeviceType agreed_device(std::span<const Header> headers);

// `dim` or `cat_dim`, once the ranks agree on it. Each rank may have counted it from either end.
int64_t agreed_dim(std::span<const Header> headers, std::string_view name, int32_t Facts::* dim,
                   int64_t ndim);

// The plan of an all_gather or gather, from the ranks' shapes. If the headers were not exchanged
// and are all copies of this rank's, `only` is this rank.
GatherPlan agreed_gather(std::span<const Header> headers, const Header& reference,
                         std::string_view name, const std::optional<Sizes>& sizes,
                         std::optional<int64_t> only = {});

void check_sizes_on_all_or_none(std::span<const Header> headers, std::string_view name);
void check_same_shapes(std::span<const Header> headers, std::string_view name);

// "<name> needs <what> to agree, but it is ...", with each rank's value. Empty values are left out.
[[noreturn]] void throw_disagreement(std::span<const Header> headers, std::string_view name,
                                     std::string_view what,
                                     const std::function<std::string(const Header&)>& value);

std::string dtype_text(int8_t dtype);

}  // namespace anyshard
