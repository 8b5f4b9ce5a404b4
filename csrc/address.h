// Where numbers lie that are stored as float32 or as bfloat16. Sums are always float32.
#pragma once

#include <cstdint>
#include <cstring>

namespace linstack {

using Index = std::int64_t;

// The upper half of a float's bits.
struct Bfloat {
  std::uint16_t bits;
};

inline float widened(Bfloat number) {
  const std::uint32_t bits = std::uint32_t{number.bits} << 16;
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

// Rounds to the nearest, and a tie to the even one.
inline Bfloat to_bfloat16(float value) {
  std::uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  const std::uint32_t rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return {static_cast<std::uint16_t>(value != value ? 0x7fc0 : rounded)};
}

class Address {
 public:
  Address() = default;
  Address(const float* floats) : Address(floats, sizeof(float)) {}
  Address(const void* start, Index number_size)
      : bytes_(static_cast<char*>(const_cast<void*>(start))), number_size_(number_size) {}

  explicit operator bool() const { return bytes_; }
  bool is_bfloat16() const { return number_size_ == sizeof(Bfloat); }
  Index number_size() const { return number_size_; }

  Address operator+(Index numbers) const { return {bytes_ + numbers * number_size_, number_size_}; }
  void operator+=(Index numbers) { bytes_ += numbers * number_size_; }

  template <class Storage>
  Storage* as() const {
    return reinterpret_cast<Storage*>(bytes_);
  }
  float* floats() const { return as<float>(); }
  float value() const { return is_bfloat16() ? widened(*as<Bfloat>()) : *floats(); }
  void set(float value) const {
    if (is_bfloat16()) {
      *as<Bfloat>() = to_bfloat16(value);
    } else {
      *floats() = value;
    }
  }

  // Writes these floats from here on, rounded if need be.
  void fill(const float* values, Index count) const {
    if (!is_bfloat16())
      return static_cast<void>(std::memcpy(bytes_, values, count * sizeof(float)));
    for (Index at = 0; at < count; ++at) as<Bfloat>()[at] = to_bfloat16(values[at]);
  }

  void clear(Index count) const {
    if (count) std::memset(bytes_, 0, count * number_size_);
  }

 private:
  char* bytes_;
  Index number_size_;
};

// An Address that is known to hold floats. Tasks take the kind of address as a template argument,
// so that a job of floats alone pays nothing for the other storage.
class FloatAddress {
 public:
  FloatAddress() = default;
  FloatAddress(Address address) : floats_(address.floats()) {}
  operator Address() const { return floats_; }

  explicit operator bool() const { return floats_; }
  static constexpr bool is_bfloat16() { return false; }
  FloatAddress operator+(Index numbers) const { return Address(floats_ + numbers); }
  void operator+=(Index numbers) { floats_ += numbers; }
  float* floats() const { return floats_; }
  float value() const { return *floats_; }
  void set(float value) const { *floats_ = value; }

 private:
  float* floats_;
};

}  // namespace linstack
