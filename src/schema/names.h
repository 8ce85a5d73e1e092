// Names of operators and attributes. Each is made from a literal, which is looked up while the
// source is compiled: a misspelt one, or an attribute that is read as another kind, does not build.
#pragma once

#include <optional>
#include <span>

#include "schema/operators.h"
#include "schema/other_operators.h"

namespace ortbridge {
namespace schema {

inline constexpr std::span<const Operator> kLists[] = {kOurs, kOthers, {&kAnyNode, 1}};

// Never defined. The compiler's error names the one that it would have to call.
void this_operator_is_not_declared();
void no_operator_declares_such_an_attribute();

// Null if there is none.
constexpr const Operator* find(std::string_view name) {
  for (const auto list : kLists) {
    for (const Operator& op : list) {
      if (op.name == name) return &op;
    }
  }
  return nullptr;
}

consteval void require_attribute(std::string_view name, std::optional<Kind> kind) {
  for (const auto list : kLists) {
    for (const Operator& op : list) {
      for (const Attribute& known : op.attributes) {
        if (known.name.empty()) break;
        if (known.name == name && kind.value_or(known.kind) == known.kind) return;
      }
    }
  }
  no_operator_declares_such_an_attribute();
}

}  // namespace schema

// NOLINTBEGIN(google-explicit-constructor)

// Any operator, such as "ortbridge.Gemm", "pointwise.add" or "Cast".
class OpName {
 public:
  consteval OpName(const char* name) {
    for (const auto list : schema::kLists) {
      for (const schema::Operator& op : list) {
        if (op.name != name) continue;
        declaration_ = &op;
        return;
      }
    }
    schema::this_operator_is_not_declared();
  }
  constexpr OpName(const schema::Operator& declaration) : declaration_(&declaration) {}

  constexpr const schema::Operator& operator*() const { return *declaration_; }
  constexpr const schema::Operator* operator->() const { return declaration_; }
  constexpr bool operator==(const OpName& other) const { return (*this)->name == other->name; }

 private:
  const schema::Operator* declaration_ = nullptr;
};

// One of ours without its domain, such as "Gemm".
class FusedName : public OpName {
 public:
  consteval FusedName(const char* type) : OpName(declared(type)), type_(type) {}
  constexpr const char* c_str() const { return type_; }

 private:
  const char* type_;

  static consteval const schema::Operator& declared(std::string_view type) {
    constexpr size_t kPrefix = std::string_view("ortbridge.").size();
    for (const schema::Operator& op : schema::kOurs) {
      if (op.name.substr(kPrefix) == type) return op;
    }
    schema::this_operator_is_not_declared();
    return schema::kAnyNode;
  }
};

// Whether a node's own operator declares it is for the verifier to say.
class AttributeName {
 public:
  consteval AttributeName(const char* name, std::optional<schema::Kind> kind = {}) : name_(name) {
    schema::require_attribute(name, kind);
  }
  // A declared name is a literal, and so ends with a zero.
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage)
  constexpr AttributeName(const schema::Attribute& declared) : name_(declared.name.data()) {}
  constexpr const char* c_str() const { return name_; }

 private:
  const char* name_;
};

template <schema::Kind kKind>
struct TypedName : AttributeName {
  consteval TypedName(const char* name) : AttributeName(name, kKind) {}
};

// NOLINTEND(google-explicit-constructor)

using IntegerName = TypedName<schema::Kind::integer>;
using RealName = TypedName<schema::Kind::real>;
using TextName = TypedName<schema::Kind::text>;
using IntegersName = TypedName<schema::Kind::integers>;
using SizesName = TypedName<schema::Kind::sizes>;

}  // namespace ortbridge
