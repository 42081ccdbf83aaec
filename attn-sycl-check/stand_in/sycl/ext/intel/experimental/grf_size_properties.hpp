// Intel's runtime for CPUs refuses a kernel that asks for a GPU's large register file, so here that asks for nothing.
#pragma once

#include <sycl/ext/oneapi/kernel_properties/properties.hpp>

namespace sycl::ext::intel::experimental {
template <unsigned> inline constexpr auto grf_size = oneapi::experimental::device_has<aspect::fp16>;
}
