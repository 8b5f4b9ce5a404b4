// The part of DLPack's binary interface, major version 1, through which we read a tensor.
#pragma once

#include <cstdint>

namespace linstack::dlpack {

constexpr const char* kCapsuleName = "dlpack_exchange_api";
constexpr std::int32_t kCpu = 1;

struct Type {
  std::uint8_t code, bits;
  std::uint16_t lanes;
};
constexpr Type kInt64{0, 64, 1}, kUint8{1, 8, 1}, kFloat32{2, 32, 1}, kBfloat16{4, 16, 1};

struct Tensor {
  void* data;
  std::int32_t device_type, device_index, rank;
  Type type;
  const std::int64_t *sizes, *strides;
  std::uint64_t byte_offset;
};

// The table of functions in `torch.Tensor.__dlpack_c_exchange_api__`.
struct Exchange {
  std::uint32_t major_version, minor_version;
  const Exchange* older;
  void (*unused[3])();
  // Describes a Python tensor without copying or owning it. On failure it sets a Python error.
  int (*view)(void* object, Tensor* result);
};

}  // namespace linstack::dlpack
