// A stand-in for `joint_matrix`, so that the XMX kernels run unchanged on a device without XMX. It is test equipment:
// the checks put this folder first on the include path.
//
// It is written from the extensions sycl_ext_oneapi_matrix and sycl_ext_intel_matrix. It has only the shapes, types and
// layouts that pvc, bmg and dg2 all take, and gives NaN where their rules for a load are broken. Its lanes hold the
// columns in reverse, so that a kernel which assumes a place for an element fails.
#pragma once

#include <sycl/ext/oneapi/matrix/matrix-unified-utils.hpp>
#include <sycl/group_algorithm.hpp>
#include <sycl/multi_ptr.hpp>
#include <sycl/sub_group.hpp>

// The CPU's compiler takes seconds over a kernel in which these are inlined and unrolled.
#define STAND_IN [[gnu::noinline]] void
#define STAND_IN_LOOP _Pragma("unroll 1") for

namespace sycl::ext::oneapi::experimental::matrix {

template <class Group, class T, use Use, size_t Rows, size_t Columns, layout Layout = layout::dynamic>
struct joint_matrix {
  static_assert(std::is_same_v<Group, sycl::sub_group>);
  static_assert(Use == use::accumulator ? std::is_same_v<T, float> : std::is_same_v<T, half> || std::is_same_v<T, bfloat16>);
  static_assert(Use == use::a ? Rows == 8 && Columns == 16 && Layout == layout::row_major
                              : (Columns == 8 || Columns == 16) && Rows == (Use == use::b ? 16 : 8) &&
                                    Layout == (Use == use::b ? layout::ext_intel_packed : layout::dynamic));

  // A lane has one column. In a sub-group of 8 it has two of the left operand.
  float own[Use == use::a ? 2 * Rows : Rows];

  joint_matrix() = default;
  joint_matrix(const joint_matrix&) = delete;
};

namespace stand_in {

inline size_t column(sycl::sub_group lanes) { return lanes.get_local_linear_range() - 1 - lanes.get_local_linear_id(); }

// 0, or NaN for an access that the hardware doesn't define.
template <class T> float penalty(sycl::sub_group lanes, const T* from, size_t stride, size_t needed_lanes) {
  const bool is_legal = size_t(from) % 16 == 0 && stride * sizeof(T) % 16 == 0 &&
                        (needed_lanes == 0 || needed_lanes == lanes.get_local_linear_range());
  return is_legal ? 0 : __builtin_nanf("");
}

// By a number, whose load the sanitizer checks.
template <class T> float widen(const T& x) {
  const unsigned short bits = *(const unsigned short*)&x;
  return std::is_same_v<T, half> ? float(bit_cast<half>(bits)) : bit_cast<float>(unsigned(bits) << 16);
}

}  // namespace stand_in

template <size_t Rows, size_t Columns>
using stand_in_sum = joint_matrix<sycl::sub_group, float, use::accumulator, Rows, Columns>;

template <size_t Rows, size_t Columns> STAND_IN joint_matrix_fill(sycl::sub_group, stand_in_sum<Rows, Columns>& sum, float value) {
  STAND_IN_LOOP (float& x : sum.own) x = value;
}

template <class T, use Use, size_t Rows, size_t Columns, layout Layout, access::address_space Space, access::decorated D>
STAND_IN joint_matrix_load(sycl::sub_group lanes, joint_matrix<sycl::sub_group, T, Use, Rows, Columns, Layout>& to,
                       multi_ptr<T, Space, D> source, size_t stride) {
  static_assert(Use != use::accumulator && Space != access::address_space::private_space);
  const T* from = source.get_raw();
  const float penalty = stand_in::penalty(lanes, from, stride, Use == use::b ? Columns : 0);
  const size_t column = stand_in::column(lanes), count = Use == use::a ? Rows * Columns / lanes.get_local_linear_range() : Rows;
  STAND_IN_LOOP (size_t i = 0; i < count; i++) {
    const size_t at = Use == use::a ? i % Rows * stride + i / Rows * 8 + column : i / 2 * stride + 2 * column + i % 2;
    to.own[i] = stand_in::widen(from[at]) + penalty;
  }
}

template <size_t Rows, size_t Columns, access::address_space Space, access::decorated D>
STAND_IN joint_matrix_load(sycl::sub_group lanes, stand_in_sum<Rows, Columns>& sum, multi_ptr<float, Space, D> source,
                       size_t stride, layout order) {
  const float* from = source.get_raw();
  const float penalty = order == layout::row_major ? stand_in::penalty(lanes, from, stride, Columns) : __builtin_nanf("");
  STAND_IN_LOOP (size_t row = 0; row < Rows; row++) sum.own[row] = from[row * stride + stand_in::column(lanes)] + penalty;
}

template <size_t Rows, size_t Columns, access::address_space Space, access::decorated D>
STAND_IN joint_matrix_store(sycl::sub_group lanes, const stand_in_sum<Rows, Columns>& sum, multi_ptr<float, Space, D> target,
                        size_t stride, layout order) {
  float* to = target.get_raw();
  const float penalty = order == layout::row_major ? stand_in::penalty(lanes, to, stride, Columns) : __builtin_nanf("");
  STAND_IN_LOOP (size_t row = 0; row < Rows; row++) to[row * stride + stand_in::column(lanes)] = sum.own[row] + penalty;
}

template <class T, size_t M, size_t K, size_t N, layout A, layout B>
STAND_IN joint_matrix_mad(sycl::sub_group lanes, stand_in_sum<M, N>& result, const joint_matrix<sycl::sub_group, T, use::a, M, K, A>& left,
                      const joint_matrix<sycl::sub_group, T, use::b, K, N, B>& right, const stand_in_sum<M, N>& addend) {
  float column[K];
  _Pragma("unroll") for (size_t k = 0; k < K; k++) column[k] = right.own[k];
  STAND_IN_LOOP (size_t row = 0; row < M; row++) {
    const float own[] = {left.own[row], N < K ? left.own[M + row] : 0};
    float dot = 0;
    _Pragma("unroll") for (size_t k = 0; k < K; k++) dot += group_broadcast(lanes, own[k / N], N - 1 - k % N) * column[k];
    result.own[row] = addend.own[row] + dot;
  }
}

}  // namespace sycl::ext::oneapi::experimental::matrix
