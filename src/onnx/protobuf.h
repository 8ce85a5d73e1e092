// The little of Protocol Buffers' wire format that writing a model takes.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace ortbridge::onnx {

class Message {
 public:
  Message& integer(int field, int64_t value) { return key(field, 0).varint(value); }
  Message& real(int field, float value) {
    key(field, 5).bytes_.append(reinterpret_cast<const char*>(&value), sizeof(value));
    return *this;
  }
  Message& text(int field, std::string_view value) {
    key(field, 2).varint(value.size()).bytes_.append(value);
    return *this;
  }
  Message& message(int field, const Message& value) { return text(field, value.bytes_); }
  // Fields that are encoded already.
  Message& fields(std::string_view encoded) {
    bytes_.append(encoded);
    return *this;
  }
  // Starts a field whose `length` bytes someone else writes next.
  Message& announce(int field, uint64_t length) { return key(field, 2).varint(length); }

  const std::string& bytes() const { return bytes_; }

 private:
  Message& key(int field, int wire_type) { return varint(field << 3 | wire_type); }
  Message& varint(uint64_t value) {
    for (; value >= 0x80; value >>= 7) bytes_.push_back(static_cast<char>(value | 0x80));
    bytes_.push_back(static_cast<char>(value));
    return *this;
  }

  std::string bytes_;
};

}  // namespace ortbridge::onnx
