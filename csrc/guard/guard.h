#pragma once

#include <pybind11/pybind11.h>

namespace mmopt {

void bind_guard(pybind11::module_& module);

}  // namespace mmopt
