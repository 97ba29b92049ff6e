// A cut is any pair (dim, runs) on the way in, and a tuple on the way out.
#pragma once

#include "bindings/bindings.h"
#include "layout/view.h"

template <>
struct pybind11::detail::type_caster<anyshard::Cut> {
  PYBIND11_TYPE_CASTER(anyshard::Cut, const_name("tuple[int, Runs]"));

  bool load(handle object, bool /*convert*/) {
    std::tie(value.dim, value.runs) =
        object.cast<std::pair<int64_t, std::shared_ptr<anyshard::Runs>>>();
    return true;
  }

  static handle cast(const anyshard::Cut& cut, return_value_policy /*policy*/, handle /*parent*/) {
    return pybind11::make_tuple(cut.dim, std::const_pointer_cast<anyshard::Runs>(cut.runs))
        .release();
  }
};
