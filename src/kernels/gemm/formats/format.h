// A way to hold the right operand of a matmul. Each is one file in this folder, and one row of
// schema/weight_layouts.h:
//
//   const RegisterFormat<Int4> kInt4("int4");
#pragma once

#include "kernels/gemm/matmul.h"
#include "schema/weight_layouts.h"

namespace ortbridge::kernels {

class WeightFormat {
 public:
  explicit WeightFormat(const WeightLayout& layout) : layout(layout) {}
  virtual ~WeightFormat() = default;

  // Whether the left operand may have this dtype.
  virtual bool takes(DType left) const { return left == DType::float32; }
  // `weight` is a matrix that is not empty. Every byte of `panels` is written.
  virtual void pack(Context& context, const Tensor& weight, const Tensor& panels) const = 0;
  // No operand is empty. See run_matmul for `workspace`.
  virtual void multiply(Context& context, Matmul& product, std::span<char>& workspace) const = 0;

  const WeightLayout& layout;
};

void add_format(const WeightFormat& format);

template <class Format>
struct RegisterFormat : Format {
  explicit RegisterFormat(std::string_view name) : Format(*weight_layout(name)) {
    add_format(*this);
  }
};

// These throw if there is none. The first gives null for a node without the attribute `format`.
const WeightFormat* named_format(const AttributeReader& attributes);
const WeightFormat& weight_format(std::string_view name);
const WeightFormat& weight_format(DType dtype);

// An attribute that is a size of a packed matrix.
std::optional<int64_t> size_attribute(const AttributeReader& attributes, IntegerName name);
void require_packed(const Tensor& panels, const WeightLayout& layout, int64_t depth,
                    int64_t columns);
// `pack` for a layout whose blocks are rows of a panel, of any element type.
void copy_to_panels(Context& context, const Tensor& weight, void* panels);

// A format of such a layout that needs nothing but the Readers for the SIMD target in use.
template <const Readers* (*kReaders)()>
struct PanelFormat : WeightFormat {
  using WeightFormat::WeightFormat;

  void pack(Context& context, const Tensor& weight, const Tensor& panels) const override {
    copy_to_panels(context, weight, panels.data);
  }
  void multiply(Context& context, Matmul& product, std::span<char>& workspace) const override {
    run_matmul(context, product, *kReaders(), workspace);
  }
};

}  // namespace ortbridge::kernels
